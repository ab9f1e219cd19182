//! GPT-2, whose checkpoints fuse Q, K and V, and store their matrices transposed.

use candle_core::{Device, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::family::Family;
use crate::error::{Error, Result};
use crate::io::text::from_json;
use crate::io::weights::{Pending, Stored};
use crate::models::checks::{check_implemented, check_sizes};
use crate::models::decoder::{DecoderSpec, HEAD};
use crate::nn::{AttentionSpec, LayerSpec, Mask, MlpSpec, NormKind, NormSpec, Projections};
use crate::ops::{Gelu, Heads};

/// Its `config.json`.
#[derive(Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    vocab_size: Option<usize>,
    n_embd: usize,
    n_layer: usize,
    n_head: usize,
    n_positions: usize,
    n_inner: Option<usize>,
    activation_function: Activation,
    layer_norm_epsilon: f64,
    tie_word_embeddings: bool,
    bias: bool,
    initializer_range: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Gelu,
    GeluNew,
    GeluPytorchTanh,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: None,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_positions: 1024,
            n_inner: None,
            activation_function: Activation::GeluNew,
            layer_norm_epsilon: 1e-5,
            tie_word_embeddings: true,
            bias: true,
            initializer_range: 0.02,
        }
    }
}

pub const ARCHITECTURE: &str = "GPT2LMHeadModel";

/// Each checkpoint module, and the decoder's modules that are fused in it.
const MODULES: [(&str, &[&str]); 9] = [
    ("wte", &["embed_tokens"]),
    ("wpe", &["embed_positions"]),
    ("ln_f", &["norm"]),
    ("ln_1", &["input_layernorm"]),
    ("ln_2", &["post_attention_layernorm"]),
    ("attn.c_attn", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    ("attn.c_proj", &["self_attn.o_proj"]),
    ("mlp.c_fc", &["mlp.up_proj"]),
    ("mlp.c_proj", &["mlp.down_proj"]),
];

/// A tensor's layer, if it is in one, its module, and `weight` or `bias`.
fn parts<'a>(name: &'a str, layers: &str) -> Option<(Option<&'a str>, &'a str, &'a str)> {
    let (path, kind) = name.rsplit_once('.')?;
    let in_layer = path.strip_prefix(layers).and_then(|rest| rest.split_once('.'));
    Some(in_layer.map_or((None, path, kind), |(layer, module)| (Some(layer), module, kind)))
}

pub struct Gpt2;

impl Family for Gpt2 {
    fn model_types(&self) -> &'static [&'static str] {
        &["gpt2"]
    }

    fn decoder(&self, config: &Value) -> Result<DecoderSpec> {
        let implemented = json!({
            "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false, "add_cross_attention": false,
            "architectures": [ARCHITECTURE], "quantization_config": null,
        });
        check_implemented(config, &implemented)?;
        let own: Config = from_json(config)?;
        let vocab = own.vocab_size.unwrap_or(50_257);
        let mlp_width = own.n_inner.unwrap_or(own.n_embd.saturating_mul(4));
        let sizes = [
            ("vocab_size", vocab),
            ("n_embd", own.n_embd),
            ("n_inner", mlp_width),
            ("n_positions", own.n_positions),
        ];
        check_sizes(&sizes, &[("n_layer", own.n_layer), ("n_head", own.n_head)])?;
        if !own.n_embd.is_multiple_of(own.n_head) {
            return Err(Error::input("`n_head` must divide `n_embd`"));
        }
        let heads = Heads { query: own.n_head, kv: own.n_head, dim: own.n_embd / own.n_head };
        let gelu = Some(if own.activation_function == Activation::Gelu { Gelu::Erf } else { Gelu::Tanh });
        let kind = NormKind::LayerNorm { bias: own.bias };
        let norm = NormSpec::new("norm", kind, own.n_embd, own.layer_norm_epsilon as f32);
        let projections = Projections::new("self_attn", own.n_embd, heads, [own.bias; 4]);
        let attention =
            AttentionSpec::new(norm.named("input_layernorm"), projections, Mask::Causal { window: None });
        let mlp = MlpSpec::new(norm.named("post_attention_layernorm"), mlp_width, gelu, own.bias);
        let layers = vec![LayerSpec::transformer(attention, mlp); own.n_layer];
        Ok(DecoderSpec {
            learned_positions: true,
            ..DecoderSpec::new(vocab, layers, norm, own.n_positions, own.tie_word_embeddings)
        })
    }

    fn write_layers(&self, decoder: &DecoderSpec, config: &mut Value) {
        config["n_layer"] = decoder.layers.len().into();
        if let Some(fields) = config.as_object_mut() {
            fields.shift_remove("bias");
        }
    }

    fn stores_transposed(&self) -> bool {
        true
    }

    fn unpack(&self, stored: Stored, _: &DecoderSpec) -> Vec<(String, Stored)> {
        let name = stored.name.trim_start_matches("transformer.");
        let Some((layer, module, kind)) = parts(name, "h.") else { return vec![(name.into(), stored)] };
        match MODULES.iter().find(|(theirs, _)| *theirs == module) {
            // The causal mask.
            None if module == "attn" => Vec::new(),
            None => vec![(name.into(), stored)],
            Some((_, ours)) => {
                let prefix = layer.map(|layer| format!("layers.{layer}.")).unwrap_or_default();
                let whole = if layer.is_some() { stored.transposed() } else { stored.clone() };
                ours.iter()
                    .zip(whole.split(ours.len()))
                    .map(|(ours, part)| (format!("{prefix}{ours}.{kind}"), part))
                    .collect()
            }
        }
    }

    fn pack<'a>(&self, tensors: Vec<Pending<'a>>) -> Vec<Pending<'a>> {
        // Each stored tensor, whether it is in a layer, and its pieces, which come in their order.
        let mut groups: Vec<(String, bool, Vec<Pending>)> = Vec::new();
        for tensor in tensors {
            let (layer, module, kind) = parts(&tensor.name, "layers.").unwrap_or_default();
            let name =
                MODULES.iter().find(|(_, ours)| ours.contains(&module)).map_or(HEAD.into(), |(theirs, _)| {
                    format!(
                        "transformer.{}{theirs}.{kind}",
                        layer.map(|layer| format!("h.{layer}.")).unwrap_or_default()
                    )
                });
            match groups.iter_mut().find(|(known, ..)| *known == name) {
                Some((.., pieces)) => pieces.push(tensor),
                None => groups.push((name, layer.is_some(), vec![tensor])),
            }
        }
        let has_biases = groups.iter().any(|(name, ..)| name.ends_with(".bias"));
        let mut packed = Vec::new();
        for (name, in_layer, pieces) in groups {
            let mut shape = pieces[0].shape.clone();
            let dtype = pieces[0].dtype;
            shape[0] *= pieces.len();
            if !has_biases && (in_layer || shape.len() == 1) {
                let name = name.replace(".weight", ".bias");
                let size = shape[0];
                packed.push(Pending {
                    name,
                    shape: vec![size],
                    dtype,
                    produce: Box::new(move || Ok(Tensor::zeros(size, dtype, &Device::Cpu)?)),
                });
            }
            let transposed = in_layer && shape.len() == 2;
            let produce = Box::new(move || {
                let pieces = pieces.iter().map(|piece| Ok((piece.produce)()?.to_dtype(dtype)?));
                let joined = Tensor::cat(&pieces.collect::<Result<Vec<_>>>()?, 0)?;
                Ok(if transposed { joined.t()? } else { joined })
            });
            packed.push(Pending {
                name,
                shape: if transposed { vec![shape[1], shape[0]] } else { shape },
                dtype,
                produce,
            });
        }
        packed
    }
}
