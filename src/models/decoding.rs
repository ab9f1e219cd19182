//! What generation asks of a model: to read tokens a few at a time, or to propose some.

use std::ops::Range;

use candle_core::Tensor;

use super::head::Head;
use crate::data::{Batch, Sample};
use crate::error::{Error, Result};
use crate::ops::Backend;

/// A place in a target whose hidden states a draft reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HiddenLayer {
    /// The residual stream after this layer.
    After(usize),
    /// The state after the final norm.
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

/// Whether some hidden states are all finite. It can be asked later, when the host has had to wait anyway.
pub struct FiniteCheck(Tensor);

impl FiniteCheck {
    pub fn start(backend: &Backend, states: &Tensor) -> Result<Self> {
        // Zero times a number is zero only if that is finite.
        Ok(Self((backend.widen(states)? * 0.0)?.sum(1)?))
    }

    pub fn passes(&self, backend: &Backend) -> Result<bool> {
        Ok(backend.read::<f32>(&self.0)?.iter().all(|&sum| sum == 0.0))
    }
}

/// The same at once, which waits for the device.
pub fn is_finite(backend: &Backend, states: &Tensor) -> Result<bool> {
    FiniteCheck::start(backend, states)?.passes(backend)
}

/// A model that predicts the next token from the tokens alone.
pub trait CausalLm {
    fn head(&self) -> &Head;
    fn vocab_size(&self) -> usize;
    /// The context that it was made for.
    fn max_positions(&self) -> usize;
    /// Whether it cannot read past that at all.
    fn has_learned_positions(&self) -> bool;
    /// The f32 bytes of the decoding state of one sequence of this length.
    fn state_bytes(&self, length: usize) -> usize;
    /// The error for a batch on which its hidden states are not finite.
    fn explain_overflow(&self, _batch: &Batch) -> Error {
        Error::failed("the model's hidden states are not finite")
    }
    /// Starts a batch with a sequence for each prompt, which has room for so many tokens in all. It keeps the
    /// hidden states of the `kept` layers.
    fn start_decoding<'a>(
        &'a self,
        prompts: &[Sample],
        capacities: &[usize],
        kept: &'a [HiddenLayer],
    ) -> Result<Box<dyn Decoding + 'a>>;
}

pub struct Feed<'a> {
    pub sequence: usize,
    /// The whole sequence. The state keeps what it holds of it, and forgets the rest.
    pub tokens: &'a [u32],
    /// So many of them are final. The others are proposals, which may yet be rejected.
    pub committed: usize,
    /// For how many of its last tokens the hidden states are wanted.
    pub outputs: usize,
}

/// A model's state while it decodes a batch of sequences.
pub trait Decoding {
    /// Reads what is new in each feed, and returns the wanted final hidden states. Feeds come in rising order.
    fn advance(&mut self, feeds: &[Feed]) -> Result<Tensor>;
    /// Starts these sequences again, from new prompts that fit their room.
    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()>;
    /// The sequence has ended.
    fn free(&mut self, sequence: usize);
    /// The kept hidden states of some sequences' spans of tokens that have been read, one below the other.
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
    /// A draft with a confidence head stops before the first proposal that it gives a lower chance.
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

/// Any causal model as a draft: it reads each of its own proposals in turn.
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
        // A padding id that only the target has can be read as any token: the target checks the result.
        let known = |&token: &u32| if (token as usize) < model.vocab_size() { token } else { 0 };
        let mut texts: Vec<Vec<u32>> =
            requests.iter().map(|request| request.tokens.iter().map(known).collect()).collect();
        let context = if model.has_learned_positions() { model.max_positions() } else { usize::MAX };
        for slot in 0.. {
            let goes_on = |&index: &usize| slot < requests[index].count && texts[index].len() <= context;
            let owners = Vec::from_iter((0..requests.len()).filter(goes_on));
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
