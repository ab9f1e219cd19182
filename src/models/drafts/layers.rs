//! A draft's own layers, from the sizes in its architecture.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::Result;
use crate::io::text::from_json;
use crate::models::checks::{check_heads, check_implemented, check_sizes, check_sliding_window};
use crate::models::families::LayerType;
use crate::nn::{AttentionSpec, LayerSpec, Mask, MlpSpec, NormKind, NormSpec, Projections, Rope};
use crate::ops::{Heads, ParamSpec};

#[derive(Deserialize)]
struct Sizes {
    model_type: Option<String>,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    max_position_embeddings: Option<usize>,
    sliding_window: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
}

#[derive(Clone)]
pub struct DraftLayers {
    pub layers: Vec<(AttentionSpec, MlpSpec)>,
    /// The final norm. The draft's other norms are of the same kind.
    pub norm: NormSpec,
    pub rope: Arc<Rope>,
    pub max_positions: usize,
}

impl DraftLayers {
    /// Llama layers, with QK norms if `model_type` is `qwen3`.
    pub fn parse(architecture: &Value) -> Result<Self> {
        check_implemented(architecture, &json!({ "hidden_act": "silu" }))?;
        let sizes: Sizes = from_json(architecture)?;
        let Sizes {
            hidden_size,
            intermediate_size,
            num_hidden_layers: depth,
            num_attention_heads: query,
            ..
        } = sizes;
        let has_qk_norms = sizes.model_type.as_deref() == Some("qwen3");
        let default_dim = if has_qk_norms { 128 } else { hidden_size / query.max(1) };
        let heads = Heads {
            query,
            kv: sizes.num_key_value_heads.unwrap_or(query),
            dim: sizes.head_dim.unwrap_or(default_dim),
        };
        check_sizes(
            &[("hidden_size", hidden_size), ("intermediate_size", intermediate_size)],
            &[("num_hidden_layers", depth)],
        )?;
        check_heads(heads)?;
        let windows = match &sizes.layer_types {
            Some(types) => LayerType::windows(types, depth, sizes.sliding_window)?,
            None => vec![None; depth],
        };
        check_sliding_window(sizes.sliding_window)?;
        let max_positions = sizes.max_position_embeddings.unwrap_or(32_768);
        let rope = Arc::new(Rope::parse(architecture, heads.dim, max_positions)?);
        let norm = NormSpec::new("norm", NormKind::RmsNorm, hidden_size, sizes.rms_norm_eps.unwrap_or(1e-6));
        let layers = windows.into_iter().map(|window| {
            let projections = Projections::new("self_attn", hidden_size, heads, [false; 4]);
            let plain =
                AttentionSpec::new(norm.named("input_layernorm"), projections, Mask::Causal { window });
            let plain = AttentionSpec { rope: Some(rope.clone()), ..plain };
            let attention = if has_qk_norms { plain.with_qk_norms() } else { plain };
            (attention, MlpSpec::new(norm.named("post_attention_layernorm"), intermediate_size, None, false))
        });
        Ok(Self {
            layers: layers.collect(),
            max_positions: max_positions.max(rope.scaled_context),
            norm,
            rope,
        })
    }

    pub fn hidden_size(&self) -> usize {
        self.norm.size
    }

    pub fn layer(&self, index: usize) -> LayerSpec {
        let (attention, mlp) = self.layers[index].clone();
        LayerSpec::transformer(attention, mlp)
    }

    /// The tensors of the layers, each under its `prefix`, and of the final norm.
    pub fn tensors(&self, prefix: impl Fn(usize) -> String) -> Vec<ParamSpec> {
        (0..self.layers.len())
            .flat_map(|index| self.layer(index).tensors(&prefix(index)))
            .chain(self.norm.tensors())
            .collect()
    }
}
