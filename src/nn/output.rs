//! A sublayer's output stage: a projection, an optional norm, and the residual connection.

use candle_core::Result;

use super::dropout::Dropout;
use super::modules::{LinearSpec, NormSpec, Params};
use crate::ops::{Linear, Norm, Param, Tape, Value};

pub(super) struct Output {
    linear: Linear,
    norm: Option<Norm>,
}

impl Output {
    pub fn new(linear: &LinearSpec, norm: Option<&NormSpec>, params: &Params) -> Self {
        Self { linear: linear.build(params), norm: norm.map(|norm| norm.build(params)) }
    }

    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.linear.params().chain(self.norm.iter().flat_map(Norm::params))
    }

    pub fn project(&self, tape: &Tape, hidden: &Value) -> Result<Value> {
        norm_if(tape, tape.linear(hidden, &self.linear)?, self.norm.as_ref())
    }

    /// Adds it to the residual stream `x`, after dropout if there is any.
    pub fn add_to(&self, tape: &Tape, x: &Value, hidden: &Value, dropout: Option<&Dropout>) -> Result<Value> {
        match (dropout, &self.norm) {
            (None, None) => tape.linear_onto(x, hidden, &self.linear),
            (None, _) => tape.add(x, &self.project(tape, hidden)?),
            (Some(dropout), _) => tape.add(x, &dropout.apply(tape, &self.project(tape, hidden)?)?),
        }
    }
}

pub(super) fn norm_if(tape: &Tape, x: Value, norm: Option<&Norm>) -> Result<Value> {
    norm.map_or(Ok(x.clone()), |norm| tape.norm(&x, norm))
}
