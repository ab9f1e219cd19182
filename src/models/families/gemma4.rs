//! Gemma 4: Gemma 3's layers, with wider heads in the full ones. The small models share keys and values among
//! layers and embed each token once more for every layer, and one model has experts beside its MLPs.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::family::{Family, renamed, stored_name};
use super::gemma3::Gemma;
use super::layer_types::LayerType;
use super::text::{Sizes, keep_text, parse_text, text_tensor};
use crate::error::{Error, Result};
use crate::io::text::from_json;
use crate::io::weights::{Pending, Stored};
use crate::models::checks::{check_experts, check_heads, check_implemented, check_sizes};
use crate::models::decoder::{DecoderSpec, EMBEDDING, in_layer};
use crate::nn::{
    AttentionSpec, KvSource, LayerSpec, LinearSpec, MlpSpec, MoeSpec, NormKind, NormSpec, PerLayerInputSpec,
    Rope, RouterSpec, SharedExpertSpec, SublayerSpec,
};
use crate::ops::{Heads, ParamSpec, Role};

/// Checkpoints store these for all layers in one tensor, concatenated along this axis. Here each layer has its own
/// slice.
const PER_LAYER: [(&str, usize); 2] =
    [("embed_tokens_per_layer.weight", 1), ("per_layer_model_projection.weight", 0)];

#[derive(Deserialize)]
struct Config {
    global_head_dim: usize,
    num_global_key_value_heads: Option<usize>,
    /// By the layer's number. Newer configs have it in place of those two keys.
    per_layer_config: Option<BTreeMap<String, LayerConfig>>,
    attention_k_eq_v: bool,
    num_kv_shared_layers: usize,
    use_double_wide_mlp: bool,
    hidden_size_per_layer_input: Option<usize>,
    vocab_size_per_layer_input: Option<usize>,
    enable_moe_block: bool,
    num_experts: Option<usize>,
    top_k_experts: Option<usize>,
    moe_intermediate_size: Option<usize>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerConfig {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

impl Config {
    fn heads(&self, usual: Heads, layer: usize, is_full: bool) -> Result<Heads> {
        let own = match &self.per_layer_config {
            Some(all) => {
                all.iter().find(|(key, _)| key.parse() == Ok(layer)).map(|(_, own)| *own).unwrap_or_default()
            }
            None if is_full => LayerConfig {
                head_dim: Some(self.global_head_dim),
                num_key_value_heads: self.num_global_key_value_heads.filter(|_| self.attention_k_eq_v),
            },
            None => LayerConfig::default(),
        };
        let heads = Heads {
            kv: own.num_key_value_heads.unwrap_or(usual.kv),
            dim: own.head_dim.unwrap_or(usual.dim),
            ..usual
        };
        check_heads(heads).map(|()| heads).map_err(|error| error.within(format!("layer {layer}")))
    }

    /// The dense MLP, or an MoE block with that MLP as its shared expert.
    fn feedforward(&self, dense: MlpSpec) -> Result<SublayerSpec> {
        if !self.enable_moe_block {
            return Ok(SublayerSpec::Mlp(dense));
        }
        let [experts, top_k, size] =
            [self.num_experts, self.top_k_experts, self.moe_intermediate_size].map(Option::unwrap_or_default);
        check_experts(experts, ("top_k_experts", top_k), size)?;
        let norm = dense.norm.clone();
        let linear = LinearSpec::new("router.proj", norm.size, experts, false);
        Ok(SublayerSpec::Moe(MoeSpec {
            norm: norm.named("pre_feedforward_layernorm_2"),
            experts_norm: Some(norm.named("post_feedforward_layernorm_2")),
            post_norm: dense.post_norm.clone(),
            router: RouterSpec { linear, top_k, renormalise: true, scaled: Some("router") },
            module: "experts",
            intermediate_size: size,
            activation: dense.activation,
            shared: Some(SharedExpertSpec {
                mlp: MlpSpec { post_norm: Some(norm.named("post_feedforward_layernorm_1")), ..dense },
                gate: None,
            }),
        }))
    }

    fn per_layer_input(
        &self,
        gemma: &Gemma,
        vocab_size: usize,
        norm: &NormSpec,
    ) -> Result<Option<SublayerSpec>> {
        let Some(size) = self.hidden_size_per_layer_input.filter(|&size| size > 0) else { return Ok(None) };
        let rows = self.vocab_size_per_layer_input.unwrap_or_default();
        check_sizes(&[("hidden_size_per_layer_input", size), ("vocab_size_per_layer_input", rows)], &[])?;
        if rows < vocab_size {
            return Err(Error::input("a `vocab_size_per_layer_input` below `vocab_size` is not implemented"));
        }
        Ok(Some(SublayerSpec::PerLayerInput(PerLayerInputSpec {
            table: ParamSpec::new(PER_LAYER[0].0, &[rows, size], Role::Table),
            projection: LinearSpec::new("per_layer_model_projection", norm.size, size, false),
            embedding: EMBEDDING,
            projection_norm: norm.resized("per_layer_projection_norm", size),
            gate: LinearSpec::new("per_layer_input_gate", norm.size, size, false),
            activation: gemma.activation()?,
            output: LinearSpec::new("per_layer_projection", size, norm.size, false),
            post_norm: norm.named("post_per_layer_input_norm"),
        })))
    }
}

fn parse(config: &Value) -> Result<DecoderSpec> {
    check_implemented(config, &json!({ "use_bidirectional_attention": "vision", "rope_scaling": null }))?;
    let sizes = Sizes::parse(config)?;
    let gemma = Gemma::parse(config)?;
    let own = from_json::<Config>(config)?;
    let depth = sizes.num_hidden_layers;
    let norm = sizes.norm(NormKind::RmsNorm);
    let mut windows = gemma.windows(depth, 6)?;
    // Whatever the config says, `transformers` makes the last layer a full one.
    windows[depth - 1] = None;
    let per_layer_input = own.per_layer_input(&gemma, sizes.vocab_size, &norm)?;
    // The heads and the RoPE of the sliding layers, and of the full ones.
    let mut kinds: [Option<(Heads, Arc<Rope>)>; 2] = [None, None];
    let mut layers = Vec::new();
    for (index, window) in windows.into_iter().enumerate() {
        let is_full = window.is_none();
        let shares = own.num_kv_shared_layers >= depth - index;
        let heads = own.heads(sizes.heads(), index, is_full)?;
        let kind = if is_full { "full_attention" } else { "sliding_attention" };
        let rope = match &kinds[usize::from(is_full)] {
            Some((earlier, rope)) if *earlier == heads => rope.clone(),
            Some(_) => {
                return Err(Error::input(format!(
                    "`per_layer_config` gives the `{kind}` layers different heads"
                )));
            }
            None => {
                let table = json!({ "rope_parameters": config["rope_parameters"][kind] });
                Arc::new(Rope::parse(&table, heads.dim, sizes.max_position_embeddings)?)
            }
        };
        let projected =
            if is_full && own.attention_k_eq_v { KvSource::KeysAsValues } else { KvSource::Projected };
        let attention = AttentionSpec {
            norms_values: true,
            scale: Some(1.0),
            kv_source: if shares { KvSource::Shared } else { projected },
            kv_group: (own.num_kv_shared_layers > 0).then_some(usize::from(is_full)),
            ..Gemma::attention(&sizes, heads, &norm, window, &rope)
        };
        kinds[usize::from(is_full)] = Some((heads, rope));
        let size = if shares && own.use_double_wide_mlp {
            2 * gemma.intermediate_size
        } else {
            gemma.intermediate_size
        };
        let mut sublayers =
            vec![SublayerSpec::Attention(attention), own.feedforward(gemma.mlp(&norm, size)?)?];
        sublayers.extend(per_layer_input.clone().into_iter().chain([SublayerSpec::Scalar("layer_scalar")]));
        layers.push(LayerSpec(sublayers));
    }
    if let Some(layer) = first_without_kv_source(&layers) {
        return Err(Error::input(format!(
            "`num_kv_shared_layers` is too large: layer {layer} has no earlier layer of its type to share keys and values with"
        )));
    }
    Ok(gemma.decoder(&sizes, layers, norm))
}

fn shares(layer: &LayerSpec) -> bool {
    layer.attention().is_some_and(|own| own.kv_source == KvSource::Shared)
}

/// The first layer that shares keys and values, although no layer of its type computes any.
fn first_without_kv_source(layers: &[LayerSpec]) -> Option<usize> {
    let has_provider = |layer: &LayerSpec| {
        layers.iter().any(|other| !shares(other) && LayerType::of(other) == LayerType::of(layer))
    };
    layers.iter().position(|layer| shares(layer) && !has_provider(layer))
}

fn is_unified(config: &Value) -> bool {
    config["model_type"].as_str().is_some_and(|name| name.contains("_unified"))
}

pub struct Gemma4;

impl Family for Gemma4 {
    fn model_types(&self) -> &'static [&'static str] {
        &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"]
    }

    fn decoder(&self, config: &Value) -> Result<DecoderSpec> {
        let (context, window, per_layer) =
            if is_unified(config) { (262_144, 1024, 0) } else { (131_072, 512, 256) };
        let defaults = json!({
            "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
            "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
            "max_position_embeddings": context, "sliding_window": window, "attention_k_eq_v": false,
            "num_kv_shared_layers": 0, "use_double_wide_mlp": false, "enable_moe_block": false,
            "hidden_size_per_layer_input": per_layer, "vocab_size_per_layer_input": 262_144,
        });
        parse_text(config, defaults, |text| {
            let mut text = text.clone();
            if is_unified(config) {
                check_implemented(
                    &text,
                    &json!({ "hidden_size_per_layer_input": 0, "enable_moe_block": false }),
                )?;
            }
            if text["rope_parameters"].is_null() {
                text["rope_parameters"] = json!({
                    "sliding_attention": { "rope_theta": 1e4 },
                    "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 },
                });
            }
            parse(&text)
        })
    }

    fn check_kept(&self, source: &DecoderSpec, kept: &[usize]) -> Result<()> {
        let of_type = |kind| {
            Vec::from_iter(
                (0..source.layers.len()).filter(|&layer| LayerType::of(&source.layers[layer]) == kind),
            )
        };
        let layers = source.keep(kept).layers;
        if let Some(layer) = first_without_kv_source(&layers) {
            let mut providers = of_type(LayerType::of(&layers[layer]));
            providers.retain(|&other| !shares(&source.layers[other]));
            return Err(Error::input(format!("layer {} reads the keys and values of a layer that is not kept", kept[layer]))
                .hint(format!("list the layers in `keep_layers`, with one of {providers:?}; it was trained to read the last of those")));
        } else if layers.last().map(LayerType::of) != Some(LayerType::Full) {
            return Err(Error::input(
                "a Gemma 4 model must end with a full-attention layer, or other programs cannot load it",
            )
            .hint(format!("end `keep_layers` with one of {:?}", of_type(LayerType::Full))));
        }
        Ok(())
    }

    fn write_layers(&self, decoder: &DecoderSpec, config: &mut Value) {
        let class = if is_unified(config) { "Gemma4UnifiedForCausalLM" } else { "Gemma4ForCausalLM" };
        keep_text(config, class);
        LayerType::write(&decoder.layers, config);
        config["num_kv_shared_layers"] = decoder.layers.iter().filter(|layer| shares(layer)).count().into();
        if !config["per_layer_config"].is_null() {
            let usual = json!({ "head_dim": config["head_dim"], "num_key_value_heads": config["num_key_value_heads"] });
            let each =
                decoder.layers.iter().filter_map(LayerSpec::attention).map(|own| own.projections.heads);
            let each = each.map(|heads| json!({ "head_dim": heads.dim, "num_key_value_heads": heads.kv }));
            config["per_layer_config"] = each
                .enumerate()
                .filter(|(_, own)| *own != usual)
                .map(|(index, own)| (index.to_string(), own))
                .collect();
        }
    }

    fn module_name(&self, stored: &str, config: &Value) -> String {
        super::text::module_beside_towers(stored, config)
    }

    fn unpack(&self, stored: Stored, decoder: &DecoderSpec) -> Vec<(String, Stored)> {
        let Some((name, stored)) = text_tensor(stored) else { return Vec::new() };
        let axis =
            PER_LAYER.iter().find(|(own, _)| *own == name && stored.shape.len() == 2).map(|(_, axis)| *axis);
        if let Some((axis, input)) = axis.zip(decoder.layers[0].per_layer_input()) {
            let transposed = |stored: &Stored| if axis == 1 { stored.transposed() } else { stored.clone() };
            let parts = transposed(&stored).split(stored.shape[axis] / input.projection_norm.size);
            return parts
                .iter()
                .enumerate()
                .map(|(layer, part)| (format!("layers.{layer}.{name}"), transposed(part)))
                .collect();
        }
        // Published checkpoints have these in the layers that share keys and values too, where nothing reads them.
        let is_unused = in_layer(&name).is_some_and(|(layer, rest)| {
            decoder.layers.get(layer).is_some_and(shares)
                && ["self_attn.k_", "self_attn.v_"].iter().any(|start| rest.starts_with(start))
        });
        if is_unused { Vec::new() } else { vec![(name, stored)] }
    }

    fn pack<'a>(&self, mut tensors: Vec<Pending<'a>>) -> Vec<Pending<'a>> {
        for (name, axis) in PER_LAYER {
            let parts = Vec::from_iter(tensors.extract_if(.., |tensor| tensor.name.ends_with(name)));
            if !parts.is_empty() {
                tensors.push(Pending::join(name.into(), parts, axis));
            }
        }
        renamed(tensors, stored_name)
    }
}
