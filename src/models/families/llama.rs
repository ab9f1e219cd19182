//! Llama, and the families that differ from it in a few switches: Mistral, Qwen2 and Qwen3.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::family::Family;
use super::layer_types::LayerType;
use crate::error::Result;
use crate::io::text::from_json;
use crate::models::checks::{
    check_architecture, check_heads, check_implemented, check_plain_decoder, check_sizes,
    check_sliding_window,
};
use crate::models::decoder::DecoderSpec;
use crate::nn::{AttentionSpec, LayerSpec, Mask, MlpSpec, NormKind, NormSpec, Projections, Rope};
use crate::ops::Heads;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ModelType {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

#[derive(Deserialize)]
struct Config {
    model_type: ModelType,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    max_position_embeddings: Option<usize>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
}

impl Config {
    /// Refuses what would change the model's results, and is not implemented.
    fn check(&self, config: &Value) -> Result<()> {
        check_plain_decoder(config)?;
        check_implemented(
            config,
            &json!({ "hidden_act": "silu", "final_logit_softcapping": null, "per_layer_config": null }),
        )?;
        if self.model_type == ModelType::Llama {
            check_implemented(config, &json!({ "sliding_window": null }))?;
        }
        check_architecture(config, &["ForCausalLM"])?;
        let widths = [
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
        ];
        check_sizes(&widths, &[("num_hidden_layers", self.num_hidden_layers)])?;
        check_heads(self.heads())
    }

    fn heads(&self) -> Heads {
        let query = self.num_attention_heads;
        let default_dim =
            if self.model_type == ModelType::Qwen3 { 128 } else { self.hidden_size / query.max(1) };
        Heads {
            query,
            kv: self.num_key_value_heads.unwrap_or(query),
            dim: self.head_dim.unwrap_or(default_dim),
        }
    }

    fn windows(&self, config: &Value) -> Result<Vec<Option<usize>>> {
        let depth = self.num_hidden_layers;
        let size = if config.get("sliding_window").is_some() { self.sliding_window } else { Some(4096) };
        let (size, first_sliding) = match self.model_type {
            ModelType::Llama => (None, depth),
            ModelType::Mistral => (size, 0),
            _ => {
                (size.filter(|_| self.use_sliding_window == Some(true)), self.max_window_layers.unwrap_or(28))
            }
        };
        check_sliding_window(size)?;
        match &self.layer_types {
            None => Ok((0..depth).map(|layer| size.filter(|_| layer >= first_sliding)).collect()),
            Some(types) => LayerType::windows(types, depth, size),
        }
    }
}

pub struct Llama;

impl Family for Llama {
    fn model_types(&self) -> &'static [&'static str] {
        &["llama", "mistral", "qwen2", "qwen3"]
    }

    fn decoder(&self, config: &Value) -> Result<DecoderSpec> {
        let own: Config = from_json(config)?;
        own.check(config)?;
        let Config { model_type, hidden_size, .. } = own;
        let heads = own.heads();
        let max_positions =
            own.max_position_embeddings.unwrap_or(if model_type == ModelType::Llama { 2048 } else { 32_768 });
        let rope = Arc::new(Rope::parse(config, heads.dim, max_positions)?);
        let output_bias =
            own.attention_bias == Some(true) && matches!(model_type, ModelType::Llama | ModelType::Qwen3);
        let qkv_bias = output_bias || model_type == ModelType::Qwen2;
        let mlp_bias = own.mlp_bias == Some(true) && model_type == ModelType::Llama;
        let norm = NormSpec::new("norm", NormKind::RmsNorm, hidden_size, own.rms_norm_eps.unwrap_or(1e-6));
        let layers = own.windows(config)?.into_iter().map(|window| {
            let projections = Projections::new(
                "self_attn",
                hidden_size,
                heads,
                [qkv_bias, qkv_bias, qkv_bias, output_bias],
            );
            let plain =
                AttentionSpec::new(norm.named("input_layernorm"), projections, Mask::Causal { window });
            let plain = AttentionSpec { rope: Some(rope.clone()), ..plain };
            let attention = if model_type == ModelType::Qwen3 { plain.with_qk_norms() } else { plain };
            let mlp =
                MlpSpec::new(norm.named("post_attention_layernorm"), own.intermediate_size, None, mlp_bias);
            LayerSpec::transformer(attention, mlp)
        });
        let tied = own.tie_word_embeddings == Some(true);
        Ok(DecoderSpec::new(
            own.vocab_size,
            layers.collect(),
            norm,
            max_positions.max(rope.scaled_context),
            tied,
        ))
    }

    fn write_layers(&self, decoder: &DecoderSpec, config: &mut Value) {
        config["num_hidden_layers"] = decoder.layers.len().into();
        let uses_window = config["use_sliding_window"] == true;
        if !config["layer_types"].is_null() || uses_window {
            LayerType::write(&decoder.layers, config);
        }
        if !config["max_window_layers"].is_null() || uses_window {
            let full = decoder.layers.iter().take_while(|layer| LayerType::of(layer) == LayerType::Full);
            config["max_window_layers"] = full.count().into();
        }
    }
}
