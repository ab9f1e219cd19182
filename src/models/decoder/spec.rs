//! A decoder's spec, without weights. A family builds one from a `config.json`.

use crate::cost::{Footprint, SampleShape};
use crate::nn::{LayerSpec, NormKind, NormSpec, SublayerSpec};
use crate::ops::{Activation, ParamSpec, Role};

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
    /// Whether it has learned position embeddings.
    pub learned_positions: bool,
    /// Whether the LM head shares the embedding's weights.
    pub tied: bool,
    /// Multiplies the tokens' embeddings.
    pub embedding_scale: f32,
    /// Logits are cap·tanh(x / cap).
    pub logit_softcap: Option<f32>,
}

/// The number of a tensor's layer, and the rest of its name.
pub fn in_layer(name: &str) -> Option<(usize, &str)> {
    let (index, rest) = name.strip_prefix("layers.")?.split_once('.')?;
    Some((index.parse().ok()?, rest))
}

impl DecoderSpec {
    /// A decoder without learned positions. The hidden size is that of the final `norm`.
    pub fn new(
        vocab_size: usize,
        layers: Vec<LayerSpec>,
        norm: NormSpec,
        max_positions: usize,
        tied: bool,
    ) -> Self {
        Self {
            vocab_size,
            hidden_size: norm.size,
            layers,
            norm,
            max_positions,
            learned_positions: false,
            tied,
            embedding_scale: 1.0,
            logit_softcap: None,
        }
    }

    /// The same decoder with only these layers.
    pub fn keep(&self, layers: &[usize]) -> Self {
        Self { layers: layers.iter().map(|&layer| self.layers[layer].clone()).collect(), ..self.clone() }
    }

    /// A pruned decoder's tensor name as it is in the source, given the kept `layers`.
    pub fn name_in_source(name: &str, layers: &[usize]) -> String {
        in_layer(name).map_or_else(|| name.into(), |(index, rest)| format!("layers.{}.{rest}", layers[index]))
    }

    /// The settings that change what a layer computes, but not its tensors' shapes: (name for messages, value).
    pub fn settings(&self, layer: usize) -> Vec<(&'static str, String)> {
        let attention = self.layers[layer].attention();
        let heads =
            attention.map(|own| own.projections.heads).map(|heads| [heads.query, heads.kv, heads.dim]);
        let rope = attention.and_then(|own| Some(own.rope.as_ref()?.parameters.clone())).unwrap_or_default();
        let window = attention.and_then(|own| own.window());
        let routing = self.layers[layer].moe().map(|moe| (moe.router.top_k, moe.router.renormalise));
        let activation = match self.layers[layer].mlp().map(|mlp| &mlp.activation) {
            Some(Activation::Gelu(form)) => format!("GELU ({form:?})"),
            _ => "SwiGLU".into(),
        };
        let scaling =
            attention.and_then(|own| own.rope.as_ref()).map(|own| (own.frequencies.last(), own.amplitude));
        vec![
            ("[query heads, key-value heads, head size]", format!("{:?}", heads.unwrap_or_default())),
            ("`rope_theta`", rope["rope_theta"].to_string()),
            ("RoPE scaling", format!("{} {:?}", rope["rope_type"], scaling.unwrap_or_default())),
            ("`sliding_window`", window.map_or("none".into(), |size| size.to_string())),
            ("norm epsilon", self.norm.eps.to_string()),
            ("activation", activation),
            (
                "norm type",
                if self.norm.kind == NormKind::ZeroCentered { "1 + weight" } else { "plain" }.into(),
            ),
            (
                "attention scale",
                attention.and_then(|own| own.scale).map_or("1/√dim".into(), |scale| scale.to_string()),
            ),
            ("(experts per token, `norm_topk_prob`)", format!("{:?}", routing.unwrap_or_default())),
        ]
    }

    /// The name of the LM head's weight.
    pub fn head_name(&self) -> &'static str {
        if self.tied { EMBEDDING } else { HEAD }
    }

    /// The embedding or the head.
    pub fn table(&self, name: &str) -> ParamSpec {
        ParamSpec::new(name, &[self.vocab_size, self.hidden_size], Role::Table)
    }

    /// All tensors. A tied head is not listed separately.
    pub fn tensors(&self) -> Vec<ParamSpec> {
        let mut tensors = vec![ParamSpec { alias: self.tied.then(|| HEAD.into()), ..self.table(EMBEDDING) }];
        if self.learned_positions {
            tensors.push(ParamSpec::new(POSITIONS, &[self.max_positions, self.hidden_size], Role::Table));
        }
        for (index, layer) in self.layers.iter().enumerate() {
            tensors.extend(layer.tensors(&format!("layers.{index}.")));
        }
        let per_layer_input = self.layers.first().and_then(LayerSpec::per_layer_input);
        tensors.extend(per_layer_input.into_iter().flat_map(|input| input.projection_norm.tensors()));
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
