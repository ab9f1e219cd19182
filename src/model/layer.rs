//! One pre-norm layer: attention, then an MLP. Decoders and the audio encoder are stacks of it.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use crate::ops::{Gelu, Heads, Linear, Norm, Param, Rotation, Segment, Tape, Value, write_rows};

/// What layers differ in, besides which tensors they have.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Style {
    pub heads: Heads,
    pub eps: f32,
    /// Layer norms, rather than RMS norms.
    pub layer_norm: bool,
    /// The activation of a plain MLP. Without it, the MLP is SwiGLU.
    pub gelu: Option<Gelu>,
}

/// Which tokens of its sequence a query sees.
#[derive(Debug, Clone, Copy)]
pub enum Sight {
    /// Itself and those before it, or only so many of them.
    Past(Option<usize>),
    /// All those of the pass.
    Everything,
}

/// Finds a module's `weight` or `bias`.
pub struct Modules<'a>(pub &'a dyn Fn(&str, &str) -> Option<Param>);

impl Modules<'_> {
    pub fn has(&self, module: &str) -> bool {
        self.0(module, "weight").is_some()
    }

    pub fn linear(&self, module: &str) -> Linear {
        Linear {
            weight: self.0(module, "weight").expect("the config lists every weight"),
            bias: self.0(module, "bias"),
        }
    }

    pub fn norm(&self, module: &str, style: Style) -> Norm {
        let Linear { weight, bias } = self.linear(module);
        Norm { weight, bias, eps: style.eps, layer_norm: style.layer_norm }
    }
}

#[derive(Clone)]
enum Activation {
    Plain(Gelu),
    Gated(Linear),
}

#[derive(Clone)]
pub struct Layer {
    heads: Heads,
    sight: Sight,
    input_norm: Norm,
    query: Linear,
    key: Linear,
    value: Linear,
    /// For queries and for keys.
    head_norms: Option<[Norm; 2]>,
    output: Linear,
    mlp_norm: Norm,
    up: Linear,
    activation: Activation,
    down: Linear,
}

/// Where the rows of a pass stand.
#[derive(Clone)]
pub struct Places {
    /// In their own sequences.
    pub positions: Arc<[u32]>,
    /// Among the keys, where each sequence lies in one piece.
    pub slots: Arc<[u32]>,
    pub rotation: Option<Rotation>,
}

impl Places {
    pub fn bounds(&self, sight: Sight) -> Arc<[Range<u32>]> {
        let bounds = self.slots.iter().zip(&*self.positions).map(|(slot, &position)| match sight {
            Sight::Past(window) => {
                slot - window.map_or(position, |window| (window - 1).min(position as usize) as u32)..slot + 1
            }
            Sight::Everything => 0..self.slots.len() as u32,
        });
        bounds.collect()
    }

    /// Writes these rows' keys and values into a cache, and gives all that it then holds.
    pub fn store(&self, tape: &Tape, cache: &[Tensor; 2], new: [Value; 2]) -> Result<[Value; 2]> {
        cache
            .iter()
            .zip(new)
            .try_for_each(|(cache, new)| write_rows(tape.backend(), cache, &self.slots, &new.detach()))?;
        Ok(cache.clone().map(Value::constant))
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
    pub fn new(style: Style, sight: Sight, modules: &Modules) -> Self {
        let head_norms = ["self_attn.q_norm", "self_attn.k_norm"];
        Self {
            heads: style.heads,
            sight,
            input_norm: modules.norm("input_layernorm", style),
            query: modules.linear("self_attn.q_proj"),
            key: modules.linear("self_attn.k_proj"),
            value: modules.linear("self_attn.v_proj"),
            head_norms: modules.has(head_norms[0]).then(|| head_norms.map(|name| modules.norm(name, style))),
            output: modules.linear("self_attn.o_proj"),
            mlp_norm: modules.norm("post_attention_layernorm", style),
            up: modules.linear("mlp.up_proj"),
            activation: style
                .gelu
                .map_or_else(|| Activation::Gated(modules.linear("mlp.gate_proj")), Activation::Plain),
            down: modules.linear("mlp.down_proj"),
        }
    }

    pub fn params(&self) -> Vec<&Param> {
        let gate = if let Activation::Gated(gate) = &self.activation { Some(gate) } else { None };
        let linears =
            [&self.query, &self.key, &self.value, &self.output, &self.up, &self.down].into_iter().chain(gate);
        let norms = self.head_norms.iter().flatten().chain([&self.input_norm, &self.mlp_norm]);
        linears.flat_map(Linear::params).chain(norms.flat_map(Norm::params)).collect()
    }

    pub fn forward(&self, tape: &Tape, x: &Value, work: &Work) -> Result<Value> {
        let normed = self.normed(tape, x)?;
        let (x, asking, [queries, mut keys, mut values]) = match &work.only {
            None => (x.clone(), &work.places, self.project(tape, &normed, &work.places)?),
            Some((rows, places)) => {
                let queries = self.queries(tape, &tape.select_rows(&normed, rows)?, places)?;
                let [keys, values] = self.keys(tape, &normed, &work.places)?;
                (tape.select_rows(x, rows)?, places, [queries, keys, values])
            }
        };
        if let Some(cache) = &work.cache {
            [keys, values] = work.places.store(tape, cache, [keys, values])?;
        }
        if asking.slots.is_empty() {
            return Ok(x);
        }
        self.finish(tape, &x, &queries, &[Segment { keys, values, bounds: asking.bounds(self.sight) }])
    }

    pub fn normed(&self, tape: &Tape, x: &Value) -> Result<Value> {
        tape.norm(x, &self.input_norm)
    }

    /// The queries, keys and values of a normed input.
    pub fn project(&self, tape: &Tape, input: &Value, places: &Places) -> Result<[Value; 3]> {
        let [queries, keys, values] = tape.linears(input, [&self.query, &self.key, &self.value])?;
        Ok([self.orient(tape, queries, 0, places)?, self.orient(tape, keys, 1, places)?, values])
    }

    pub fn queries(&self, tape: &Tape, input: &Value, places: &Places) -> Result<Value> {
        self.orient(tape, tape.linear(input, &self.query)?, 0, places)
    }

    /// The keys and the values.
    pub fn keys(&self, tape: &Tape, input: &Value, places: &Places) -> Result<[Value; 2]> {
        let [keys, values] = tape.linears(input, [&self.key, &self.value])?;
        Ok([self.orient(tape, keys, 1, places)?, values])
    }

    /// The heads' norm, where there is one, and then RoPE.
    fn orient(&self, tape: &Tape, x: Value, norm: usize, places: &Places) -> Result<Value> {
        let x = self.head_norms.iter().try_fold(x, |x, norms| tape.norm(&x, &norms[norm]))?;
        places.rotation.iter().try_fold(x, |x, rotation| tape.rope(&x, rotation))
    }

    /// Adds the attention, and then the MLP, to the residual stream `x`.
    pub fn finish(&self, tape: &Tape, x: &Value, queries: &Value, segments: &[Segment]) -> Result<Value> {
        let x = tape.linear_onto(x, &tape.attention(queries, segments, self.heads)?, &self.output)?;
        let normed = tape.norm(&x, &self.mlp_norm)?;
        let hidden = match &self.activation {
            Activation::Plain(form) => tape.gelu(&tape.linear(&normed, &self.up)?, *form)?,
            Activation::Gated(gate) => {
                let [gate, up] = tape.linears(&normed, [gate, &self.up])?;
                tape.swiglu(&gate, &up)?
            }
        };
        tape.linear_onto(&x, &hidden, &self.down)
    }
}
