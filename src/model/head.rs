//! The head: from hidden states to logits, a chunk of rows at a time.

use std::ops::Range;

use candle_core::Tensor;

use crate::error::Result;
use crate::ops::{self, Backend, Linear, Param, Tape, Value};

/// Rows of logits that exist at once. Fewer would spend more time reading the weight than using it.
pub const CHUNK_ROWS: usize = 192;

#[derive(Clone)]
pub struct Head {
    linear: Linear,
    /// Logits stay f32 in every precision.
    pub backend: Backend,
}

impl Head {
    pub fn new(weight: Param, backend: &Backend) -> Self {
        Self { linear: Linear { weight, bias: None }, backend: backend.exact() }
    }

    pub fn weight(&self) -> &Param {
        &self.linear.weight
    }

    pub fn vocab(&self) -> usize {
        self.weight().spec().shape[0]
    }

    /// Splits `rows` into nearly equal chunks.
    pub fn chunks(rows: usize) -> impl Iterator<Item = Range<usize>> {
        let count = rows.div_ceil(CHUNK_ROWS);
        (0..count).map(move |index| rows * index / count..rows * (index + 1) / count)
    }

    pub fn project(&self, tape: &Tape, states: &Value) -> Result<Value> {
        Ok(tape.linear(states, &self.linear)?)
    }

    /// The logits of some rows, with no gradient.
    pub fn logits(&self, states: &Tensor, rows: Range<usize>) -> Result<Tensor> {
        let states = Value::constant(states.narrow(0, rows.start, rows.len())?);
        Ok(self.project(&Tape::new(&self.backend, false), &states)?.detach())
    }

    /// Each row's likeliest token among the first `limit`.
    pub fn argmax(&self, states: &Tensor, limit: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for rows in Self::chunks(states.dim(0)?) {
            tokens.extend(ops::argmax(&self.backend, &self.logits(states, rows)?, limit.min(self.vocab()))?);
        }
        Ok(tokens)
    }

    /// Each row's distribution over the first `limit` tokens.
    pub fn probabilities(&self, states: &Tensor, limit: usize, temperature: f32) -> Result<Vec<Vec<f32>>> {
        let mut all = Vec::new();
        for rows in Self::chunks(states.dim(0)?) {
            let logits = self.logits(states, rows)?;
            all.extend(
                ops::probabilities(&self.backend, &logits, limit.min(self.vocab()), temperature)?
                    .to_vec2()?,
            );
        }
        Ok(all)
    }
}
