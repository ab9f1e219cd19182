//! The loop: a prefill, and then rounds in which a draft proposes and the target verifies.

use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use candle_core::Tensor;

use super::lookup::look_up;
use super::processors::{self, History};
use super::sampling::Sampler;
use super::sequence::{Completion, KnownAnswer, Sequence};
use super::verify;
use crate::data::{Batch, Sample};
use crate::error::{Error, Result};
use crate::models::{
    CausalLm, Decoding, DraftRequest, Drafter, Feed, FiniteCheck, Head, HiddenLayer, LogitsSettings, Model,
};
use crate::monitor::Monitor;
use crate::ops::{Draw, NONE, Proposal, Sampling};
use crate::random::Key;

/// A model with its generation config: the stop tokens and the settings of the logits processors.
pub struct Engine {
    pub model: Rc<dyn CausalLm>,
    stop_tokens: Vec<u32>,
    logits: LogitsSettings,
}

impl Engine {
    pub fn new(model: Rc<dyn CausalLm>, stop_tokens: &[u32], logits: LogitsSettings) -> Self {
        Self { model, stop_tokens: stop_tokens.into(), logits }
    }

    /// A greedy generator with no draft, limited by the model's context length.
    pub fn generator<'a>(&'a self, max_new_tokens: usize, key: Key, monitor: &'a Monitor) -> Generator<'a> {
        Generator::new(&*self.model, &self.stop_tokens, &self.logits, max_new_tokens, key, monitor)
    }
}

type HasEnded<'a> = dyn Fn(&[u32]) -> bool + 'a;
/// For a whole sample, the target's hidden states that the draft reads, if it reads any.
type SampleFeatures<'a> = dyn Fn(&Sample) -> Result<Option<Tensor>> + 'a;

#[derive(Clone, Copy)]
pub struct Generator<'a> {
    pub target: &'a dyn CausalLm,
    /// A draft, and how many tokens it proposes in a round.
    pub draft: Option<(&'a dyn Model, usize)>,
    /// The draft stops proposing below this confidence, as in [`DraftRequest`].
    pub min_confidence: f32,
    /// Without a draft, how many tokens prompt lookup proposes per round.
    pub lookup_tokens: usize,
    pub max_new_tokens: usize,
    /// The most tokens of a prompt and its answer together.
    pub max_length: usize,
    /// 0 is greedy.
    pub temperature: f32,
    pub stop_tokens: &'a [u32],
    pub logits: &'a LogitsSettings,
    /// An extra stopping criterion on the new tokens, such as a stop string.
    pub has_ended: Option<&'a HasEnded<'a>>,
    /// Whether the draft proposes all its tokens in an answer's last round too, as it does in a server.
    pub whole_rounds: bool,
    /// Set if the samples' labels are the target's own greedy answers. Proposals are then checked against those,
    /// and the target runs only where they end.
    pub known_answers: Option<&'a SampleFeatures<'a>>,
    /// Without a draft, the layers whose hidden states each completion gets.
    pub kept_layers: &'a [HiddenLayer],
    /// The most sequences that are decoded together.
    pub max_batch_size: usize,
    /// The bytes of decoding state that a batch of `answer_all` may fill. By default it follows the free memory.
    pub state_budget: Option<usize>,
    pub key: Key,
    pub monitor: &'a Monitor,
}

/// Some prompts to answer.
#[derive(Clone, Copy)]
pub(super) struct Requests<'a> {
    pub prompts: &'a [Sample],
    /// The same samples with their known answers, or empty if those are not used.
    pub answered: &'a [Sample],
    /// The first prompt's index in the dataset, which seeds its sampling.
    pub first: usize,
    /// How many are decoded at a time.
    pub batch_size: usize,
}

impl<'a> Generator<'a> {
    /// A greedy generator with no draft, limited by the target's context length.
    pub(super) fn new(
        target: &'a dyn CausalLm,
        stop_tokens: &'a [u32],
        logits: &'a LogitsSettings,
        max_new_tokens: usize,
        key: Key,
        monitor: &'a Monitor,
    ) -> Self {
        Self {
            target,
            draft: None,
            min_confidence: 0.0,
            lookup_tokens: 0,
            max_new_tokens,
            max_length: target.max_positions(),
            temperature: 0.0,
            stop_tokens,
            logits,
            has_ended: None,
            whole_rounds: false,
            known_answers: None,
            kept_layers: &[],
            max_batch_size: usize::MAX,
            state_budget: None,
            key,
            monitor,
        }
    }

    /// Generates for the prompts as one batch. `first` is the first one's index in the dataset, which seeds its
    /// sampling.
    pub fn generate(&self, prompts: &[Sample], first: usize) -> Result<Vec<Completion>> {
        let mut completions = vec![Completion::default(); prompts.len()];
        let requests =
            Requests { prompts, answered: &[], first, batch_size: prompts.len().min(self.max_batch_size) };
        self.run(requests, &|_| {}, &mut |index, completion| {
            completions[index] = completion;
            Ok(())
        })?;
        Ok(completions)
    }

    /// How many tokens of an answer the target would not have chosen greedily, given those before each.
    pub fn disagreements(&self, prompt: &Sample, answer: &[u32]) -> Result<usize> {
        let Some((_, read)) = answer.split_last() else { return Ok(0) };
        let (prompt_length, text) = (prompt.tokens.len(), [&prompt.tokens[..], read].concat());
        let mut session = self.target.start_decoding(std::slice::from_ref(prompt), &[text.len()], &[])?;
        let states = session.advance(&[Feed {
            sequence: 0,
            tokens: &text,
            committed: text.len(),
            outputs: answer.len(),
        }])?;
        let histories = Vec::from_iter(
            (prompt_length..=text.len()).map(|end| History { tokens: &text[..end], prompt_length }),
        );
        let greedy = Self { temperature: 0.0, ..*self };
        let own = greedy.choose(self.target.head(), &states, &histories, &[], None, &mut drop)?;
        Ok(own.iter().zip(answer).filter(|(own, token)| own != token).count())
    }

    fn draft_tokens(&self) -> usize {
        self.draft.map_or(self.lookup_tokens, |(draft, count)| count.min(draft.drafting().most))
    }

    /// The greatest length of a prompt with its answer.
    fn end_of(&self, prompt: &Sample) -> usize {
        let length = prompt.tokens.len();
        length + self.max_new_tokens.min(self.max_length.saturating_sub(length))
    }

    /// The cache length that a prompt needs, including proposals past the answer's end.
    pub(super) fn capacity_of(&self, prompt: &Sample) -> usize {
        self.end_of(prompt) + if self.whole_rounds { self.draft_tokens() } else { 0 }
    }

    fn begin(&self, requests: Requests, index: usize, batch_index: usize) -> Result<Sequence> {
        let prompt = &requests.prompts[index];
        let known = self.known_answers.zip(requests.answered.get(index)).map(|(features, whole)| {
            Ok::<_, Error>(KnownAnswer { tokens: whole.tokens.clone(), features: features(whole)? })
        });
        Ok(Sequence {
            index,
            batch_index,
            tokens: prompt.tokens.clone(),
            prompt_length: prompt.tokens.len(),
            end: self.end_of(prompt),
            key: self.key.with(requests.first + index),
            proposals: Vec::new(),
            is_whole_round: false,
            known: known.transpose()?,
            completion: Completion::default(),
        })
    }

    /// Decodes with continuous batching. `finish` gets each completion as it ends, and the next prompt then takes
    /// its batch index. `progress` gets the number of prompts done, counting partial ones as fractions.
    pub(super) fn run(
        &self,
        requests: Requests,
        progress: &dyn Fn(f64),
        finish: &mut dyn FnMut(usize, Completion) -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        let Requests { prompts, batch_size, .. } = requests;
        let mut capacities = Vec::from_iter(prompts.iter().map(|prompt| self.capacity_of(prompt)));
        if batch_size < prompts.len() {
            capacities = vec![capacities.into_iter().max().unwrap_or(0); batch_size];
        }
        let read_by_draft = self.draft.map(|(draft, _)| draft.drafting().target_layers);
        let kept = read_by_draft.as_deref().unwrap_or(self.kept_layers);
        let starting = &prompts[..batch_size];
        let mut session = self.target.start_decoding(starting, &capacities, kept)?;
        let mut drafter = self.draft.map(|(draft, _)| draft.drafter(starting, &capacities)).transpose()?;
        let mut active: Vec<Sequence> =
            (0..batch_size).map(|index| self.begin(requests, index, index)).collect::<Result<_>>()?;
        let mut waiting = batch_size..prompts.len();
        while !active.is_empty() {
            self.monitor.check_stop()?;
            if !active.iter().any(Sequence::has_ended) {
                let draft_probabilities = self.propose(drafter.as_deref_mut(), &*session, &mut active)?;
                let committed =
                    self.tokens_to_commit(&mut *session, &mut active, draft_probabilities.as_ref(), prompts)?;
                for (sequence, tokens) in active.iter_mut().zip(committed) {
                    sequence.commit(tokens, self.stop_tokens);
                    sequence.completion.times.push(start.elapsed().as_secs_f64());
                    if self.has_ended.is_some_and(|has_ended| has_ended(&sequence.completion.ids)) {
                        sequence.end = sequence.tokens.len();
                    }
                }
            }
            let mut joining = Vec::new();
            for mut ended in active.extract_if(.., |sequence| sequence.has_ended()) {
                if self.draft.is_none() && !kept.is_empty() && !ended.completion.ids.is_empty() {
                    let read = session.features(&[(ended.batch_index, 0..ended.tokens.len() - 1)])?;
                    ended.completion.hidden_states = Some(read.force_contiguous()?);
                }
                session.free(ended.batch_index);
                finish(ended.index, ended.completion)?;
                joining.extend(waiting.next().map(|index| (ended.batch_index, index)));
            }
            if !joining.is_empty() {
                let new = Vec::from_iter(
                    joining.iter().map(|&(batch_index, index)| (batch_index, &prompts[index])),
                );
                session.restart(&new)?;
                if let Some(drafter) = &mut drafter {
                    drafter.restart(&new)?;
                }
                for (batch_index, index) in joining {
                    active.push(self.begin(requests, index, batch_index)?);
                }
                active.sort_by_key(|sequence| sequence.batch_index);
            }
            progress(waiting.start as f64 - active.iter().map(Sequence::share_left).sum::<f64>());
        }
        Ok(())
    }

    /// As [`Sampler::choose`], under the target's settings.
    fn choose(
        &self,
        head: &Head,
        states: &Tensor,
        histories: &[History],
        draws: &[Draw],
        draft_probabilities: Option<&Tensor>,
        keep: &mut dyn FnMut(Tensor),
    ) -> Result<Vec<u32>> {
        let process = &|logits: &Tensor, rows: Range<usize>| {
            processors::process(self.logits, self.stop_tokens, head, logits, &histories[rows])
        };
        let &LogitsSettings { top_k, top_p, min_p, .. } = self.logits;
        let sampling = Sampling { temperature: self.temperature, top_k, top_p, min_p };
        Sampler { head, limit: self.target.vocab_size(), sampling, process, draft_probabilities }
            .choose(states, draws, keep)
    }

    /// Sets each sequence's proposals. If they were sampled, returns the draft's probabilities.
    fn propose(
        &self,
        drafter: Option<&mut (dyn Drafter + '_)>,
        target: &dyn Decoding,
        active: &mut [Sequence],
    ) -> Result<Option<Tensor>> {
        let most = self.draft_tokens();
        let room = |sequence: &Sequence| {
            let end = if self.whole_rounds { self.max_length } else { sequence.end };
            // Leave room for the target's bonus token.
            most.min(end - sequence.tokens.len() - 1)
        };
        let is_prefilled = |sequence: &Sequence| !sequence.completion.ids.is_empty();
        let mut active =
            Vec::from_iter(active.iter_mut().filter(|sequence| is_prefilled(sequence) && room(sequence) > 0));
        active.iter_mut().for_each(|sequence| sequence.is_whole_round = room(sequence) == most);
        let Some(drafter) = drafter.filter(|_| !active.is_empty()) else {
            for sequence in active {
                let found = look_up(&sequence.tokens, room(sequence)).iter();
                sequence.proposals = found.map(|&token| Proposal { token, row: NONE }).collect();
            }
            return Ok(None);
        };
        let mut draft_probabilities = Vec::new();
        let mut proposed = 0;
        let mut proposals: Vec<Vec<Proposal>> = active.iter().map(|_| Vec::new()).collect();
        let requests = active.iter().map(|sequence| DraftRequest {
            sequence: sequence.batch_index,
            tokens: &sequence.tokens,
            count: room(sequence),
            min_confidence: self.min_confidence,
        });
        let features = |spans: &[(usize, Range<usize>)]| {
            let each = spans.iter().map(|(batch_index, span)| {
                let sequence =
                    &active[active.partition_point(|sequence| sequence.batch_index < *batch_index)];
                match sequence.known.as_ref().and_then(|known| known.features.as_ref()) {
                    Some(all) => Ok(all.narrow(0, span.start, span.len())?),
                    None => target.features(&[(*batch_index, span.clone())]),
                }
            });
            Ok(Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0)?)
        };
        drafter.propose(&Vec::from_iter(requests), &features, &mut |head, states, owners| {
            // A block draft predicts several positions at once, so the logits processors see only the proposals of
            // earlier calls.
            let texts =
                Vec::from_iter(active.iter().zip(&proposals).map(|(sequence, own)| sequence.text(own)));
            let histories = owners
                .iter()
                .map(|&owner| History { tokens: &texts[owner], prompt_length: active[owner].prompt_length });
            let mut slots = Vec::from_iter(proposals.iter().map(Vec::len));
            let draws = Vec::from_iter(owners.iter().map(|&owner| {
                // A fresh random number for each round and position, so that a rejected draw is never reused.
                let key =
                    active[owner].key.purpose("propose").with(active[owner].tokens.len()).with(slots[owner]);
                slots[owner] += 1;
                Draw { point: key.uniform(), against: None }
            }));
            let chosen = self.choose(head, states, &Vec::from_iter(histories), &draws, None, &mut |own| {
                draft_probabilities.push(own)
            })?;
            for (&owner, &token) in owners.iter().zip(&chosen) {
                proposals[owner].push(Proposal {
                    token,
                    row: if draft_probabilities.is_empty() { NONE } else { proposed },
                });
                proposed += 1;
            }
            Ok(chosen)
        })?;
        active.into_iter().zip(proposals).for_each(|(sequence, proposals)| sequence.proposals = proposals);
        Ok((!draft_probabilities.is_empty()).then(|| Tensor::cat(&draft_probabilities, 0)).transpose()?)
    }

    /// The tokens that each sequence commits in this round: its accepted proposals, and one token from the target.
    fn tokens_to_commit(
        &self,
        session: &mut dyn Decoding,
        active: &mut [Sequence],
        draft_probabilities: Option<&Tensor>,
        prompts: &[Sample],
    ) -> Result<Vec<Vec<u32>>> {
        let known = Vec::from_iter(active.iter_mut().map(Sequence::verify_from_known));
        let unknown = Vec::from_iter(active.iter().filter(|sequence| sequence.known.is_none()));
        let verified = if unknown.is_empty() {
            Vec::new()
        } else {
            self.verify(session, &unknown, draft_probabilities, prompts)?
        };
        let mut verified = verified.into_iter();
        Ok(known.into_iter().filter_map(|tokens| tokens.or_else(|| verified.next())).collect())
    }

    /// Finds those tokens with one forward pass of the target.
    fn verify(
        &self,
        session: &mut dyn Decoding,
        active: &[&Sequence],
        draft_probabilities: Option<&Tensor>,
        prompts: &[Sample],
    ) -> Result<Vec<Vec<u32>>> {
        let texts = Vec::from_iter(active.iter().map(|sequence| sequence.text(&sequence.proposals)));
        let feeds = active.iter().zip(&texts).map(|(sequence, tokens)| Feed {
            sequence: sequence.batch_index,
            tokens,
            committed: sequence.tokens.len(),
            outputs: sequence.proposals.len() + 1,
        });
        let states = session.advance(&feeds.collect::<Vec<_>>())?;
        let head = self.target.head();
        let finite = FiniteCheck::start(&head.backend, &states)?;
        let histories = active.iter().zip(&texts).flat_map(|(sequence, text)| {
            let prompt_length = sequence.prompt_length;
            (sequence.tokens.len()..=text.len())
                .map(move |end| History { tokens: &text[..end], prompt_length })
        });
        let draws = active.iter().flat_map(|sequence| {
            verify::draws(&sequence.proposals, sequence.key.purpose("verify").with(sequence.tokens.len()))
        });
        let chosen = self.choose(
            head,
            &states,
            &Vec::from_iter(histories),
            &Vec::from_iter(draws),
            draft_probabilities,
            &mut drop,
        )?;
        if !finite.passes(&head.backend)? {
            let read = active.iter().zip(texts).map(|(sequence, text)| {
                let prompt = prompts[sequence.index].clone();
                Sample { labelled: vec![false; text.len()], tokens: text, ..prompt }
            });
            return Err(self.target.explain_overflow(&Batch::from_iter(read)));
        }
        let mut rest = chosen.as_slice();
        let committed = active.iter().map(|sequence| {
            let own;
            (own, rest) = rest.split_at(sequence.proposals.len() + 1);
            verify::committed(&sequence.proposals, own).expect("the target chose one token more")
        });
        Ok(committed.collect())
    }
}
