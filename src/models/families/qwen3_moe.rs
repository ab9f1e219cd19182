//! Qwen3 with experts in place of its MLPs.

use serde::Deserialize;
use serde_json::{Value, json};

use super::family::{Family, renamed, stored_name};
use super::llama::Llama;
use crate::error::Result;
use crate::io::text::from_json;
use crate::io::weights::Pending;
use crate::models::checks::{check_experts, check_implemented, check_sizes, with_defaults};
use crate::models::decoder::DecoderSpec;
use crate::models::experts;
use crate::nn::{MoeSpec, SublayerSpec};

#[derive(Deserialize)]
struct Config {
    /// Versions of `transformers` write one or the other.
    num_experts: usize,
    num_local_experts: Option<usize>,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    norm_topk_prob: bool,
    decoder_sparse_step: usize,
    mlp_only_layers: Option<Vec<usize>>,
    hidden_size: usize,
    num_attention_heads: usize,
}

pub struct Qwen3Moe;

impl Family for Qwen3Moe {
    fn model_types(&self) -> &'static [&'static str] {
        &["qwen3_moe"]
    }

    fn decoder(&self, config: &Value) -> Result<DecoderSpec> {
        let defaults = json!({
            "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
            "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
            "moe_intermediate_size": 768, "norm_topk_prob": false, "decoder_sparse_step": 1,
        });
        let mut dense = with_defaults(config, defaults);
        let own: Config = from_json(&dense)?;
        let experts = own.num_local_experts.unwrap_or(own.num_experts);
        check_implemented(config, &json!({ "shared_expert_intermediate_size": 0 }))?;
        check_sizes(&[], &[("decoder_sparse_step", own.decoder_sparse_step)])?;
        check_experts(experts, ("num_experts_per_tok", own.num_experts_per_tok), own.moe_intermediate_size)?;
        // Unlike in Qwen3, the window applies to every layer, and `head_dim` defaults to the hidden size over the
        // heads.
        dense["model_type"] = "qwen3".into();
        dense["max_window_layers"] = 0.into();
        dense["layer_types"] = Value::Null;
        if dense["head_dim"].is_null() {
            dense["head_dim"] = (own.hidden_size / own.num_attention_heads.max(1)).into();
        }
        let mut decoder = Llama.decoder(&dense)?;
        let stays_dense = own.mlp_only_layers.unwrap_or_default();
        for (index, layer) in decoder.layers.iter_mut().enumerate() {
            if (index + 1).is_multiple_of(own.decoder_sparse_step) && !stays_dense.contains(&index) {
                let norm = decoder.norm.named("post_attention_layernorm");
                let moe = MoeSpec::new(
                    norm,
                    experts,
                    own.num_experts_per_tok,
                    own.moe_intermediate_size,
                    own.norm_topk_prob,
                );
                layer.0[1] = SublayerSpec::Moe(moe);
            }
        }
        Ok(decoder)
    }

    fn write_layers(&self, decoder: &DecoderSpec, config: &mut Value) {
        Llama.write_layers(decoder, config);
        let layers = &decoder.layers;
        config["decoder_sparse_step"] = 1.into();
        config["mlp_only_layers"] =
            (0..layers.len()).filter(|&index| layers[index].moe().is_none()).collect();
    }

    /// Writes one tensor per expert matrix, like the checkpoints on the hub.
    fn pack<'a>(&self, tensors: Vec<Pending<'a>>) -> Vec<Pending<'a>> {
        renamed(tensors.into_iter().flat_map(experts::unstack).collect(), stored_name)
    }
}
