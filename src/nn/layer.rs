//! A layer: sublayers that each add to the residual stream. Decoders and encoders are stacks of it.

use std::rc::Rc;

use candle_core::Result;

use super::attention::AttentionSpec;
use super::cross_attention::CrossAttentionSpec;
use super::mlp::MlpSpec;
use super::modules::{LinearSpec, NormSpec, Params};
use super::sublayer::{DecodingBatch, DecodingState, LayerInput, Sublayer};
use crate::ops::{Param, ParamSpec, Tape, Value};

#[derive(Debug, Clone)]
pub enum SublayerSpec {
    Attention(AttentionSpec),
    CrossAttention(CrossAttentionSpec),
    Mlp(MlpSpec),
}

impl SublayerSpec {
    fn linears(&self) -> Vec<&LinearSpec> {
        match self {
            Self::Attention(spec) => spec.projections.all().into(),
            Self::CrossAttention(spec) => spec.projections.all().into(),
            Self::Mlp(spec) => spec.linears(),
        }
    }

    fn norms(&self) -> Vec<&NormSpec> {
        match self {
            Self::Attention(spec) => spec.qk_norms.iter().flatten().chain([&spec.norm]).collect(),
            Self::CrossAttention(CrossAttentionSpec { norm, .. }) | Self::Mlp(MlpSpec { norm, .. }) => {
                vec![norm]
            }
        }
    }

    fn build(&self, params: &Params) -> Rc<dyn Sublayer> {
        match self {
            Self::Attention(spec) => Rc::new(spec.build(params)),
            Self::CrossAttention(spec) => Rc::new(spec.build(params)),
            Self::Mlp(spec) => Rc::new(spec.build(params)),
        }
    }

    /// For a sequence of so many tokens: the multiply-adds of a pass, not counting the attention's scores
    /// among the tokens themselves; the floats that it keeps for the backward pass; and those of its
    /// decoding state.
    fn footprint(&self, tokens: f64) -> [f64; 3] {
        let weights = |linear: &LinearSpec| (linear.in_features * linear.out_features) as f64;
        let linears = self.linears();
        let all: f64 = linears.iter().copied().map(weights).sum();
        let outputs: usize = linears.iter().map(|linear| linear.out_features).sum();
        let (first, last) = (linears[0], linears[linears.len() - 1]);
        let saved = (outputs + first.in_features + last.in_features) as f64;
        match self {
            Self::Attention(spec) => {
                [tokens * all, tokens * saved, tokens * 2.0 * spec.projections.key.out_features as f64]
            }
            Self::CrossAttention(CrossAttentionSpec { projections, frames, .. }) => {
                let memory = (2 * frames * projections.key.out_features) as f64;
                let projecting = 2.0 * weights(&projections.key);
                [
                    tokens * (all - projecting + memory) + *frames as f64 * projecting,
                    tokens * saved + 2.0 * memory,
                    memory,
                ]
            }
            Self::Mlp(_) => [tokens * all, tokens * saved, 0.0],
        }
    }
}

#[derive(Debug, Clone)]
pub struct LayerSpec(pub Vec<SublayerSpec>);

impl LayerSpec {
    /// Self-attention, and then an MLP.
    pub fn transformer(attention: AttentionSpec, mlp: MlpSpec) -> Self {
        Self(vec![SublayerSpec::Attention(attention), SublayerSpec::Mlp(mlp)])
    }

    /// Its linear layers' and then its norms', which is the order that checkpoints and the gradient's norm follow.
    pub fn tensors(&self, prefix: &str) -> Vec<ParamSpec> {
        let linears = self.0.iter().flat_map(SublayerSpec::linears).flat_map(LinearSpec::tensors);
        let norms = self.0.iter().flat_map(SublayerSpec::norms).flat_map(NormSpec::tensors);
        linears
            .chain(norms)
            .map(|spec| ParamSpec { name: format!("{prefix}{}", spec.name), ..spec })
            .collect()
    }

    pub fn attention(&self) -> Option<&AttentionSpec> {
        self.0
            .iter()
            .find_map(|sublayer| if let SublayerSpec::Attention(spec) = sublayer { Some(spec) } else { None })
    }

    pub fn mlp(&self) -> Option<&MlpSpec> {
        self.0
            .iter()
            .find_map(|sublayer| if let SublayerSpec::Mlp(spec) = sublayer { Some(spec) } else { None })
    }

    /// The multiply-adds of its weights for a sequence of so many tokens.
    pub fn multiply_adds(&self, tokens: f64) -> f64 {
        self.0.iter().map(|sublayer| sublayer.footprint(tokens)[0]).sum()
    }

    /// The floats that it keeps for the backward pass.
    pub fn saved_floats(&self, tokens: f64) -> f64 {
        self.0.iter().map(|sublayer| sublayer.footprint(tokens)[1]).sum()
    }

    /// The floats of its decoding state.
    pub fn state_floats(&self, tokens: f64) -> f64 {
        self.0.iter().map(|sublayer| sublayer.footprint(tokens)[2]).sum()
    }

    pub fn build(&self, params: &Params) -> Layer {
        Layer(self.0.iter().map(|sublayer| sublayer.build(params)).collect())
    }
}

/// Clones share their weights.
#[derive(Clone)]
pub struct Layer(Rc<[Rc<dyn Sublayer>]>);

/// Passes `x` through the sublayers, each of which `run` applies. Only the first sees all the rows.
fn through<S>(
    sublayers: impl Iterator<Item = S>,
    x: &Value,
    input: &LayerInput,
    mut run: impl FnMut(S, &Value, &LayerInput) -> Result<Value>,
) -> Result<Value> {
    let mut x = x.clone();
    let mut input = input.clone();
    for sublayer in sublayers {
        if !input.positions.ids.is_empty() {
            x = run(sublayer, &x, &input)?;
            input = input.next();
        }
    }
    Ok(x)
}

impl Layer {
    pub fn params(&self) -> Vec<&Param> {
        self.0.iter().flat_map(|sublayer| sublayer.params()).collect()
    }

    pub fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        through(self.0.iter(), x, input, |sublayer, x, input| sublayer.forward(tape, x, input))
    }

    pub fn start_decoding(&self, batch: &DecodingBatch) -> Result<LayerState> {
        let states = self.0.iter().map(|sublayer| sublayer.clone().start_decoding(batch));
        Ok(LayerState { states: states.collect::<Result<_>>()?, layer: self.clone() })
    }
}

/// A layer while it decodes.
pub struct LayerState {
    layer: Layer,
    states: Vec<Option<Box<dyn DecodingState>>>,
}

impl LayerState {
    pub fn extend(&mut self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        through(
            self.layer.0.iter().zip(&mut self.states),
            x,
            input,
            |(sublayer, state), x, input| match state {
                Some(state) => state.extend(tape, x, input),
                None => sublayer.forward(tape, x, input),
            },
        )
    }

    pub fn mixers(&mut self) -> impl Iterator<Item = &mut Box<dyn DecodingState>> {
        self.states.iter_mut().flatten()
    }
}
