//! The head: from hidden states to logits, a chunk of rows at a time.

use std::ops::Range;

use candle_core::Tensor;

use super::Vocabulary;
use crate::error::Result;
use crate::ops::{self, Backend, Linear, Param, ParamSpec, Tape, Value};

/// Rows of logits that exist at once. Fewer would spend more time reading the weight than using it.
pub const CHUNK_ROWS: usize = 192;

#[derive(Clone)]
pub struct Head {
    linear: Linear,
    /// The tokens that its logits stand for, if those are not all.
    pub vocabulary: Option<Vocabulary>,
    /// Logits stay f32 in every precision.
    pub backend: Backend,
}

impl Head {
    pub fn new(weight: Param, backend: &Backend) -> Self {
        Self { linear: Linear { weight, bias: None }, vocabulary: None, backend: backend.exact() }
    }

    /// Gives logits for only these tokens. The weight has a row for each of them, or for every token.
    pub fn over(mut self, vocabulary: Option<&Vocabulary>) -> Result<Self> {
        let Some(vocabulary) = vocabulary else { return Ok(self) };
        if !self.weight().trains() && self.rows() > vocabulary.len() {
            let rows = vocabulary.rows_of(&self.weight().value()?)?;
            let spec = ParamSpec { shape: rows.dims().into(), ..self.weight().spec().clone() };
            self.linear.weight = Param::frozen(spec, rows, &self.backend)?;
        }
        Ok(Self { vocabulary: Some(vocabulary.clone()), ..self })
    }

    pub fn weight(&self) -> &Param {
        &self.linear.weight
    }

    fn rows(&self) -> usize {
        self.weight().spec().shape[0]
    }

    /// How many of its logits stand for tokens below `limit`.
    pub fn below(&self, limit: usize) -> usize {
        let some = |vocabulary: &Vocabulary| vocabulary.ids().partition_point(|&id| (id as usize) < limit);
        self.vocabulary.as_ref().map_or(limit.min(self.rows()), some)
    }

    /// The token that a logit stands for.
    pub fn token(&self, logit: u32) -> u32 {
        self.vocabulary.as_ref().map_or(logit, |vocabulary| vocabulary.ids()[logit as usize])
    }

    /// The logit that stands for a token.
    pub fn logit(&self, token: u32) -> Option<u32> {
        let Some(vocabulary) = &self.vocabulary else { return Some(token) };
        vocabulary.ids().binary_search(&token).ok().map(|logit| logit as u32)
    }

    /// Splits `rows` into nearly equal chunks.
    pub fn chunks(rows: usize) -> impl Iterator<Item = Range<usize>> {
        let count = rows.div_ceil(CHUNK_ROWS);
        (0..count).map(move |index| rows * index / count..rows * (index + 1) / count)
    }

    pub fn project(&self, tape: &Tape, states: &Value) -> Result<Value> {
        let logits = tape.linear(states, &self.linear)?;
        // A whole weight that trains cannot be cut down beforehand.
        match self.vocabulary.as_ref().filter(|vocabulary| vocabulary.len() < self.rows()) {
            Some(vocabulary) => Ok(tape.select_columns(&logits, vocabulary.ids())?),
            None => Ok(logits),
        }
    }

    /// The logits of some rows, with no gradient.
    pub fn logits(&self, states: &Tensor, rows: Range<usize>) -> Result<Tensor> {
        let states = Value::constant(states.narrow(0, rows.start, rows.len())?);
        Ok(self.project(&Tape::new(&self.backend, false), &states)?.detach())
    }

    /// Each row's likeliest token below `limit`.
    pub fn argmax(&self, states: &Tensor, limit: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for rows in Self::chunks(states.dim(0)?) {
            let best = ops::argmax(&self.backend, &self.logits(states, rows)?, self.below(limit))?;
            tokens.extend(best.into_iter().map(|logit| self.token(logit)));
        }
        Ok(tokens)
    }

    /// Each row's distribution over the tokens below `limit`, by token.
    pub fn probabilities(&self, states: &Tensor, limit: usize, temperature: f32) -> Result<Vec<Vec<f32>>> {
        let mut all = Vec::new();
        for rows in Self::chunks(states.dim(0)?) {
            let logits = self.logits(states, rows)?;
            all.extend(
                ops::probabilities(&self.backend, &logits, self.below(limit), temperature)?.to_vec2()?,
            );
        }
        let Some(vocabulary) = &self.vocabulary else { return Ok(all) };
        Ok(all.iter().map(|chances| vocabulary.spread(chances)).collect())
    }
}
