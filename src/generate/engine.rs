//! The loop: a prefill, and then rounds in which a draft proposes and the target verifies.

use std::rc::Rc;
use std::time::Instant;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::processors::{self, History};
use super::sampling::Distribution;
use super::verify::{Proposal, verify};
use crate::data::{Batch, Dataset, Sample};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::models::{
    CausalLm, Decoding, DraftRequest, Drafter, Feed, Head, LogitsSettings, Model, is_finite,
};
use crate::monitor::Monitor;
use crate::ops::Backend;
use crate::random::Key;

/// The most prompts that are decoded together, and the most state that they may fill in f32.
fn batch_limits(backend: &Backend) -> (usize, usize) {
    if backend.is_gpu() { (256, 8 << 30) } else { (64, 1 << 30) }
}

/// Sampling with a draft holds a distribution for each proposal and for each verdict on one. This gives how many
/// prompts are then decoded together at most, and the bytes of their distributions.
pub fn sampling_limit(backend: &Backend, vocab: usize, draft_tokens: usize) -> (usize, usize) {
    let one = (2 * draft_tokens + 1) * vocab * size_of::<f32>();
    let budget = if backend.is_gpu() { 1 << 30 } else { 64 << 20 };
    let prompts = (budget / one).clamp(1, batch_limits(backend).0);
    (prompts, prompts * one)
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
    logits: LogitsSettings,
}

impl Engine {
    pub fn new(model: Rc<dyn CausalLm>, stop_tokens: &[u32], logits: LogitsSettings) -> Self {
        Self { model, stop_tokens: stop_tokens.into(), logits }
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
            logits: &self.logits,
            has_ended: None,
            whole_rounds: false,
            key,
            monitor,
        }
    }
}

type HasEnded<'a> = dyn Fn(&[u32]) -> bool + 'a;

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
    pub logits: &'a LogitsSettings,
    /// Says of an answer so far whether it is to stop, as at some text.
    pub has_ended: Option<&'a HasEnded<'a>>,
    /// Whether the draft proposes all its tokens in an answer's last round too, as it does in a server.
    pub whole_rounds: bool,
    pub key: Key,
    pub monitor: &'a Monitor,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Completion {
    /// The new tokens, the stop token included.
    pub ids: Vec<u32>,
    /// The tokens that each pass of the target committed. The prefill's token is not a round.
    pub rounds: Vec<usize>,
    /// For each round that had all its proposals, how many the target accepted, also past the answer's end.
    pub accepted: Vec<usize>,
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
    /// Its tokens, and then these proposals.
    fn text(&self, proposals: &[Proposal]) -> Vec<u32> {
        self.tokens.iter().copied().chain(proposals.iter().map(|proposal| proposal.token)).collect()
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
        let backend = &self.target.head().backend;
        let (mut most_prompts, most_bytes) = batch_limits(backend);
        if let Some((_, count)) = self.draft.filter(|_| self.temperature > 0.0) {
            most_prompts = sampling_limit(backend, self.target.vocab_size(), count).0;
        }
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
        let draft_tokens = self.draft.map_or(0, |(_, count)| count).min(drafting.most);
        let capacity = longest + if self.whole_rounds { draft_tokens } else { 0 };
        let mut session = self.target.start_decoding(prompts, capacity, &drafting.target_layers)?;
        let mut drafter = self.draft.map(|(draft, _)| draft.drafter(prompts, capacity)).transpose()?;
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
                self.propose(drafter, draft_tokens, &*session, &mut open)?;
            }
            let verdicts = self.verify(&mut *session, &open, prompts)?;
            for (sequence, mut tokens) in open.iter_mut().zip(verdicts) {
                let completion = &mut completions[sequence.index];
                let proposed = std::mem::take(&mut sequence.proposals).len();
                if proposed > 0 && proposed == draft_tokens {
                    completion.accepted.push(tokens.len() - 1);
                }
                tokens.truncate(sequence.end - sequence.tokens.len());
                if let Some(stop) = tokens.iter().position(|token| self.stop_tokens.contains(token)) {
                    tokens.truncate(stop + 1);
                    sequence.end = sequence.tokens.len() + tokens.len();
                }
                completion.rounds.extend(prefilled.then_some(tokens.len()));
                completion.times.push(start.elapsed().as_secs_f64());
                completion.ids.extend(&tokens);
                sequence.tokens.extend(tokens);
                if self.has_ended.is_some_and(|has_ended| has_ended(&completion.ids)) {
                    sequence.end = sequence.tokens.len();
                }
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
        let process = |logits: &Tensor, rows: std::ops::Range<usize>| {
            processors::process(self.logits, self.stop_tokens, head, logits, &histories[rows])
        };
        let mut all = Distribution::read(head, states, self.target.vocab_size(), self.temperature, &process)?;
        for distribution in &mut all {
            if let Distribution::Spread(probabilities) = distribution {
                processors::truncate(self.logits, probabilities);
            }
        }
        Ok(all)
    }

    fn propose(
        &self,
        drafter: &mut dyn Drafter,
        most: usize,
        target: &dyn Decoding,
        open: &mut [Sequence],
    ) -> Result<()> {
        let room = |sequence: &Sequence| {
            let end = if self.whole_rounds { self.max_length } else { sequence.end };
            // The target adds a token of its own.
            most.min(end - sequence.tokens.len() - 1)
        };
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
            // A draft that gives several rows of one request at once does not know what each will follow.
            let texts = Vec::from_iter(open.iter().zip(&proposals).map(|(sequence, own)| sequence.text(own)));
            let histories = owners
                .iter()
                .map(|&owner| History { tokens: &texts[owner], prompt_length: open[owner].prompt_length });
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
    fn verify(
        &self,
        session: &mut dyn Decoding,
        open: &[Sequence],
        prompts: &[Sample],
    ) -> Result<Vec<Vec<u32>>> {
        let texts = Vec::from_iter(open.iter().map(|sequence| sequence.text(&sequence.proposals)));
        let feeds = open.iter().zip(&texts).map(|(sequence, tokens)| Feed {
            sequence: sequence.index,
            tokens,
            committed: sequence.tokens.len(),
            outputs: sequence.proposals.len() + 1,
        });
        let states = session.advance(&feeds.collect::<Vec<_>>())?;
        if !is_finite(&states)? {
            let read = open.iter().zip(texts).map(|(sequence, text)| {
                let prompt = prompts[sequence.index].clone();
                Sample { labelled: vec![false; text.len()], tokens: text, ..prompt }
            });
            return Err(self.target.explain_overflow(&Batch::from_iter(read)));
        }
        let histories = open.iter().zip(&texts).flat_map(|(sequence, text)| {
            let prompt_length = sequence.prompt_length;
            (sequence.tokens.len()..=text.len())
                .map(move |end| History { tokens: &text[..end], prompt_length })
        });
        let distributions = self.distributions(self.target.head(), &states, &Vec::from_iter(histories))?;
        let mut rest = distributions.as_slice();
        let verdicts = open.iter().map(|sequence| {
            let own;
            let proposals = &sequence.proposals;
            (own, rest) = rest.split_at(proposals.len() + 1);
            verify(proposals, own, sequence.key.purpose("verify").with(sequence.tokens.len()))
        });
        Ok(verdicts.collect())
    }
}
