//! Self-attention, with its own heads, RoPE and window.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::Result;

use super::dropout::Dropout;
use super::kv_cache::{CacheLayout, KvCache};
use super::modules::{LinearSpec, NormSpec, Params};
use super::positions::{Mask, Positions};
use super::rope::Rope;
use super::sublayer::{DecodingBatch, DecodingState, LayerInput, Sublayer};
use crate::ops::{Backend, Heads, Linear, Norm, Param, Segment, Tape, Value};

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

#[derive(Debug, Clone)]
pub struct AttentionSpec {
    /// Of its input.
    pub norm: NormSpec,
    pub projections: Projections,
    /// Of each head's queries, and of its keys.
    pub qk_norms: Option<[NormSpec; 2]>,
    /// Layers that share one also share its cosines and sines.
    pub rope: Option<Arc<Rope>>,
    pub mask: Mask,
}

impl AttentionSpec {
    pub fn build(&self, params: &Params) -> Attention {
        let [query, key, value, output] = self.projections.all().map(|linear| linear.build(params));
        Attention {
            heads: self.projections.heads,
            mask: self.mask,
            rope: self.rope.clone(),
            norm: self.norm.build(params),
            qk_norms: self.qk_norms.as_ref().map(|norms| norms.each_ref().map(|norm| norm.build(params))),
            query,
            key,
            value,
            output,
        }
    }
}

/// Drafts put its steps together in their own ways.
pub struct Attention {
    heads: Heads,
    pub mask: Mask,
    rope: Option<Arc<Rope>>,
    pub norm: Norm,
    qk_norms: Option<[Norm; 2]>,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
}

impl Attention {
    pub fn cache(&self, layout: &CacheLayout, backend: &Backend) -> Result<KvCache> {
        KvCache::new(layout, self.heads.kv * self.heads.dim, backend)
    }

    /// The queries, keys and values of a normed input.
    pub fn project(&self, tape: &Tape, normed: &Value, positions: &Positions) -> Result<[Value; 3]> {
        let [queries, keys, values] = tape.linears(normed, [&self.query, &self.key, &self.value])?;
        Ok([
            self.norm_and_rotate(tape, queries, 0, positions)?,
            self.norm_and_rotate(tape, keys, 1, positions)?,
            values,
        ])
    }

    pub fn queries(&self, tape: &Tape, normed: &Value, positions: &Positions) -> Result<Value> {
        self.norm_and_rotate(tape, tape.linear(normed, &self.query)?, 0, positions)
    }

    pub fn keys_and_values(&self, tape: &Tape, normed: &Value, positions: &Positions) -> Result<[Value; 2]> {
        let [keys, values] = tape.linears(normed, [&self.key, &self.value])?;
        Ok([self.norm_and_rotate(tape, keys, 1, positions)?, values])
    }

    /// The QK norm with this index, and then RoPE, where it has them.
    fn norm_and_rotate(
        &self,
        tape: &Tape,
        mut x: Value,
        norm: usize,
        positions: &Positions,
    ) -> Result<Value> {
        if let Some(norms) = &self.qk_norms {
            x = tape.norm(&x, &norms[norm])?;
        }
        if let Some(rope) = &self.rope {
            x = tape.rope(&x, &positions.rotation(rope, tape.backend())?)?;
        }
        Ok(x)
    }

    /// Adds what the queries find in the segments to the residual stream `x`.
    pub fn attend(&self, tape: &Tape, x: &Value, queries: &Value, segments: &[Segment]) -> Result<Value> {
        tape.linear_onto(x, &tape.attention(queries, segments, self.heads)?, &self.output)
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
        let [queries, mut keys, mut values] = if input.only.is_some() {
            let queries = self.queries(tape, &input.select(tape, &normed)?, input.outputs())?;
            let [keys, values] = self.keys_and_values(tape, &normed, &input.positions)?;
            [queries, keys, values]
        } else {
            self.project(tape, &normed, &input.positions)?
        };
        let x = input.select(tape, x)?;
        if let Some(cache) = cache {
            [keys, values] = cache.update(tape, &input.positions, [keys, values])?;
        }
        if input.outputs().ids.is_empty() {
            return Ok(x);
        } else if let Some(dropout) = &input.dropout {
            let found = dropout.attention(tape, [&queries, &keys, &values], &input.positions, self.heads)?;
            return Dropout::add_output(Some(dropout), tape, &x, &found, &self.output);
        }
        self.attend(
            tape,
            &x,
            &queries,
            &[Segment { keys, values, bounds: input.outputs().bounds(self.mask) }],
        )
    }
}

impl Sublayer for Attention {
    fn params(&self) -> Vec<&Param> {
        let linears =
            [&self.query, &self.key, &self.value, &self.output].into_iter().flat_map(Linear::params);
        linears.chain(self.qk_norms.iter().flatten().chain([&self.norm]).flat_map(Norm::params)).collect()
    }

    fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        self.forward_with(tape, x, input, None)
    }

    fn start_decoding(self: Rc<Self>, batch: &DecodingBatch) -> Result<Option<Box<dyn DecodingState>>> {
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
