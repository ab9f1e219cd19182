//! The trait that each drafting method implements, and the weights that it is given.

use std::rc::Rc;

use candle_core::Result as TensorResult;

use super::layers::DraftLayers;
use crate::data::{Batch, Draws, Rows};
use crate::error::Result;
use crate::flow::NamedOutput;
use crate::models::decoding::Drafter;
use crate::models::head::Head;
use crate::models::spec::DraftMethod;
use crate::models::traits::{Drafting, Pass, Predictions};
use crate::nn::{Attention, CacheLayout, KvCache, Mlp, NormSpec, Params, Sublayer};
use crate::ops::{Backend, Linear, Norm, Param, ParamSpec, Segment, Tape, Value};

/// The standard deviation of the initial weights.
pub const DEVIATION: f64 = 0.02;

pub trait Network {
    fn name(&self) -> &'static str;
    fn method(&self) -> DraftMethod;
    /// The resolved values of its own `[model]` keys.
    fn resolved(&self) -> serde_json::Value;
    /// Adds training settings to the exported config. A later run inherits them, but they are not in the draft's
    /// identity.
    fn record_training(&self, _config: &mut serde_json::Value) {}
    /// Modifies the default layer specs.
    fn adapt(&self, _layers: &mut DraftLayers) {}
    /// Its own tensors. Without an `lm_head.weight` among them, it borrows the target's head.
    fn tensors(&self, layers: &DraftLayers) -> Vec<ParamSpec>;
    /// The prefix of one layer's tensor names.
    fn prefix(&self, layer: usize) -> String {
        format!("layers.{layer}.")
    }
    /// Whether its LM head is initialized from the target's.
    fn copies_head(&self) -> bool {
        false
    }
    /// The standard deviation of one tensor's initial weights.
    fn deviation(&self, _name: &str) -> f64 {
        DEVIATION
    }
    /// Modifies the default LM head.
    fn head(&self, plain: Head, _own: &Params) -> Head {
        plain
    }
    /// The extra outputs of its forward pass, which loss terms can ask for.
    fn outputs(&self) -> Vec<NamedOutput> {
        Vec::new()
    }
    fn drafting(&self) -> Drafting;
    /// The number of chains that it trains on in a sample with this many labels. A chain is the tokens predicted from
    /// one anchor.
    fn chains(&self, labels: f64) -> f64;
    fn rows(&self, batch: &Batch, draws: Draws) -> Rows;
    fn forward(&self, weights: &Rc<DraftWeights>, tape: &Tape, pass: &Pass) -> Result<Predictions>;
    fn drafter<'a>(
        &'a self,
        weights: &'a DraftWeights,
        capacities: &[usize],
    ) -> Result<Box<dyn Drafter + 'a>>;
}

pub struct DraftLayer {
    pub attention: Attention,
    pub mlp: Mlp,
}

impl DraftLayer {
    pub fn params(&self) -> Vec<&Param> {
        [self.attention.params(), self.mlp.params()].concat()
    }

    /// Adds the attention, and then the MLP, to the residual stream `x`.
    pub fn finish(
        &self,
        tape: &Tape,
        x: &Value,
        queries: &Value,
        segments: &[Segment],
    ) -> TensorResult<Value> {
        self.mlp.add_to(tape, &self.attention.attend(tape, x, queries, segments)?)
    }
}

pub struct DraftWeights {
    pub own: Vec<Param>,
    pub layers: Vec<Rc<DraftLayer>>,
    pub embedding: Param,
    pub embedding_scale: f32,
    pub head: Head,
    /// The spec that all its norms follow.
    pub norm: NormSpec,
    pub backend: Backend,
    pub recompute: bool,
}

impl DraftWeights {
    pub fn embed(&self, tape: &Tape, tokens: &[u32]) -> TensorResult<Value> {
        tape.scale(&tape.embedding(&self.embedding, tokens)?, self.embedding_scale)
    }

    pub fn linear(&self, module: &str) -> Linear {
        Params::new(&self.own).linear(module)
    }

    pub fn norm(&self, module: &str) -> Norm {
        self.norm.named(module).build(&Params::new(&self.own))
    }

    /// A KV cache for each layer. `capacities` are the sequences' maximum lengths.
    pub fn caches(&self, capacities: impl IntoIterator<Item = usize>) -> Result<Vec<KvCache>> {
        let layout = CacheLayout::new(capacities);
        self.layers.iter().map(|layer| Ok(layer.attention.cache(&layout, &self.backend)?)).collect()
    }
}
