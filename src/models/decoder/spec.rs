//! A decoder before it has weights. A family makes one from a `config.json`.

use crate::cost::{Footprint, SampleShape};
use crate::nn::{Activation, LayerSpec, Mask, NormSpec, SublayerSpec};
use crate::ops::{ParamSpec, Role};

pub const EMBEDDING: &str = "embed_tokens.weight";
pub const POSITIONS: &str = "embed_positions.weight";
pub const HEAD: &str = "lm_head.weight";

#[derive(Debug, Clone)]
pub struct DecoderSpec {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub layers: Vec<LayerSpec>,
    pub norm: NormSpec,
    pub max_positions: usize,
    /// Whether an embedding of each position is added to the tokens'.
    pub learned_positions: bool,
    /// Whether the head is the embedding.
    pub tied: bool,
}

impl DecoderSpec {
    /// The same decoder with only these layers.
    pub fn keep(&self, layers: &[usize]) -> Self {
        Self { layers: layers.iter().map(|&layer| self.layers[layer].clone()).collect(), ..self.clone() }
    }

    /// What a tensor of the decoder that keeps `layers` was called before they were renumbered.
    pub fn name_in_source(name: &str, layers: &[usize]) -> String {
        let renumbered = || {
            let (index, rest) = name.strip_prefix("layers.")?.split_once('.')?;
            Some(format!("layers.{}.{rest}", layers[index.parse::<usize>().ok()?]))
        };
        renumbered().unwrap_or_else(|| name.into())
    }

    /// What decides the meaning of a layer's weights, and does not show in their shapes. Each has a name for people.
    pub fn settings(&self, layer: usize) -> Vec<(&'static str, String)> {
        let attention = self.layers[layer].attention();
        let heads =
            attention.map(|own| own.projections.heads).map(|heads| [heads.query, heads.kv, heads.dim]);
        let rope = attention.and_then(|own| Some(own.rope.as_ref()?.parameters.clone())).unwrap_or_default();
        let window =
            attention.and_then(|own| if let Mask::Causal { window } = own.mask { window } else { None });
        let activation = match self.layers[layer].mlp().map(|mlp| &mlp.activation) {
            Some(Activation::Gelu(form)) => format!("GELU ({form:?})"),
            _ => "SwiGLU".into(),
        };
        let scaling =
            attention.and_then(|own| own.rope.as_ref()).map(|own| (own.frequencies.last(), own.amplitude));
        vec![
            ("the query heads, key heads and head size", format!("{:?}", heads.unwrap_or_default())),
            ("the `rope_theta`", rope["rope_theta"].to_string()),
            ("the RoPE scaling", format!("{} {:?}", rope["rope_type"], scaling.unwrap_or_default())),
            ("the `sliding_window`", window.map_or("none".into(), |size| size.to_string())),
            ("the norms' epsilon", self.norm.eps.to_string()),
            ("the activation", activation),
        ]
    }

    /// The tensor that its head reads.
    pub fn head_name(&self) -> &'static str {
        if self.tied { EMBEDDING } else { HEAD }
    }

    /// The embedding or the head.
    pub fn table(&self, name: &str) -> ParamSpec {
        ParamSpec::new(name, &[self.vocab_size, self.hidden_size], Role::Table)
    }

    /// Every tensor, a tied one once.
    pub fn tensors(&self) -> Vec<ParamSpec> {
        let mut tensors = vec![ParamSpec { alias: self.tied.then(|| HEAD.into()), ..self.table(EMBEDDING) }];
        if self.learned_positions {
            tensors.push(ParamSpec::new(POSITIONS, &[self.max_positions, self.hidden_size], Role::Table));
        }
        for (index, layer) in self.layers.iter().enumerate() {
            tensors.extend(layer.tensors(&format!("layers.{index}.")));
        }
        tensors.extend(self.norm.tensors());
        if !self.tied {
            tensors.push(self.table(HEAD));
        }
        tensors
    }

    pub fn has_cross_attention(&self) -> bool {
        self.layers
            .iter()
            .flat_map(|layer| &layer.0)
            .any(|part| matches!(part, SublayerSpec::CrossAttention(_)))
    }

    pub fn footprint(&self, SampleShape { tokens, labels, .. }: SampleShape) -> Footprint {
        Footprint {
            rows: tokens,
            outputs: labels,
            layers: self.layers.len(),
            hidden_size: self.hidden_size,
            multiply_adds: self.layers.iter().map(|layer| layer.multiply_adds(tokens)).sum(),
            saved_per_layer: self.layers.iter().map(|layer| layer.saved_floats(tokens)).fold(0.0, f64::max),
        }
    }

    /// The f32 bytes of the decoding state of one sequence of this length.
    pub fn state_bytes(&self, length: usize) -> usize {
        self.layers.iter().map(|layer| layer.state_floats(length as f64)).sum::<f64>() as usize
            * size_of::<f32>()
    }
}
