//! Qwen3.5 and its successors, dense or with experts. Most of their layers are Gated DeltaNets.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::family::Family;
use super::layer_types::LayerType;
use super::text::{Sizes, keep_text, parse_text, text_tensor};
use crate::error::{Error, Result};
use crate::io::text::from_json;
use crate::io::weights::Stored;
use crate::models::checks::{check_experts, check_implemented, check_sizes};
use crate::models::decoder::DecoderSpec;
use crate::nn::{
    AttentionSpec, DeltaNetSpec, LayerSpec, LinearSpec, Mask, MlpSpec, MoeSpec, NormKind, NormSpec,
    Projections, Rope, SharedExpertSpec, SublayerSpec,
};
use crate::ops::{Activation, DeltaHeads};

#[derive(Deserialize)]
struct Config {
    layer_types: Option<Vec<LayerType>>,
    full_attention_interval: usize,
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_conv_kernel_dim: usize,
}

#[derive(Deserialize)]
struct Experts {
    num_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    shared_expert_intermediate_size: usize,
}

fn has_experts(config: &Value) -> bool {
    config["model_type"].as_str().is_some_and(|name| name.contains("_moe"))
}

impl Config {
    fn delta_net(&self, norm: NormSpec) -> Result<DeltaNetSpec> {
        let heads = DeltaHeads {
            key: self.linear_num_key_heads,
            value: self.linear_num_value_heads,
            key_dim: self.linear_key_head_dim,
            value_dim: self.linear_value_head_dim,
        };
        let counts = [
            ("linear_num_key_heads", heads.key),
            ("linear_num_value_heads", heads.value),
            ("linear_key_head_dim", heads.key_dim),
            ("linear_value_head_dim", heads.value_dim),
            ("linear_conv_kernel_dim", self.linear_conv_kernel_dim),
        ];
        check_sizes(&[], &counts)?;
        if !heads.value.is_multiple_of(heads.key) {
            return Err(Error::input("`linear_num_key_heads` must divide `linear_num_value_heads`"));
        }
        Ok(DeltaNetSpec::new(norm, heads, self.linear_conv_kernel_dim))
    }
}

fn attention(config: &Value, sizes: &Sizes, norm: NormSpec) -> Result<AttentionSpec> {
    // M-RoPE gives an image's rows and columns their own positions. For text it equals plain RoPE.
    let mut plain = config.clone();
    for key in ["rope_parameters", "rope_scaling"] {
        if let Some(table) = plain.get_mut(key).and_then(Value::as_object_mut) {
            table.retain(|name, _| !["mrope_section", "mrope_interleaved"].contains(&name.as_str()));
        }
    }
    let rope = Rope::parse_partial(&plain, sizes.heads().dim, sizes.max_position_embeddings)?;
    let mut projections = Projections::new("self_attn", norm.size, sizes.heads(), sizes.biases());
    projections.query.out_features *= 2;
    let plain = AttentionSpec::new(norm, projections, Mask::Causal { window: None });
    Ok(AttentionSpec { rope: Some(Arc::new(rope)), ..plain.with_qk_norms() })
}

fn mlp(config: &Value, norm: NormSpec) -> Result<SublayerSpec> {
    if !has_experts(config) {
        let size =
            from_json(&config["intermediate_size"]).map_err(|error| error.within("`intermediate_size`"))?;
        check_sizes(&[("intermediate_size", size)], &[])?;
        return Ok(SublayerSpec::Mlp(MlpSpec::new(norm, size, None, false)));
    }
    let Experts {
        num_experts,
        num_experts_per_tok: top_k,
        moe_intermediate_size,
        shared_expert_intermediate_size,
    } = from_json(config)?;
    check_experts(num_experts, ("num_experts_per_tok", top_k), moe_intermediate_size)?;
    check_sizes(&[("shared_expert_intermediate_size", shared_expert_intermediate_size)], &[])?;
    let shared = SharedExpertSpec {
        mlp: MlpSpec::gated(
            "mlp.shared_expert",
            norm.clone(),
            shared_expert_intermediate_size,
            Activation::Silu,
            false,
        ),
        gate: Some(LinearSpec::new("mlp.shared_expert_gate", norm.size, 1, false)),
    };
    Ok(SublayerSpec::Moe(MoeSpec {
        shared: Some(shared),
        ..MoeSpec::new(norm, num_experts, top_k, moe_intermediate_size, true)
    }))
}

fn parse(config: &Value) -> Result<DecoderSpec> {
    let implemented = json!({
        "hidden_act": "silu", "attn_output_gate": true, "norm_topk_prob": true, "mlp_only_layers": [],
        "decoder_sparse_step": 1, "use_sliding_window": false, "final_logit_softcapping": null, "per_layer_config": null,
    });
    check_implemented(config, &implemented)?;
    if config["output_gate_type"] != "silu" {
        check_implemented(config, &json!({ "output_gate_type": "swish" }))?;
    }
    let sizes = Sizes::parse(config)?;
    let own = from_json::<Config>(config)?;
    let norm = sizes.norm(NormKind::ZeroCentered);
    let attention = SublayerSpec::Attention(attention(config, &sizes, norm.named("input_layernorm"))?);
    let delta_net = SublayerSpec::DeltaNet(own.delta_net(norm.named("input_layernorm"))?);
    let mlp = mlp(config, norm.named("post_attention_layernorm"))?;
    let types = LayerType::listed_or_periodic(
        own.layer_types,
        sizes.num_hidden_layers,
        LayerType::Linear,
        own.full_attention_interval,
    )?;
    let layer = |kind| {
        LayerSpec(vec![
            if kind == LayerType::Full { attention.clone() } else { delta_net.clone() },
            mlp.clone(),
        ])
    };
    Ok(sizes.decoder(types.into_iter().map(layer).collect(), norm))
}

pub struct Qwen3_5;

impl Family for Qwen3_5 {
    fn model_types(&self) -> &'static [&'static str] {
        &["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"]
    }

    fn decoder(&self, config: &Value) -> Result<DecoderSpec> {
        let (width, depth, kv_heads) = if has_experts(config) { (2048, 40, 2) } else { (4096, 32, 4) };
        let defaults = json!({
            "vocab_size": 248_320, "hidden_size": width, "num_hidden_layers": depth, "intermediate_size": 12_288,
            "num_attention_heads": 16, "num_key_value_heads": kv_heads, "head_dim": 256, "partial_rotary_factor": 0.25,
            "rms_norm_eps": 1e-6, "max_position_embeddings": 32_768, "tie_word_embeddings": false,
            "full_attention_interval": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
            "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        });
        parse_text(config, defaults, parse)
    }

    fn write_layers(&self, decoder: &DecoderSpec, config: &mut Value) {
        let class = if has_experts(config) { "Qwen3_5MoeForCausalLM" } else { "Qwen3_5ForCausalLM" };
        keep_text(config, class);
        LayerType::write(&decoder.layers, config);
        if let Some(fields) = config.as_object_mut() {
            fields.retain(|key, _| key != "full_attention_interval" && !key.starts_with("mtp_"));
        }
    }

    fn unpack(&self, stored: Stored, _: &DecoderSpec) -> Vec<(String, Stored)> {
        text_tensor(stored).into_iter().collect()
    }
}
