//! From hidden states to tokens. Logits and probabilities stay on the device.

use std::ops::Range;

use candle_core::Tensor;

use crate::error::Result;
use crate::models::Head;
use crate::ops::{self, Draw, Sampling};

#[derive(Clone, Copy)]
pub struct Sampler<'a> {
    pub head: &'a Head,
    /// It chooses among the tokens below this.
    pub limit: usize,
    /// A temperature of 0 is greedy, and reads no draw.
    pub sampling: Sampling,
    /// It may change each chunk of logits, whose rows it is told.
    pub process: &'a dyn Fn(&Tensor, Range<usize>) -> Result<()>,
    /// The probabilities that the proposals among the draws came from.
    pub drafts: Option<&'a Tensor>,
}

impl<'a> Sampler<'a> {
    /// With all of the head's logits, as they are.
    pub fn new(head: &'a Head, temperature: f32) -> Self {
        Self {
            head,
            limit: usize::MAX,
            sampling: Sampling::at(temperature),
            process: &|_, _| Ok(()),
            drafts: None,
        }
    }

    fn is_greedy(&self) -> bool {
        self.sampling.temperature < f32::MIN_POSITIVE
    }

    /// A token for each hidden state, after one wait for the device. `keep` gets each chunk of their probabilities.
    pub fn choose(&self, states: &Tensor, draws: &[Draw], keep: &mut dyn FnMut(Tensor)) -> Result<Vec<u32>> {
        let Self { head, sampling, drafts, .. } = *self;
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
            chunks.push(ops::draw(backend, &probabilities, drafts, &draws[rows])?);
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

/// Each hidden state's likeliest token.
pub fn likeliest_tokens(head: &Head, states: &Tensor) -> Result<Vec<u32>> {
    Sampler::new(head, 0.0).choose(states, &[], &mut drop)
}
