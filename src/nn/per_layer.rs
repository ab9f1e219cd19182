//! Two small sublayers of Gemma 4: per-layer embeddings, and a scalar that multiplies the residual stream.

use std::f32::consts::FRAC_1_SQRT_2;

use candle_core::Result;

use super::modules::{LinearSpec, NormSpec, Params};
use super::output::Output;
use super::sublayer::{LayerInput, Sublayer, Tensors};
use crate::ops::{Activation, Linear, Norm, Param, ParamSpec, Role, Tape, Value};

/// The residual stream gates a narrow vector, which depends only on the token.
#[derive(Debug, Clone)]
pub struct PerLayerInputSpec {
    /// The layer's own table. The vector mixes its row with a normed projection of the model's embedding.
    pub table: ParamSpec,
    pub projection: LinearSpec,
    /// These two belong to the whole model: the name of its embedding, and the projection's norm.
    pub embedding: &'static str,
    pub projection_norm: NormSpec,
    pub gate: LinearSpec,
    pub activation: Activation,
    pub output: LinearSpec,
    pub post_norm: NormSpec,
}

impl PerLayerInputSpec {
    pub(super) fn tensors(&self) -> Tensors<'_> {
        Tensors {
            linears: vec![&self.projection, &self.gate, &self.output],
            norms: vec![&self.post_norm],
            others: vec![self.table.clone()],
        }
    }

    pub(super) fn build(&self, params: &Params) -> PerLayerInput {
        PerLayerInput {
            table: params.get(&self.table.name),
            projection: self.projection.build(params),
            embedding: params.root().get(self.embedding),
            projection_norm: self.projection_norm.build(&params.root()),
            gate: self.gate.build(params),
            activation: self.activation,
            output: Output::new(&self.output, Some(&self.post_norm), params),
        }
    }
}

pub(super) struct PerLayerInput {
    table: Param,
    projection: Linear,
    embedding: Param,
    projection_norm: Norm,
    gate: Linear,
    activation: Activation,
    output: Output,
}

impl Sublayer for PerLayerInput {
    fn params(&self) -> Vec<&Param> {
        let linears = self.projection.params().chain(self.gate.params()).chain(self.output.params());
        linears.chain(self.projection_norm.params()).chain([&self.table, &self.embedding]).collect()
    }

    fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        let x = input.select(tape, x)?;
        let tokens = input.next().tokens;
        // The embedding's factor of √width and the projection's of 1/√width cancel.
        let projected = tape.linear(&tape.embedding(&self.embedding, &tokens)?, &self.projection)?;
        let own =
            tape.scale(&tape.embedding(&self.table, &tokens)?, (self.projection_norm.size as f32).sqrt())?;
        let mixed =
            tape.scale(&tape.add(&tape.norm(&projected, &self.projection_norm)?, &own)?, FRAC_1_SQRT_2)?;
        let hidden = tape.glu(&tape.linear(&x, &self.gate)?, &mixed, self.activation)?;
        self.output.add_to(tape, &x, &hidden, None)
    }
}

/// Multiplies the residual stream by the number in a buffer.
pub(super) struct Scalar(pub Param);

impl Scalar {
    pub fn tensors(name: &str) -> Tensors<'static> {
        Tensors { others: vec![ParamSpec::new(name, &[1], Role::Buffer)], ..Tensors::default() }
    }
}

impl Sublayer for Scalar {
    fn params(&self) -> Vec<&Param> {
        vec![&self.0]
    }

    fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        tape.scale_by(&input.select(tape, x)?, &self.0)
    }
}
