//! The dense MLP.

use candle_core::Result;

use super::dropout::Dropout;
use super::modules::{LinearSpec, NormSpec, Params};
use super::sublayer::{LayerInput, Sublayer};
use crate::ops::{Gelu, Linear, Norm, Param, Tape, Value};

#[derive(Debug, Clone)]
pub enum Activation<Gate = LinearSpec> {
    Gelu(Gelu),
    SwiGlu { gate: Gate },
}

#[derive(Debug, Clone)]
pub struct MlpSpec {
    /// Of its input.
    pub norm: NormSpec,
    pub activation: Activation,
    pub up: LinearSpec,
    pub down: LinearSpec,
}

impl MlpSpec {
    /// `mlp.up_proj` and `mlp.down_proj`; and without `gelu`, SwiGLU's `mlp.gate_proj`.
    pub fn new(norm: NormSpec, intermediate_size: usize, gelu: Option<Gelu>, bias: bool) -> Self {
        let widening = |name| LinearSpec::new(name, norm.size, intermediate_size, bias);
        Self {
            activation: gelu
                .map_or_else(|| Activation::SwiGlu { gate: widening("mlp.gate_proj") }, Activation::Gelu),
            up: widening("mlp.up_proj"),
            down: LinearSpec::new("mlp.down_proj", intermediate_size, norm.size, bias),
            norm,
        }
    }

    pub(super) fn linears(&self) -> Vec<&LinearSpec> {
        match &self.activation {
            Activation::Gelu(_) => vec![&self.up, &self.down],
            Activation::SwiGlu { gate } => vec![gate, &self.up, &self.down],
        }
    }

    pub fn build(&self, params: &Params) -> Mlp {
        let activation = match &self.activation {
            Activation::Gelu(form) => Activation::Gelu(*form),
            Activation::SwiGlu { gate } => Activation::SwiGlu { gate: gate.build(params) },
        };
        Mlp {
            norm: self.norm.build(params),
            activation,
            up: self.up.build(params),
            down: self.down.build(params),
        }
    }
}

pub struct Mlp {
    norm: Norm,
    activation: Activation<Linear>,
    up: Linear,
    down: Linear,
}

impl Mlp {
    /// Adds its output to the residual stream `x`.
    pub fn add_to(&self, tape: &Tape, x: &Value) -> Result<Value> {
        self.add_with(tape, x, None)
    }

    fn add_with(&self, tape: &Tape, x: &Value, dropout: Option<&Dropout>) -> Result<Value> {
        let normed = tape.norm(x, &self.norm)?;
        let hidden = match &self.activation {
            Activation::Gelu(form) => tape.gelu(&tape.linear(&normed, &self.up)?, *form)?,
            Activation::SwiGlu { gate } => {
                let [gate, up] = tape.linears(&normed, [gate, &self.up])?;
                tape.swiglu(&gate, &up)?
            }
        };
        Dropout::add_output(dropout, tape, x, &hidden, &self.down)
    }
}

impl Sublayer for Mlp {
    fn params(&self) -> Vec<&Param> {
        let mut params = Vec::from_iter(self.norm.params().chain(self.up.params()).chain(self.down.params()));
        if let Activation::SwiGlu { gate } = &self.activation {
            params.extend(gate.params());
        }
        params
    }

    fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        self.add_with(tape, &input.select(tape, x)?, input.dropout.as_ref())
    }
}
