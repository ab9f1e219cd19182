//! The loop: a prefill, and then rounds in which a draft proposes and the target verifies.

use std::rc::Rc;
use std::time::Instant;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::processors::{History, LogitsProcessor, processors};
use super::sampling::Distribution;
use super::verify::{Proposal, verify};
use crate::data::{Dataset, Sample};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::models::{CausalLm, Decoding, DraftRequest, Drafter, Feed, GenerationConfig, Head, Model};
use crate::monitor::Monitor;
use crate::ops::Backend;
use crate::random::Key;

/// The most prompts that are decoded together, and the most state that they may fill in f32.
fn batch_limits(backend: &Backend) -> (usize, usize) {
    if backend.is_gpu() { (256, 8 << 30) } else { (64, 1 << 30) }
}

/// The decoding state of one batch, out of so many sequences that each have `one` f32 bytes of it.
pub fn batch_state_bytes(backend: &Backend, one: f64, sequences: f64) -> f64 {
    let (prompts, bytes) = batch_limits(backend);
    let share = if backend.is_gpu() && backend.bf16 { 0.5 } else { 1.0 };
    (sequences.min(prompts as f64) * one).min(bytes as f64).max(one) * share
}

/// A model that generates, as its generation config says.
pub struct Engine {
    pub model: Rc<dyn CausalLm>,
    stop_tokens: Vec<u32>,
    processors: Vec<Box<dyn LogitsProcessor>>,
}

impl Engine {
    pub fn new(model: Rc<dyn CausalLm>, config: &GenerationConfig) -> Self {
        Self { model, stop_tokens: config.stop_tokens.clone(), processors: processors(config) }
    }

    /// Greedy, with no draft, as far as the model's context.
    pub fn generator<'a>(&'a self, max_new_tokens: usize, key: Key, monitor: &'a Monitor) -> Generator<'a> {
        Generator {
            target: &*self.model,
            draft: None,
            max_new_tokens,
            max_length: self.model.max_positions(),
            temperature: 0.0,
            stop_tokens: &self.stop_tokens,
            processors: &self.processors,
            key,
            monitor,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Generator<'a> {
    pub target: &'a dyn CausalLm,
    /// A draft, and how many tokens it proposes in a round.
    pub draft: Option<(&'a dyn Model, usize)>,
    pub max_new_tokens: usize,
    /// The most tokens of a prompt and its answer together.
    pub max_length: usize,
    /// 0 is greedy.
    pub temperature: f32,
    pub stop_tokens: &'a [u32],
    pub processors: &'a [Box<dyn LogitsProcessor>],
    pub key: Key,
    pub monitor: &'a Monitor,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Completion {
    /// The new tokens, the stop token included.
    pub ids: Vec<u32>,
    /// The tokens that each pass of the target committed. The prefill's token is not a round.
    pub rounds: Vec<usize>,
    /// The seconds from the start of its batch to the end of the prefill, and of each round.
    pub times: Vec<f64>,
}

struct Sequence {
    /// Its place in the batch.
    index: usize,
    tokens: Vec<u32>,
    prompt_length: usize,
    /// The length at which it ends.
    end: usize,
    key: Key,
    proposals: Vec<Proposal>,
}

impl Sequence {
    /// Of the token that follows so many of its proposals.
    fn history(&self, proposals: usize) -> History {
        History { new_tokens: self.tokens.len() - self.prompt_length + proposals }
    }
}

impl Generator<'_> {
    /// Answers the prompts of `samples` from number `first` on, shared among the ranks, and gives `take`
    /// each batch. A batch depends only on where it starts and on their number, so a resumed stage
    /// forms the same ones.
    pub fn answer_all(
        &self,
        ranks: &Ranks,
        samples: &Dataset,
        mut first: usize,
        progress: &dyn Fn(u64),
        mut take: impl FnMut(Vec<Sample>, Vec<Completion>) -> Result<()>,
    ) -> Result<()> {
        let (most_prompts, most_bytes) = batch_limits(&self.target.head().backend);
        let most_prompts = most_prompts.min(samples.len().div_ceil(ranks.world_size));
        let draft = self.draft.and_then(|(draft, _)| draft.causal_lm());
        let mut next = || {
            let (mut prompts, mut bytes) = (Vec::new(), 0);
            for index in first..samples.len().min(first + most_prompts) {
                let prompt = samples.get(index)?.into_prompt();
                let length = self.max_length.min(prompt.tokens.len().saturating_add(self.max_new_tokens));
                bytes += self.target.state_bytes(length)
                    + draft.as_ref().map_or(0, |draft| draft.state_bytes(length));
                if bytes > most_bytes && !prompts.is_empty() {
                    break;
                }
                prompts.push(prompt);
            }
            first += prompts.len();
            Ok((!prompts.is_empty()).then(|| (first - prompts.len(), prompts)))
        };
        let answer = |(first, prompts): &(usize, Vec<Sample>)| {
            let round = (prompts.len() * ranks.world_size).min(samples.len() - first);
            self.generate(prompts, *first, &|share| progress((*first as f64 + share * round as f64) as u64))
        };
        ranks.share(self.monitor, std::iter::from_fn(|| next().transpose()), answer, |(_, prompts), done| {
            take(prompts, done)
        })
    }

    /// Answers the prompts together. `first` is the number of the first one, for its random draws.
    /// `progress` hears which share of the work is done.
    pub fn generate(
        &self,
        prompts: &[Sample],
        first: usize,
        progress: &dyn Fn(f64),
    ) -> Result<Vec<Completion>> {
        let start = Instant::now();
        let room =
            |prompt: &Sample| self.max_new_tokens.min(self.max_length.saturating_sub(prompt.tokens.len()));
        let longest = prompts.iter().map(room).max().unwrap_or(0);
        let drafting = self.draft.map(|(draft, _)| draft.drafting()).unwrap_or_default();
        let mut session = self.target.start_decoding(prompts, longest, &drafting.target_layers)?;
        let mut drafter = self.draft.map(|(draft, _)| draft.drafter(prompts, longest)).transpose()?;
        let mut completions = vec![Completion::default(); prompts.len()];
        let open = prompts.iter().enumerate().map(|(index, prompt)| Sequence {
            index,
            tokens: prompt.tokens.clone(),
            prompt_length: prompt.tokens.len(),
            end: prompt.tokens.len() + room(prompt),
            key: self.key.with(first + index),
            proposals: Vec::new(),
        });
        let mut open: Vec<Sequence> = open.filter(|sequence| sequence.tokens.len() < sequence.end).collect();
        let mut prefilled = false;
        while !open.is_empty() {
            self.monitor.proceed()?;
            if let Some(drafter) = drafter.as_deref_mut().filter(|_| prefilled) {
                self.propose(drafter, drafting.most, &*session, &mut open)?;
            }
            let verdicts = self.verify(&mut *session, &mut open)?;
            for (sequence, mut tokens) in open.iter_mut().zip(verdicts) {
                if let Some(stop) = tokens.iter().position(|token| self.stop_tokens.contains(token)) {
                    tokens.truncate(stop + 1);
                    sequence.end = sequence.tokens.len() + tokens.len();
                }
                let completion = &mut completions[sequence.index];
                completion.rounds.extend(prefilled.then_some(tokens.len()));
                completion.times.push(start.elapsed().as_secs_f64());
                completion.ids.extend(&tokens);
                sequence.tokens.extend(tokens);
            }
            for ended in open.extract_if(.., |sequence| sequence.tokens.len() >= sequence.end) {
                session.free(ended.index);
            }
            let left: usize = open.iter().map(|sequence| sequence.end - sequence.tokens.len()).sum();
            progress(1.0 - left as f64 / (prompts.len() * longest) as f64);
            prefilled = true;
        }
        Ok(completions)
    }

    fn distributions(
        &self,
        head: &Head,
        states: &Tensor,
        histories: &[History],
    ) -> Result<Vec<Distribution>> {
        Distribution::read(head, states, self.target.vocab_size(), self.temperature, &|logits, rows| {
            self.processors
                .iter()
                .try_for_each(|processor| processor.process(head, logits, &histories[rows.clone()]))
        })
    }

    fn propose(
        &self,
        drafter: &mut dyn Drafter,
        most: usize,
        target: &dyn Decoding,
        open: &mut [Sequence],
    ) -> Result<()> {
        let most = self.draft.map_or(0, |(_, count)| count).min(most);
        // The target adds a token of its own.
        let room = |sequence: &Sequence| most.min(sequence.end - sequence.tokens.len() - 1);
        let open: Vec<&mut Sequence> = open.iter_mut().filter(|sequence| room(sequence) > 0).collect();
        if open.is_empty() {
            return Ok(());
        }
        let mut proposals: Vec<Vec<Proposal>> = open.iter().map(|_| Vec::new()).collect();
        let requests = open.iter().map(|sequence| DraftRequest {
            sequence: sequence.index,
            tokens: &sequence.tokens,
            count: room(sequence),
        });
        drafter.propose(&Vec::from_iter(requests), target, &mut |head, states, owners| {
            // A draft may give several rows of one request at once.
            let mut counts = Vec::from_iter(proposals.iter().map(Vec::len));
            let histories = owners.iter().map(|&owner| {
                counts[owner] += 1;
                open[owner].history(counts[owner] - 1)
            });
            let distributions = self.distributions(head, states, &Vec::from_iter(histories))?;
            let chosen = distributions.into_iter().zip(owners).map(|(distribution, &owner)| {
                // A fresh draw for each round and slot, so that a rejected one is never met again.
                let key = open[owner]
                    .key
                    .purpose("propose")
                    .with(open[owner].tokens.len())
                    .with(proposals[owner].len());
                let token = distribution.draw(key);
                proposals[owner].push(Proposal { token, distribution });
                token
            });
            Ok(chosen.collect())
        })?;
        open.into_iter().zip(proposals).for_each(|(sequence, proposals)| sequence.proposals = proposals);
        Ok(())
    }

    /// One pass of the target: for each sequence, the accepted proposals and one token more.
    fn verify(&self, session: &mut dyn Decoding, open: &mut [Sequence]) -> Result<Vec<Vec<u32>>> {
        let text = |sequence: &Sequence| -> Vec<u32> {
            sequence
                .tokens
                .iter()
                .copied()
                .chain(sequence.proposals.iter().map(|proposal| proposal.token))
                .collect()
        };
        let texts: Vec<Vec<u32>> = open.iter().map(text).collect();
        let feeds = open.iter().zip(&texts).map(|(sequence, tokens)| Feed {
            sequence: sequence.index,
            tokens,
            committed: sequence.tokens.len(),
            outputs: sequence.proposals.len() + 1,
        });
        let states = session.advance(&feeds.collect::<Vec<_>>())?;
        let histories = open
            .iter()
            .flat_map(|sequence| (0..=sequence.proposals.len()).map(|slot| sequence.history(slot)));
        let distributions = self.distributions(self.target.head(), &states, &Vec::from_iter(histories))?;
        let mut rest = distributions.as_slice();
        let verdicts = open.iter_mut().map(|sequence| {
            let own;
            let proposals = std::mem::take(&mut sequence.proposals);
            (own, rest) = rest.split_at(proposals.len() + 1);
            verify(&proposals, own, sequence.key.purpose("verify").with(sequence.tokens.len()))
        });
        Ok(verdicts.collect())
    }
}
