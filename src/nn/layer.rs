//! A layer: sublayers that each add to the residual stream. Decoders and encoders are stacks of it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use candle_core::Result;

use super::attention::{AttentionSpec, KvSource};
use super::cross_attention::CrossAttentionSpec;
use super::delta_net::DeltaNetSpec;
use super::mlp::MlpSpec;
use super::modules::{LinearSpec, Params};
use super::moe::MoeSpec;
use super::per_layer::{PerLayerInputSpec, Scalar};
use super::sublayer::{DecodingBatch, DecodingState, LayerInput, Sublayer, Tensors};
use crate::ops::{Param, ParamSpec, Tape, Value};

#[derive(Debug, Clone)]
pub enum SublayerSpec {
    Attention(AttentionSpec),
    CrossAttention(CrossAttentionSpec),
    DeltaNet(DeltaNetSpec),
    Mlp(MlpSpec),
    Moe(MoeSpec),
    PerLayerInput(PerLayerInputSpec),
    /// Multiplies the residual stream by the buffer of this name.
    Scalar(&'static str),
}

/// What a sublayer costs for one sequence.
struct SublayerCost {
    /// In a forward pass, without the self-attention's scores.
    multiply_adds: f64,
    /// Activations that are saved for the backward pass.
    saved_floats: f64,
    /// The decoding state, such as a KV cache.
    state_floats: f64,
}

impl SublayerSpec {
    fn tensors(&self) -> Tensors<'_> {
        match self {
            Self::Attention(spec) => spec.tensors(),
            Self::CrossAttention(spec) => spec.tensors(),
            Self::DeltaNet(spec) => spec.tensors(),
            Self::Mlp(spec) => spec.tensors(),
            Self::Moe(spec) => spec.tensors(),
            Self::PerLayerInput(spec) => spec.tensors(),
            Self::Scalar(name) => Scalar::tensors(name),
        }
    }

    fn build(&self, params: &Params) -> Rc<dyn Sublayer> {
        match self {
            Self::Attention(spec) => Rc::new(spec.build(params)),
            Self::CrossAttention(spec) => Rc::new(spec.build(params)),
            Self::DeltaNet(spec) => Rc::new(spec.build(params)),
            Self::Mlp(spec) => Rc::new(spec.build(params)),
            Self::Moe(spec) => Rc::new(spec.build(params)),
            Self::PerLayerInput(spec) => Rc::new(spec.build(params)),
            Self::Scalar(name) => Rc::new(Scalar(params.get(name))),
        }
    }

    fn cost(&self, tokens: f64) -> SublayerCost {
        let weights = |linear: &LinearSpec| (linear.in_features * linear.out_features) as f64;
        let linears = self.tensors().linears;
        let all: f64 = linears.iter().copied().map(weights).sum();
        let outputs: usize = linears.iter().map(|linear| linear.out_features).sum();
        let inputs: usize =
            linears.first().into_iter().chain(linears.last()).map(|linear| linear.in_features).sum();
        let saved = (outputs + inputs) as f64;
        let plain =
            SublayerCost { multiply_adds: tokens * all, saved_floats: tokens * saved, state_floats: 0.0 };
        match self {
            Self::Attention(spec) if spec.kv_source != KvSource::Shared => SublayerCost {
                state_floats: tokens * 2.0 * spec.projections.key.out_features as f64,
                ..plain
            },
            Self::CrossAttention(CrossAttentionSpec { projections, frames, .. }) => {
                let memory = (2 * frames * projections.key.out_features) as f64;
                let projecting = 2.0 * weights(&projections.key);
                SublayerCost {
                    multiply_adds: tokens * (all - projecting + memory) + *frames as f64 * projecting,
                    saved_floats: tokens * saved + 2.0 * memory,
                    state_floats: memory,
                }
            }
            // Each token passes over the state three times, and three versions of its channels are saved.
            Self::DeltaNet(spec) => {
                let state = spec.state_floats() as f64;
                SublayerCost {
                    multiply_adds: tokens * (all + 3.0 * state),
                    saved_floats: tokens * (saved + 3.0 * linears[0].out_features as f64),
                    state_floats: state,
                }
            }
            Self::Moe(MoeSpec { norm, router, intermediate_size, .. }) => {
                let [width, inner, chosen] =
                    [norm.size, *intermediate_size, router.top_k].map(|size| size as f64);
                SublayerCost {
                    multiply_adds: tokens * (all + chosen * 3.0 * inner * width),
                    saved_floats: tokens * (saved + chosen * (3.0 * inner + 2.0 * width)),
                    state_floats: 0.0,
                }
            }
            _ => plain,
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

    /// The tensors of its linear layers, then of its norms, then the rest. Checkpoints and the gradient norm's sum
    /// depend on this order.
    pub fn tensors(&self, prefix: &str) -> Vec<ParamSpec> {
        let each = Vec::from_iter(self.0.iter().map(SublayerSpec::tensors));
        let linears = each.iter().flat_map(|own| &own.linears).flat_map(|linear| linear.tensors());
        let norms = each.iter().flat_map(|own| &own.norms).flat_map(|norm| norm.tensors());
        linears
            .chain(norms)
            .chain(each.iter().flat_map(|own| own.others.clone()))
            .map(|spec| ParamSpec { name: format!("{prefix}{}", spec.name), ..spec })
            .collect()
    }

    /// Its linear layers, except an MoE router.
    pub fn projections(&self) -> Vec<&LinearSpec> {
        let router = self.moe().map(|moe| &moe.router.linear.name);
        self.0
            .iter()
            .flat_map(|sublayer| sublayer.tensors().linears)
            .filter(|linear| Some(&linear.name) != router)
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

    pub fn moe(&self) -> Option<&MoeSpec> {
        self.0
            .iter()
            .find_map(|sublayer| if let SublayerSpec::Moe(spec) = sublayer { Some(spec) } else { None })
    }

    pub fn per_layer_input(&self) -> Option<&PerLayerInputSpec> {
        self.0
            .iter()
            .find_map(|part| if let SublayerSpec::PerLayerInput(spec) = part { Some(spec) } else { None })
    }

    /// The MLP's inner size, or for experts that of a dense MLP with the same compute.
    pub fn intermediate_size(&self) -> Option<usize> {
        self.mlp().map(|mlp| mlp.up.out_features).or(self.moe().map(MoeSpec::active_size))
    }

    /// The multiply-adds of its weights, for a sequence of `tokens` tokens.
    pub fn multiply_adds(&self, tokens: f64) -> f64 {
        self.0.iter().map(|sublayer| sublayer.cost(tokens).multiply_adds).sum()
    }

    /// The floats that it keeps for the backward pass.
    pub fn saved_floats(&self, tokens: f64) -> f64 {
        self.0.iter().map(|sublayer| sublayer.cost(tokens).saved_floats).sum()
    }

    /// The floats of its decoding state.
    pub fn state_floats(&self, tokens: f64) -> f64 {
        self.0.iter().map(|sublayer| sublayer.cost(tokens).state_floats).sum()
    }

    pub fn build(&self, params: &Params) -> Layer {
        Layer {
            sublayers: self.0.iter().map(|sublayer| sublayer.build(params)).collect(),
            kv_group: self.attention().and_then(|own| Some((own.kv_group?, own.kv_source))),
        }
    }
}

/// Clones share their weights.
#[derive(Clone)]
pub struct Layer {
    sublayers: Rc<[Rc<dyn Sublayer>]>,
    kv_group: Option<(usize, KvSource)>,
}

/// Passes `x` through the sublayers, each of which `run` applies. Only the first sees all the rows.
fn run_sublayers<S>(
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
        self.sublayers.iter().flat_map(|sublayer| sublayer.params()).collect()
    }

    pub fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        run_sublayers(self.sublayers.iter(), x, input, |sublayer, x, input| sublayer.forward(tape, x, input))
    }

    /// [`Self::forward`] with activation checkpointing. Shared keys and values are passed as extra inputs or outputs.
    pub fn forward_recomputed(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        let group = |is_read: bool| {
            self.kv_group.filter(|(_, source)| (*source == KvSource::Shared) == is_read).map(|own| own.0)
        };
        let read = group(true);
        let written = group(false);
        let with_shared = |x: Value, input: &LayerInput, group: Option<usize>| {
            let shared = group.and_then(|group| input.shared_kv.borrow().get(&group).cloned());
            Vec::from_iter([x].into_iter().chain(shared.into_iter().flatten()))
        };
        let as_shared =
            |group: Option<usize>, values: &[Value]| group.zip(values[1..].first_chunk().cloned());
        let layer = self.clone();
        let own = LayerInput { shared_kv: Rc::default(), ..input.clone() };
        let inputs = with_shared(x.clone(), input, read);
        let mut outputs = tape.recompute(&Vec::from_iter(&inputs), &self.params(), move |tape, inputs| {
            let shared_kv = Rc::new(RefCell::new(BTreeMap::from_iter(as_shared(read, inputs))));
            let input = LayerInput { shared_kv, ..own.clone() };
            Ok(with_shared(layer.forward(tape, &inputs[0], &input)?, &input, written))
        })?;
        input.shared_kv.borrow_mut().extend(as_shared(written, &outputs));
        Ok(outputs.swap_remove(0))
    }

    pub fn start_decoding(&self, batch: &DecodingBatch) -> Result<LayerState> {
        let states = self.sublayers.iter().map(|sublayer| sublayer.clone().start_decoding(batch));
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
        run_sublayers(
            self.layer.sublayers.iter().zip(&mut self.states),
            x,
            input,
            |(sublayer, state), x, input| match state {
                Some(state) => state.extend(tape, x, input),
                None => sublayer.forward(tape, x, input),
            },
        )
    }

    /// As [`DecodingState::reusable_length`], for all its mixers.
    pub fn reusable_length(&self, sequence: usize, length: usize) -> usize {
        self.states.iter().flatten().fold(length, |length, mixer| mixer.reusable_length(sequence, length))
    }

    pub fn mixers(&mut self) -> impl Iterator<Item = &mut Box<dyn DecodingState>> {
        self.states.iter_mut().flatten()
    }
}
