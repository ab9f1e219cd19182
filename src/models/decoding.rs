//! The interfaces that generation uses: incremental decoding, and drafting.

use std::ops::Range;

use candle_core::Tensor;

use super::head::Head;
use crate::data::{Batch, Sample};
use crate::error::{Error, Result};
use crate::ops::Backend;

/// A target layer whose hidden states a draft reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HiddenLayer {
    /// The residual stream after this layer.
    After(usize),
    /// The hidden states after the final norm.
    Final,
}

impl HiddenLayer {
    /// How many of a decoder's layers must run to reach all of `wanted`.
    pub fn depth(wanted: &[Self], layers: usize) -> usize {
        wanted
            .iter()
            .map(|place| if let Self::After(layer) = place { layer + 1 } else { layers })
            .max()
            .unwrap_or(0)
    }
}

/// A deferred check that hidden states are finite. Read it when the host has to sync with the device anyway.
pub struct FiniteCheck(Tensor);

impl FiniteCheck {
    pub fn start(backend: &Backend, states: &Tensor) -> Result<Self> {
        // x·0 is NaN if x is infinite or NaN, and 0 otherwise.
        Ok(Self((backend.widen(states)? * 0.0)?.sum(1)?))
    }

    pub fn passes(&self, backend: &Backend) -> Result<bool> {
        Ok(backend.read::<f32>(&self.0)?.iter().all(|&sum| sum == 0.0))
    }
}

/// An immediate [`FiniteCheck`], which syncs with the device.
pub fn is_finite(backend: &Backend, states: &Tensor) -> Result<bool> {
    FiniteCheck::start(backend, states)?.passes(backend)
}

/// A model that predicts the next token from the tokens alone.
pub trait CausalLm {
    fn head(&self) -> &Head;
    fn vocab_size(&self) -> usize;
    /// The context length that it was trained for.
    fn max_positions(&self) -> usize;
    /// Whether it has learned position embeddings, which make `max_positions` a hard limit.
    fn has_learned_positions(&self) -> bool;
    /// The f32 bytes of the decoding state of one sequence of this length.
    fn state_bytes(&self, length: usize) -> usize;
    /// The error for a batch on which its hidden states are not finite.
    fn explain_overflow(&self, _batch: &Batch) -> Error {
        Error::failed("the model's hidden states are not finite")
    }
    /// Starts decoding a batch, with one sequence per prompt. `capacities` are their maximum lengths. The hidden
    /// states of the `kept` layers are saved for a draft to read.
    fn start_decoding<'a>(
        &'a self,
        prompts: &[Sample],
        capacities: &[usize],
        kept: &'a [HiddenLayer],
    ) -> Result<Box<dyn Decoding + 'a>>;
}

/// One sequence's input to [`Decoding::advance`].
pub struct Feed<'a> {
    pub sequence: usize,
    /// All tokens of the sequence. The cache keeps its common prefix with these, and drops the rest.
    pub tokens: &'a [u32],
    /// The number of tokens that are final. The rest are draft tokens, which may still be rejected.
    pub committed: usize,
    /// The number of last tokens to return hidden states for.
    pub outputs: usize,
}

/// A model's state while it decodes a batch of sequences.
pub trait Decoding {
    /// Runs the uncached tokens of each feed, and returns the requested final hidden states. Feeds are sorted by
    /// sequence.
    fn advance(&mut self, feeds: &[Feed]) -> Result<Tensor>;
    /// Reuses these sequences for new prompts, which must fit their capacities.
    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()>;
    /// The sequence has ended.
    fn free(&mut self, sequence: usize);
    /// The saved hidden states of these (sequence, token range) spans, concatenated by rows.
    fn features(&self, spans: &[(usize, Range<usize>)]) -> Result<Tensor>;
}

/// One sequence's request for proposals.
pub struct DraftRequest<'a> {
    /// Which of the drafter's prompts it continues.
    pub sequence: usize,
    /// The prompt and all that has been committed since. The target has read all but the last.
    pub tokens: &'a [u32],
    /// At least 1, and no more than the draft can propose.
    pub count: usize,
    /// A draft with a confidence head stops before the first token whose confidence is below this.
    pub min_confidence: f32,
}

/// Chooses a token for each hidden state. Row i belongs to request `owners[i]`.
pub type Choose<'a> = dyn FnMut(&Head, &Tensor, &[usize]) -> Result<Vec<u32>> + 'a;

/// The target's hidden states that a draft reads, as [`Decoding::features`] gives them.
pub type Features<'a> = dyn Fn(&[(usize, Range<usize>)]) -> Result<Tensor> + 'a;

pub trait Drafter {
    /// As [`Decoding::restart`].
    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()>;

    /// Calls `choose` for each request's next `count` tokens, in order. There is at least one
    /// request, and they come in the order of their sequences.
    fn propose(&mut self, requests: &[DraftRequest], features: &Features, choose: &mut Choose) -> Result<()>;
}

/// Uses any causal language model as a draft, with one forward pass per proposed token.
pub struct Autoregressive<'a> {
    model: &'a dyn CausalLm,
    state: Box<dyn Decoding + 'a>,
}

impl<'a> Autoregressive<'a> {
    pub fn start(
        model: &'a dyn CausalLm,
        prompts: &[Sample],
        capacities: &[usize],
    ) -> Result<Box<dyn Drafter + 'a>> {
        Ok(Box::new(Self { model, state: model.start_decoding(prompts, capacities, &[])? }))
    }
}

impl Drafter for Autoregressive<'_> {
    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()> {
        self.state.restart(prompts)
    }

    fn propose(&mut self, requests: &[DraftRequest], _: &Features, choose: &mut Choose) -> Result<()> {
        let model = self.model;
        // The target's vocabulary may be padded beyond the draft's. Any token can replace such an id, since the
        // target verifies the result.
        let known = |&token: &u32| if (token as usize) < model.vocab_size() { token } else { 0 };
        let mut texts: Vec<Vec<u32>> =
            requests.iter().map(|request| request.tokens.iter().map(known).collect()).collect();
        let context = if model.has_learned_positions() { model.max_positions() } else { usize::MAX };
        for slot in 0.. {
            let is_active = |&index: &usize| slot < requests[index].count && texts[index].len() <= context;
            let owners = Vec::from_iter((0..requests.len()).filter(is_active));
            if owners.is_empty() {
                break;
            }
            let feeds = owners.iter().map(|&index| {
                let DraftRequest { sequence, tokens, .. } = requests[index];
                Feed { sequence, tokens: &texts[index], committed: tokens.len(), outputs: 1 }
            });
            let states = self.state.advance(&Vec::from_iter(feeds))?;
            for (&index, token) in owners.iter().zip(choose(model.head(), &states, &owners)?) {
                texts[index].push(token);
            }
        }
        Ok(())
    }
}
