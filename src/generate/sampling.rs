//! From hidden states to tokens. Logits and probabilities stay on the device.

use std::ops::Range;

use candle_core::Tensor;

use crate::error::Result;
use crate::models::Head;
use crate::ops::{self, Draw, Sampling};

#[derive(Clone, Copy)]
pub struct Sampler<'a> {
    pub head: &'a Head,
    /// Only token ids below this can be chosen.
    pub limit: usize,
    /// A temperature of 0 is greedy, and reads no draw.
    pub sampling: Sampling,
    /// The logits processors. They get each chunk of logits, to change in place, and its range of rows.
    pub process: &'a dyn Fn(&Tensor, Range<usize>) -> Result<()>,
    /// The draft's probabilities, for the draws that verify a proposal.
    pub draft_probabilities: Option<&'a Tensor>,
}

impl<'a> Sampler<'a> {
    /// Plain sampling over the whole vocabulary, with no logits processors.
    pub fn new(head: &'a Head, temperature: f32) -> Self {
        Self {
            head,
            limit: usize::MAX,
            sampling: Sampling::at(temperature),
            process: &|_, _| Ok(()),
            draft_probabilities: None,
        }
    }

    fn is_greedy(&self) -> bool {
        self.sampling.temperature < f32::MIN_POSITIVE
    }

    /// Chooses a token for each hidden state, with one device sync. When sampling, `keep` gets each chunk of
    /// probabilities.
    pub fn choose(&self, states: &Tensor, draws: &[Draw], keep: &mut dyn FnMut(Tensor)) -> Result<Vec<u32>> {
        let Self { head, sampling, draft_probabilities, .. } = *self;
        let backend = &head.backend;
        let columns = head.below(self.limit);
        let mut chunks = Vec::new();
        for rows in head.chunks(states.dim(0)?) {
            let logits = head.logits(states, rows.clone())?;
            (self.process)(&logits, rows.clone())?;
            if self.is_greedy() {
                chunks.push(ops::argmax(backend, &logits, columns)?);
                continue;
            }
            let probabilities = ops::probabilities(backend, &logits, columns, head.columns()?, sampling)?;
            chunks.push(ops::draw(backend, &probabilities, draft_probabilities, &draws[rows])?);
            keep(probabilities);
        }
        let chosen =
            chunks.iter().map(|chunk| backend.read::<u32>(chunk)).collect::<Result<Vec<_>, _>>()?.concat();
        Ok(if self.is_greedy() {
            chosen.into_iter().map(|column| head.token(column)).collect()
        } else {
            chosen
        })
    }
}

/// The argmax token of each hidden state.
pub fn argmax_tokens(head: &Head, states: &Tensor) -> Result<Vec<u32>> {
    Sampler::new(head, 0.0).choose(states, &[], &mut drop)
}
