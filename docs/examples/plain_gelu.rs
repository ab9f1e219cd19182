//! A family of plain transformers with RoPE, LayerNorm and a GELU MLP.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::error::Result;
use crate::io::text::from_json;
use crate::models::checks::{check_heads, check_sizes};
use crate::models::decoder::DecoderSpec;
use crate::models::families::Family;
use crate::nn::{AttentionSpec, LayerSpec, Mask, MlpSpec, NormKind, NormSpec, Projections, Rope};
use crate::ops::{Gelu, Heads};

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
}

pub struct PlainGelu;

impl Family for PlainGelu {
    fn model_types(&self) -> &'static [&'static str] {
        &["plain_gelu"]
    }

    fn decoder(&self, config: &Value) -> Result<DecoderSpec> {
        let own: Config = from_json(config)?;
        let (width, query) = (own.hidden_size, own.num_attention_heads);
        let heads = Heads { query, kv: query, dim: width / query.max(1) };
        check_sizes(&[("hidden_size", width)], &[("num_hidden_layers", own.num_hidden_layers)])?;
        check_heads(heads)?;
        let norm = NormSpec::new("norm", NormKind::LayerNorm { bias: true }, width, 1e-5);
        let projections = Projections::new("self_attn", width, heads, [true; 4]);
        let attention = AttentionSpec {
            rope: Some(Arc::new(Rope::parse(config, heads.dim, own.max_position_embeddings)?)),
            ..AttentionSpec::new(norm.named("input_layernorm"), projections, Mask::Causal { window: None })
        };
        let mlp = MlpSpec::new(norm.named("post_attention_layernorm"), 4 * width, Some(Gelu::Tanh), true);
        let layers = vec![LayerSpec::transformer(attention, mlp); own.num_hidden_layers];
        Ok(DecoderSpec::new(own.vocab_size, layers, norm, own.max_position_embeddings, true))
    }
}
