//! One pre-norm layer: attention, then a gated MLP.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::DecoderConfig;
use crate::ops::{Heads, Linear, Param, Rotation, Segment, Tape, Value, write_rows};

#[derive(Clone)]
pub struct Layer {
    heads: Heads,
    eps: f32,
    pub window: Option<usize>,
    input_norm: Param,
    query: Linear,
    key: Linear,
    value: Linear,
    /// For queries and for keys.
    head_norms: Option<[Param; 2]>,
    output: Linear,
    mlp_norm: Param,
    gate: Linear,
    up: Linear,
    down: Linear,
}

/// Where the rows of a pass stand.
#[derive(Clone)]
pub struct Places {
    /// In their own sequences.
    pub positions: Arc<[u32]>,
    /// Among the keys, where each sequence lies in one piece.
    pub slots: Arc<[u32]>,
    pub rotation: Rotation,
}

impl Places {
    fn bounds(&self, window: Option<usize>) -> Arc<[Range<u32>]> {
        let reach = window.map_or(u32::MAX, |window| u32::try_from(window - 1).unwrap_or(u32::MAX));
        self.slots
            .iter()
            .zip(&*self.positions)
            .map(|(slot, &position)| slot - position.min(reach)..slot + 1)
            .collect()
    }
}

/// What a layer does in one pass.
#[derive(Clone)]
pub struct Work {
    pub places: Places,
    /// The only rows whose output is needed, and their places. The rest give just keys and values.
    pub only: Option<(Arc<[u32]>, Places)>,
    /// The keys and values of earlier passes, to which this pass adds its own.
    pub cache: Option<[Tensor; 2]>,
}

impl Layer {
    pub fn new(config: &DecoderConfig, index: usize, find: &impl Fn(&str) -> Option<Param>) -> Self {
        let find = |name: &str, kind: &str| find(&format!("layers.{index}.{name}.{kind}"));
        let weight = |name: &str| find(name, "weight").expect("the config lists every weight");
        let linear = |name: &str| Linear { weight: weight(name), bias: find(name, "bias") };
        Self {
            heads: config.heads,
            eps: config.eps,
            window: config.windows[index],
            input_norm: weight("input_layernorm"),
            query: linear("self_attn.q_proj"),
            key: linear("self_attn.k_proj"),
            value: linear("self_attn.v_proj"),
            head_norms: config.qk_norm.then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(weight)),
            output: linear("self_attn.o_proj"),
            mlp_norm: weight("post_attention_layernorm"),
            gate: linear("mlp.gate_proj"),
            up: linear("mlp.up_proj"),
            down: linear("mlp.down_proj"),
        }
    }

    pub fn params(&self) -> Vec<&Param> {
        let linears = [&self.query, &self.key, &self.value, &self.output, &self.gate, &self.up, &self.down];
        let norms = self.head_norms.iter().flatten().chain([&self.input_norm, &self.mlp_norm]);
        linears.into_iter().flat_map(Linear::params).chain(norms).collect()
    }

    pub fn forward(&self, tape: &Tape, x: &Value, work: &Work) -> Result<Value> {
        let normed = tape.rms_norm(x, &self.input_norm, self.eps)?;
        let (x, asking, [mut queries, mut keys, mut values]) = match &work.only {
            None => (x.clone(), &work.places, tape.linears(&normed, [&self.query, &self.key, &self.value])?),
            Some((rows, places)) => {
                let queries = tape.linear(&tape.select_rows(&normed, rows)?, &self.query)?;
                let [keys, values] = tape.linears(&normed, [&self.key, &self.value])?;
                (tape.select_rows(x, rows)?, places, [queries, keys, values])
            }
        };
        if let Some([for_queries, for_keys]) = &self.head_norms {
            queries = tape.rms_norm(&queries, for_queries, self.eps)?;
            keys = tape.rms_norm(&keys, for_keys, self.eps)?;
        }
        queries = tape.rope(&queries, &asking.rotation)?;
        keys = tape.rope(&keys, &work.places.rotation)?;
        if let Some(cache) = &work.cache {
            for (new, cache) in [&mut keys, &mut values].into_iter().zip(cache) {
                write_rows(cache, &work.places.slots, &new.detach())?;
                *new = Value::constant(cache.clone());
            }
        }
        if asking.slots.is_empty() {
            return Ok(x);
        }
        let mixed = tape.attention(
            &queries,
            &[Segment { keys, values, bounds: asking.bounds(self.window) }],
            self.heads,
        )?;
        let x = tape.linear_onto(&x, &mixed, &self.output)?;
        let [gate, up] =
            tape.linears(&tape.rms_norm(&x, &self.mlp_norm, self.eps)?, [&self.gate, &self.up])?;
        tape.linear_onto(&x, &tape.swiglu(&gate, &up)?, &self.down)
    }
}
