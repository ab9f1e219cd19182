//! Gemma 3: sliding and full layers with a RoPE each, and a norm before and after every sublayer.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::family::Family;
use super::layer_types::LayerType;
use super::text::{Sizes, keep_text, parse_text, text_tensor};
use crate::error::{Error, Result};
use crate::io::text::from_json;
use crate::io::weights::Stored;
use crate::models::checks::{check_implemented, check_positive, check_sizes, with_defaults};
use crate::models::decoder::DecoderSpec;
use crate::nn::{AttentionSpec, LayerSpec, Mask, MlpSpec, NormKind, NormSpec, Projections, Rope};
use crate::ops::{Activation, Gelu, Heads};

/// The keys that Gemma 4 has too.
#[derive(Deserialize)]
pub(super) struct Gemma {
    pub intermediate_size: usize,
    hidden_activation: String,
    layer_types: Option<Vec<LayerType>>,
    sliding_window: Option<usize>,
    final_logit_softcapping: Option<f32>,
}

impl Gemma {
    pub fn parse(config: &Value) -> Result<Self> {
        let own: Self = from_json(config)?;
        check_sizes(&[("intermediate_size", own.intermediate_size)], &[])?;
        check_positive("final_logit_softcapping", own.final_logit_softcapping.unwrap_or(1.0))?;
        let tables = config["rope_parameters"].as_object().into_iter().flatten();
        match tables
            .map(|(key, _)| key)
            .find(|key| !["full_attention", "sliding_attention"].contains(&key.as_str()))
        {
            Some(key) => Err(Error::input(format!("`rope_parameters` has `{key}`"))
                .hint("it must have a table for `full_attention`, and one for `sliding_attention`")),
            None => Ok(own),
        }
    }

    pub fn activation(&self) -> Result<Activation> {
        match self.hidden_activation.as_str() {
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::Gelu(Gelu::Tanh)),
            "gelu" => Ok(Activation::Gelu(Gelu::Erf)),
            "silu" => Ok(Activation::Silu),
            other => Err(Error::input(format!("`hidden_activation` = \"{other}\" is not implemented"))),
        }
    }

    /// Each layer's window. Unless the config lists them, every `period`-th layer has none.
    pub fn windows(&self, depth: usize, period: usize) -> Result<Vec<Option<usize>>> {
        let types =
            LayerType::listed_or_periodic(self.layer_types.clone(), depth, LayerType::Sliding, period)?;
        LayerType::windows(&types, depth, self.sliding_window)
    }

    pub fn attention(
        sizes: &Sizes,
        heads: Heads,
        norm: &NormSpec,
        window: Option<usize>,
        rope: &Arc<Rope>,
    ) -> AttentionSpec {
        let projections = Projections::new("self_attn", norm.size, heads, sizes.biases());
        AttentionSpec {
            rope: Some(rope.clone()),
            post_norm: Some(norm.named("post_attention_layernorm")),
            ..AttentionSpec::new(norm.named("input_layernorm"), projections, Mask::Causal { window })
                .with_qk_norms()
        }
    }

    pub fn mlp(&self, norm: &NormSpec, size: usize) -> Result<MlpSpec> {
        let plain =
            MlpSpec::gated("mlp", norm.named("pre_feedforward_layernorm"), size, self.activation()?, false);
        Ok(MlpSpec { post_norm: Some(norm.named("post_feedforward_layernorm")), ..plain })
    }

    pub fn decoder(&self, sizes: &Sizes, layers: Vec<LayerSpec>, norm: NormSpec) -> DecoderSpec {
        DecoderSpec {
            embedding_scale: (sizes.hidden_size as f32).sqrt(),
            logit_softcap: self.final_logit_softcapping,
            ..sizes.decoder(layers, norm)
        }
    }
}

#[derive(Deserialize)]
struct Config {
    query_pre_attn_scalar: f32,
    sliding_window_pattern: usize,
}

/// The RoPE of the full layers, and of the sliding ones. Older configs use separate keys for the two bases and the
/// scaling.
fn ropes(config: &Value, sizes: &Sizes) -> Result<[Arc<Rope>; 2]> {
    let rope = |kind: &str, theta: &str, scaling: &Value| {
        let table = with_defaults(
            scaling,
            with_defaults(&config["rope_parameters"][kind], json!({ "rope_theta": config[theta] })),
        );
        let own =
            json!({ "rope_parameters": table, "partial_rotary_factor": config["partial_rotary_factor"] });
        Rope::parse(&own, sizes.heads().dim, sizes.max_position_embeddings).map(Arc::new)
    };
    Ok([
        rope("full_attention", "rope_theta", &config["rope_scaling"])?,
        rope("sliding_attention", "rope_local_base_freq", &Value::Null)?,
    ])
}

fn parse(config: &Value) -> Result<DecoderSpec> {
    check_implemented(config, &json!({ "use_bidirectional_attention": false, "per_layer_config": null }))?;
    let sizes = Sizes::parse(config)?;
    let gemma = Gemma::parse(config)?;
    let own = from_json::<Config>(config)?;
    check_positive("query_pre_attn_scalar", own.query_pre_attn_scalar)?;
    let norm = sizes.norm(NormKind::ZeroCentered);
    let [full, sliding] = ropes(config, &sizes)?;
    let mlp = gemma.mlp(&norm, gemma.intermediate_size)?;
    let layers =
        gemma.windows(sizes.num_hidden_layers, own.sliding_window_pattern)?.into_iter().map(|window| {
            let attention = Gemma::attention(
                &sizes,
                sizes.heads(),
                &norm,
                window,
                if window.is_some() { &sliding } else { &full },
            );
            LayerSpec::transformer(
                AttentionSpec { scale: Some(own.query_pre_attn_scalar.powf(-0.5)), ..attention },
                mlp.clone(),
            )
        });
    Ok(gemma.decoder(&sizes, layers.collect(), norm))
}

pub struct Gemma3;

impl Family for Gemma3 {
    fn model_types(&self) -> &'static [&'static str] {
        &["gemma3", "gemma3_text"]
    }

    fn decoder(&self, config: &Value) -> Result<DecoderSpec> {
        let defaults = json!({
            "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
            "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
            "max_position_embeddings": 131_072, "sliding_window": 4096, "sliding_window_pattern": 6,
            "rope_theta": 1e6, "rope_local_base_freq": 1e4,
        });
        parse_text(config, defaults, parse)
    }

    fn write_layers(&self, decoder: &DecoderSpec, config: &mut Value) {
        keep_text(config, "Gemma3ForCausalLM");
        LayerType::write(&decoder.layers, config);
    }

    fn module_name(&self, stored: &str, config: &Value) -> String {
        super::text::module_beside_towers(stored, config)
    }

    fn unpack(&self, stored: Stored, _: &DecoderSpec) -> Vec<(String, Stored)> {
        text_tensor(stored).into_iter().collect()
    }
}
