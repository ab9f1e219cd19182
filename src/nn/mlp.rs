//! The dense MLP.

use candle_core::Result;

use super::dropout::Dropout;
use super::modules::{LinearSpec, NormSpec, Params};
use super::output::Output;
use super::sublayer::{LayerInput, Sublayer, Tensors};
use crate::ops::{Activation, Gelu, Linear, Norm, Param, Tape, Value};

#[derive(Debug, Clone)]
pub struct MlpSpec {
    /// The norms of its input and of its output.
    pub norm: NormSpec,
    pub post_norm: Option<NormSpec>,
    pub activation: Activation,
    /// If set, the MLP is gated: activation(gate) · up.
    pub gate: Option<LinearSpec>,
    pub up: LinearSpec,
    pub down: LinearSpec,
}

impl MlpSpec {
    /// `mlp.up_proj` and `mlp.down_proj`; and without `gelu`, SwiGLU's `mlp.gate_proj`.
    pub fn new(norm: NormSpec, intermediate_size: usize, gelu: Option<Gelu>, bias: bool) -> Self {
        let gated = Self::gated("mlp", norm, intermediate_size, Activation::Silu, bias);
        let Some(form) = gelu else { return gated };
        Self { activation: Activation::Gelu(form), gate: None, ..gated }
    }

    /// `MODULE.gate_proj`, `up_proj` and `down_proj`.
    pub fn gated(
        module: &str,
        norm: NormSpec,
        intermediate_size: usize,
        activation: Activation,
        bias: bool,
    ) -> Self {
        let widening = |name| LinearSpec::new(format!("{module}.{name}"), norm.size, intermediate_size, bias);
        Self {
            activation,
            gate: Some(widening("gate_proj")),
            up: widening("up_proj"),
            down: LinearSpec::new(format!("{module}.down_proj"), intermediate_size, norm.size, bias),
            norm,
            post_norm: None,
        }
    }

    pub(super) fn tensors(&self) -> Tensors<'_> {
        Tensors {
            linears: self.gate.iter().chain([&self.up, &self.down]).collect(),
            norms: [&self.norm].into_iter().chain(&self.post_norm).collect(),
            others: Vec::new(),
        }
    }

    pub fn build(&self, params: &Params) -> Mlp {
        Mlp {
            norm: self.norm.build(params),
            activation: self.activation,
            gate: self.gate.as_ref().map(|gate| gate.build(params)),
            up: self.up.build(params),
            output: Output::new(&self.down, self.post_norm.as_ref(), params),
        }
    }
}

pub struct Mlp {
    pub(super) norm: Norm,
    activation: Activation,
    gate: Option<Linear>,
    up: Linear,
    pub(super) output: Output,
}

impl Mlp {
    /// Adds its output to the residual stream `x`.
    pub fn add_to(&self, tape: &Tape, x: &Value) -> Result<Value> {
        self.add_with(tape, x, None)
    }

    fn add_with(&self, tape: &Tape, x: &Value, dropout: Option<&Dropout>) -> Result<Value> {
        self.output.add_to(tape, x, &self.hidden(tape, &tape.norm(x, &self.norm)?)?, dropout)
    }

    pub(super) fn hidden(&self, tape: &Tape, normed: &Value) -> Result<Value> {
        let Some(gate) = &self.gate else {
            return tape.activate(&tape.linear(normed, &self.up)?, self.activation);
        };
        let [gate, up] = tape.linears(normed, [gate, &self.up])?;
        tape.glu(&gate, &up, self.activation)
    }
}

impl Sublayer for Mlp {
    fn params(&self) -> Vec<&Param> {
        let linears = self.gate.iter().chain([&self.up]).flat_map(Linear::params);
        self.norm.params().chain(linears).chain(self.output.params()).collect()
    }

    fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        self.add_with(tape, &input.select(tape, x)?, input.dropout.as_ref())
    }
}
