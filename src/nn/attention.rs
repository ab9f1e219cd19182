//! Self-attention, with its own heads, RoPE and window.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::{Result, bail};

use super::kv_cache::{CacheLayout, KvCache};
use super::modules::{LinearSpec, NormSpec, Params};
use super::output::{Output, norm_if};
use super::positions::{Mask, Positions};
use super::rope::Rope;
use super::sublayer::{DecodingBatch, DecodingState, LayerInput, Sublayer, Tensors};
use crate::ops::{Activation, Backend, Heads, Linear, Norm, Param, Segment, Tape, Value};

/// The four linear layers of any attention.
#[derive(Debug, Clone)]
pub struct Projections {
    pub heads: Heads,
    pub query: LinearSpec,
    pub key: LinearSpec,
    pub value: LinearSpec,
    pub output: LinearSpec,
}

impl Projections {
    /// `MODULE.q_proj`, `k_proj`, `v_proj` and `o_proj`, each with a bias or not.
    pub fn new(module: &str, hidden_size: usize, heads: Heads, [q, k, v, o]: [bool; 4]) -> Self {
        let query_size = heads.query * heads.dim;
        let key_size = heads.kv * heads.dim;
        Self {
            heads,
            query: LinearSpec::new(format!("{module}.q_proj"), hidden_size, query_size, q),
            key: LinearSpec::new(format!("{module}.k_proj"), hidden_size, key_size, k),
            value: LinearSpec::new(format!("{module}.v_proj"), hidden_size, key_size, v),
            output: LinearSpec::new(format!("{module}.o_proj"), query_size, hidden_size, o),
        }
    }

    pub(super) fn all(&self) -> [&LinearSpec; 4] {
        [&self.query, &self.key, &self.value, &self.output]
    }
}

/// Where an attention's keys and values come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KvSource {
    Projected,
    /// The values are the keys before their norm and RoPE.
    KeysAsValues,
    /// From the last layer of its `kv_group` that computes them.
    Shared,
}

#[derive(Debug, Clone)]
pub struct AttentionSpec {
    /// The norms of its input and of its output.
    pub norm: NormSpec,
    pub post_norm: Option<NormSpec>,
    /// If `q_proj` has twice the usual outputs, the attention is gated: each head has a query and then a gate, whose
    /// sigmoid multiplies that head's output.
    pub projections: Projections,
    /// The per-head norms of the queries and of the keys.
    pub qk_norms: Option<[NormSpec; 2]>,
    /// Whether each head's values get an RMS norm, which has no weight.
    pub norms_values: bool,
    /// Layers that share one also share its cosines and sines.
    pub rope: Option<Arc<Rope>>,
    pub mask: Mask,
    /// The scale of the attention scores, if it is not 1/√head_dim.
    pub scale: Option<f32>,
    pub kv_source: KvSource,
    /// Set if layers share keys and values. They do so within a group.
    pub kv_group: Option<usize>,
}

impl AttentionSpec {
    /// With no RoPE, and no norm but that of its input.
    pub fn new(norm: NormSpec, projections: Projections, mask: Mask) -> Self {
        Self {
            norm,
            post_norm: None,
            projections,
            qk_norms: None,
            norms_values: false,
            rope: None,
            mask,
            scale: None,
            kv_source: KvSource::Projected,
            kv_group: None,
        }
    }

    /// Adds `self_attn.q_norm` and `k_norm`, of the same kind as its input's.
    pub fn with_qk_norms(self) -> Self {
        let norms = ["self_attn.q_norm", "self_attn.k_norm"]
            .map(|name| self.norm.resized(name, self.projections.heads.dim));
        Self { qk_norms: Some(norms), ..self }
    }

    pub fn window(&self) -> Option<usize> {
        if let Mask::Causal { window } = self.mask { window } else { None }
    }

    fn key(&self) -> Option<&LinearSpec> {
        (self.kv_source != KvSource::Shared).then_some(&self.projections.key)
    }

    fn value(&self) -> Option<&LinearSpec> {
        (self.kv_source == KvSource::Projected).then_some(&self.projections.value)
    }

    fn head_norms(&self) -> [Option<&NormSpec>; 2] {
        let Some([query, key]) = &self.qk_norms else { return [None; 2] };
        [Some(query), self.key().and(Some(key))]
    }

    pub(super) fn tensors(&self) -> Tensors<'_> {
        let linears =
            [Some(&self.projections.query), self.key(), self.value(), Some(&self.projections.output)];
        let norms = self.head_norms().into_iter().chain([Some(&self.norm), self.post_norm.as_ref()]);
        Tensors {
            linears: linears.into_iter().flatten().collect(),
            norms: norms.flatten().collect(),
            others: Vec::new(),
        }
    }

    pub fn build(&self, params: &Params) -> Attention {
        let Projections { heads, query, output, .. } = &self.projections;
        let [query_norm, key_norm] = self.head_norms().map(|norm| norm.map(|norm| norm.build(params)));
        Attention {
            heads: *heads,
            mask: self.mask,
            rope: self.rope.clone(),
            norm: self.norm.build(params),
            query_norm,
            key_norm,
            value_norm: self.norms_values.then(|| Norm::fixed(heads.dim, 1.0, self.norm.eps)),
            query_scale: self.scale.map_or(1.0, |scale| scale / heads.scale()),
            is_gated: query.out_features > output.in_features,
            kv_group: self.kv_group,
            query: query.build(params),
            key: self.key().map(|key| key.build(params)),
            value: self.value().map(|value| value.build(params)),
            output: Output::new(output, self.post_norm.as_ref(), params),
        }
    }
}

/// Its steps are public, since drafts combine them in their own ways.
pub struct Attention {
    heads: Heads,
    pub mask: Mask,
    rope: Option<Arc<Rope>>,
    pub norm: Norm,
    query_norm: Option<Norm>,
    key_norm: Option<Norm>,
    value_norm: Option<Norm>,
    query_scale: f32,
    is_gated: bool,
    kv_group: Option<usize>,
    query: Linear,
    key: Option<Linear>,
    value: Option<Linear>,
    output: Output,
}

impl Attention {
    pub fn cache(&self, layout: &CacheLayout, backend: &Backend) -> Result<KvCache> {
        KvCache::new(layout, self.heads.kv * self.heads.dim, backend)
    }

    /// The queries, keys and values of a normed input.
    pub fn project(&self, tape: &Tape, normed: &Value, positions: &Positions) -> Result<[Value; 3]> {
        let (Some(key), Some(value)) = (&self.key, &self.value) else {
            let [keys, values] = self.keys_and_values(tape, normed, positions)?;
            return Ok([self.queries(tape, normed, positions)?, keys, values]);
        };
        let [queries, keys, values] = tape.linears(normed, [&self.query, key, value])?;
        let queries = self.finish_queries(tape, queries, positions)?;
        let [keys, values] = self.finish_keys_and_values(tape, [keys, values], positions)?;
        Ok([queries, keys, values])
    }

    pub fn queries(&self, tape: &Tape, normed: &Value, positions: &Positions) -> Result<Value> {
        self.finish_queries(tape, tape.linear(normed, &self.query)?, positions)
    }

    pub fn keys_and_values(&self, tape: &Tape, normed: &Value, positions: &Positions) -> Result<[Value; 2]> {
        let projected = match (&self.key, &self.value) {
            (Some(key), Some(value)) => tape.linears(normed, [key, value])?,
            (Some(key), None) => tape.linear(normed, key).map(|keys| [keys.clone(), keys])?,
            (None, _) => bail!(
                "this attention layer shares the keys and values of an earlier layer, and has none of its own"
            ),
        };
        self.finish_keys_and_values(tape, projected, positions)
    }

    fn finish_queries(&self, tape: &Tape, queries: Value, positions: &Positions) -> Result<Value> {
        let queries = self.rotate(tape, norm_if(tape, queries, self.query_norm.as_ref())?, positions)?;
        tape.scale(&queries, self.query_scale)
    }

    fn finish_keys_and_values(
        &self,
        tape: &Tape,
        [keys, values]: [Value; 2],
        positions: &Positions,
    ) -> Result<[Value; 2]> {
        let keys = self.rotate(tape, norm_if(tape, keys, self.key_norm.as_ref())?, positions)?;
        Ok([keys, norm_if(tape, values, self.value_norm.as_ref())?])
    }

    fn rotate(&self, tape: &Tape, x: Value, positions: &Positions) -> Result<Value> {
        let Some(rope) = &self.rope else { return Ok(x) };
        tape.rope(&x, &positions.rotation(rope, tape.backend())?)
    }

    /// The queries, and the gates of the heads' outputs if it has those.
    fn queries_and_gates(
        &self,
        tape: &Tape,
        normed: &Value,
        positions: &Positions,
    ) -> Result<(Value, Option<Value>)> {
        if !self.is_gated {
            return Ok((self.queries(tape, normed, positions)?, None));
        }
        let Heads { query: heads, dim, .. } = self.heads;
        let [queries, gates] =
            tape.split(&tape.reshape(&tape.linear(normed, &self.query)?, 2 * dim)?, [dim; 2])?;
        let queries = self.finish_queries(tape, tape.reshape(&queries, heads * dim)?, positions)?;
        Ok((queries, Some(tape.reshape(&gates, heads * dim)?)))
    }

    /// Attends to the segments, and adds the output to the residual stream `x`.
    pub fn attend(&self, tape: &Tape, x: &Value, queries: &Value, segments: &[Segment]) -> Result<Value> {
        self.output.add_to(tape, x, &tape.attention(queries, segments, self.heads)?, None)
    }

    /// With a cache, the rows add their keys and values to it, and attend to those of earlier passes too.
    pub fn forward_with(
        &self,
        tape: &Tape,
        x: &Value,
        input: &LayerInput,
        cache: Option<&KvCache>,
    ) -> Result<Value> {
        let normed = tape.norm(x, &self.norm)?;
        let mut queries_and_gates = None;
        let mut own = None;
        if input.only.is_none() && !self.is_gated && self.key.is_some() {
            let [queries, keys, values] = self.project(tape, &normed, &input.positions)?;
            (queries_and_gates, own) = (Some((queries, None)), Some([keys, values]));
        } else if !input.outputs().ids.is_empty() {
            queries_and_gates =
                Some(self.queries_and_gates(tape, &input.select(tape, &normed)?, input.outputs())?);
        }
        let [keys, values] = self.all_keys_and_values(tape, &normed, own, input, cache)?;
        let x = input.select(tape, x)?;
        let Some((queries, gates)) = queries_and_gates else { return Ok(x) };
        let mut attended = match &input.dropout {
            Some(dropout) => {
                dropout.attention(tape, [&queries, &keys, &values], &input.positions, self.heads)?
            }
            None => {
                let segment = Segment { keys, values, bounds: input.outputs().bounds(self.mask) };
                tape.attention(&queries, &[segment], self.heads)?
            }
        };
        if let Some(gates) = gates {
            attended = tape.glu(&gates, &attended, Activation::Sigmoid)?;
        }
        self.output.add_to(tape, &x, &attended, input.dropout.as_ref())
    }

    /// All the keys and values that the rows attend to. `own` are the rows' own, if they are already computed.
    fn all_keys_and_values(
        &self,
        tape: &Tape,
        normed: &Value,
        own: Option<[Value; 2]>,
        input: &LayerInput,
        cache: Option<&KvCache>,
    ) -> Result<[Value; 2]> {
        let mut shared = input.shared_kv.borrow_mut();
        if let (None, Some(existing)) = (&self.key, self.kv_group.and_then(|group| shared.get(&group))) {
            return Ok(existing.clone());
        }
        let mut all = own.map_or_else(|| self.keys_and_values(tape, normed, &input.positions), Ok)?;
        if let Some(cache) = cache {
            all = cache.update(tape, &input.positions, all)?;
        }
        if let Some(group) = self.kv_group {
            shared.insert(group, all.clone());
        }
        Ok(all)
    }
}

impl Sublayer for Attention {
    fn params(&self) -> Vec<&Param> {
        let linears = [&self.query].into_iter().chain(&self.key).chain(&self.value).flat_map(Linear::params);
        let norms = self.query_norm.iter().chain(&self.key_norm).chain([&self.norm]).flat_map(Norm::params);
        linears.chain(self.output.params()).chain(norms).collect()
    }

    fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        self.forward_with(tape, x, input, None)
    }

    fn start_decoding(self: Rc<Self>, batch: &DecodingBatch) -> Result<Option<Box<dyn DecodingState>>> {
        if self.key.is_none() {
            return Ok(None);
        }
        Ok(Some(Box::new(Cached { cache: self.cache(batch.layout, batch.backend)?, attention: self })))
    }
}

struct Cached {
    attention: Rc<Attention>,
    cache: KvCache,
}

impl DecodingState for Cached {
    fn extend(&mut self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        self.attention.forward_with(tape, x, input, Some(&self.cache))
    }

    fn fork(&mut self, from: usize, to: usize, length: usize) -> Result<()> {
        let KvCache { layout, keys_and_values } = &self.cache;
        keys_and_values.iter().try_for_each(|rows| layout.copy_prefix(rows, from, to, length))
    }
}
