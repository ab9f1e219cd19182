//! Builds a draft's `config.json`. The recipe's keys come first, then those of the `model.init` draft, or else the
//! target's sizes.

use std::rc::Rc;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::draft::{DraftSpec, EMBEDDING_SCALE, SOFTCAP};
use super::layers::DraftLayers;
use super::network::Network;
use crate::error::{Error, Result};
use crate::io::text::from_json;
use crate::models::checks::{check_implemented, check_positive, drop_nulls};
use crate::models::decoder::DecoderSpec;
use crate::models::loading::BaseModel;
use crate::models::spec::{BuildContext, ModelSpec};

/// The sizes of a draft's own layers.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Sizes {
    /// The MLP's inner size, by default the target's.
    #[schemars(range(min = 1))]
    pub intermediate_size: Option<usize>,
    /// The number of query heads, by default the target's.
    #[schemars(range(min = 1))]
    pub num_attention_heads: Option<usize>,
    /// The number of key-value heads, by default the target's.
    #[schemars(range(min = 1))]
    pub num_key_value_heads: Option<usize>,
    /// The size of each attention head, by default the target's.
    #[schemars(range(min = 2))]
    pub head_dim: Option<usize>,
}

pub const DFLASH: &str = "DFlashDraftModel";
pub const DSPARK: &str = "Qwen3DSparkModel";
pub const EAGLE_LITE: &str = "EagleLiteDraftModel";
pub const EAGLE3: &str = "LlamaForCausalLMEagle3";

/// The `kind` of draft that a `config.json` describes, if it reads a target's hidden states.
pub fn method_of(config: &Value) -> Option<&'static str> {
    let named = config["speculators_model_type"].as_str().or(config["architectures"][0].as_str());
    // EAGLE's authors publish theirs as Llamas of one layer.
    let is_eagle3 = config["draft_vocab_size"].is_u64() && config["num_hidden_layers"] == 1;
    if config["dflash_config"]["projector_type"] == "dspark" {
        return Some("dspark");
    }
    named.and_then(method_named).or(is_eagle3.then_some("eagle3"))
}

pub fn is_draft_config(config: &Value) -> bool {
    method_of(config).is_some()
}

fn method_named(architecture: &str) -> Option<&'static str> {
    match architecture {
        DFLASH | "dflash" => Some("dflash"),
        DSPARK | "DSparkDraftModel" | "DSparkSpeculator" | "dspark" => Some("dspark"),
        EAGLE_LITE => Some("eagle_lite"),
        _ if architecture.contains("Eagle3") || architecture == "eagle3" => Some("eagle3"),
        _ => None,
    }
}

/// Keys of other trainers and servers that change what a draft computes, with the only values that are implemented.
fn implemented() -> Value {
    json!({
        "attention_bias": false, "bias": false, "qkv_bias": false, "mlp_bias": false, "logit_scale": 1,
        "is_neox_style": true, "rope_is_neox_style": true, "use_gemma_norm": false,
        "use_aux_hidden_state": true,  "use_aux_norm": false, "use_swa": false,
        "shift_label": false, "pure_draft_prefix_len": 0,
        "attention_sink_bias": false, "add_swa_attention_sink_bias": false, "has_own_lm_head": false,
        "conv_kernel_size": 0, "selector_rank": 0, "output_multiplier": 1, "attention_mode": "gqa", "use_hc": false,
        "attention_value_scale": null, "attention_modes": null, "corrector": null,
    })
}

/// Keys that describe the layers, and are inherited from the `model.init` draft.
const LAYER_KEYS: [&str; 16] = [
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "rms_norm_eps",
    "max_position_embeddings",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "partial_rotary_factor",
    "layer_types",
];

/// `count` distinct, evenly spaced layers. The last layer is avoided, since SGLang cannot pass its output to a draft.
fn spread(count: usize, depth: usize) -> Vec<usize> {
    let highest = depth.saturating_sub(2).max(count - 1);
    (0..count).map(|index| (index * highest).div_ceil((count - 1).max(1))).collect()
}

pub struct Settings<'a> {
    context: &'a BuildContext<'a>,
    pub target: &'a Arc<BaseModel>,
    /// The config of the `model.init` draft, or null.
    pub init_config: &'a Value,
    pub config: Value,
}

impl<'a> Settings<'a> {
    pub fn new(context: &'a BuildContext, architecture: &str, family: &str, sizes: &Sizes) -> Result<Self> {
        let target = context.target.ok_or_else(|| {
            Error::input("this model is a draft that reads a target's hidden states, but there is no target")
                .hint(
                    "add a [target] with its `source`; in `generate` and `eval`, pass the draft to `--draft`",
                )
                .key("model.kind")
        })?;
        context.refuse_pruning("a draft that reads the target's hidden states")?;
        let init_config = context.init_config(|config| method_of(config) == method_named(architecture));
        let decoder = &target.decoder;
        let attentions = || decoder.layers.iter().filter_map(|layer| layer.attention());
        let heads = attentions().next().map(|attention| attention.projections.heads);
        // A draft attends to the whole context, so it takes the RoPE of a full-attention layer.
        let rope = attentions()
            .min_by_key(|attention| attention.window().is_some())
            .and_then(|own| own.rope.as_ref());
        let mut config = match init_config.get("transformer_layer_config").unwrap_or(init_config) {
            Value::Null => json!({
                "model_type": family, "vocab_size": decoder.vocab_size, "hidden_size": decoder.hidden_size,
                "intermediate_size": decoder.layers[0].intermediate_size(),
                "num_attention_heads": heads.map(|heads| heads.query), "num_key_value_heads": heads.map(|heads| heads.kv),
                "head_dim": heads.map(|heads| heads.dim), "hidden_act": "silu",
                "max_position_embeddings": decoder.max_positions,
                "rms_norm_eps": decoder.norm.eps.to_string().parse::<f64>().ok(),
                "rope_parameters": rope.map(|rope| rope.whole_parameters()),
            }),
            layers => {
                let slides = layers["layer_types"]
                    .as_array()
                    .is_some_and(|types| types.contains(&json!("sliding_attention")));
                let keys = LAYER_KEYS.into_iter().chain(slides.then_some("sliding_window"));
                keys.filter_map(|key| Some((key, layers.get(key)?.clone()))).collect()
            }
        };
        for (key, size) in json!(sizes).as_object().into_iter().flatten().filter(|(_, size)| !size.is_null())
        {
            config[key] = size.clone();
        }
        config["architectures"] = json!([architecture]);
        config["tie_word_embeddings"] = false.into();
        let settings = Self { context, target, init_config, config };
        settings.require(&implemented())?;
        settings.check_init_sizes().map_err(|error| settings.blame_init(error))?;
        Ok(settings)
    }

    fn blame_init(&self, error: Error) -> Error {
        error.within("the draft's config.json").key("model.init")
    }

    fn tables(&self) -> [&'a Value; 5] {
        let nested = |name: &str| &self.init_config[name];
        let own = nested("eagle_lite_config");
        [
            nested("dflash_config"),
            nested("eagle_config"),
            own,
            self.init_config,
            nested("transformer_layer_config"),
        ]
    }

    /// Refuses a `model.init` draft that has other values for these keys.
    pub fn require(&self, implemented: &Value) -> Result<()> {
        let checked = self.tables().into_iter().try_for_each(|table| check_implemented(table, implemented));
        checked.map_err(|error| self.blame_init(error.hint("use a draft without that setting")))
    }

    fn check_init_sizes(&self) -> Result<()> {
        let DecoderSpec { vocab_size: vocab, hidden_size: width, layers, .. } = &self.target.decoder;
        let sizes = [
            ("hidden_size", *width),
            ("target_hidden_size", *width),
            ("vocab_size", *vocab),
            ("num_target_layers", layers.len()),
        ];
        for (key, size) in sizes {
            if let Some(other) = self
                .tables()
                .iter()
                .find_map(|table| table[key].as_u64())
                .filter(|&other| other != size as u64)
            {
                return Err(Error::input(format!(
                    "`{key}` is {other}, but for {} it must be {size}",
                    self.target.files.name
                ))
                .hint("use the target that the draft was trained for"));
            }
        }
        Ok(())
    }

    /// A setting of the `model.init` draft, from whichever table of its config has it.
    pub fn inherited<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let found = self.tables().into_iter().map(|table| &table[key]).find(|value| !value.is_null());
        found.map(from_json).transpose().map_err(|error| self.blame_init(error.within(key)))
    }

    /// The target layers to read: those `chosen` in the recipe, or else those `inherited`, or else the `default`.
    /// `shifted` is the key of configs that count the embedding as layer 0. The draft needs at least `fewest` layers.
    pub fn layers(
        &self,
        chosen: &Option<Vec<usize>>,
        inherited: Option<Vec<usize>>,
        shifted: &str,
        default: Vec<f64>,
        fewest: usize,
    ) -> Result<Vec<usize>> {
        let depth = self.target.decoder.layers.len();
        let shifted = self.inherited::<Vec<usize>>(shifted)?;
        let shifted = shifted.map(|layers| layers.into_iter().map(|layer| layer.wrapping_sub(1)).collect());
        let default = || {
            let layers = Vec::from_iter(default.iter().map(|&layer| (layer as usize).min(depth - 1)));
            if layers.is_sorted_by(|a, b| a < b)
                || depth < fewest
                || self.context.is_as_released("model.target_layers")
            {
                return layers;
            }
            spread(layers.len().min(depth), depth)
        };
        let otherwise = inherited.or(shifted).unwrap_or_else(default);
        let chosen = chosen.clone().filter(|chosen| *chosen != otherwise);
        let layers = chosen.clone().unwrap_or(otherwise);
        let key = if chosen.is_some() { "model.target_layers" } else { "model.init" };
        if layers.is_empty() || layers.iter().any(|&layer| layer >= depth) {
            return Err(Error::input(format!(
                "the draft reads the layers {layers:?}, but the target does not have all of them"
            ))
            .hint(format!("its {depth} layers are numbered 0 to {}", depth - 1))
            .key(key));
        } else if chosen.is_some() && !layers.is_sorted() {
            return Err(Error::input("the target layers are out of order")
                .hint("list them in increasing order, which is how servers read them")
                .key(key));
        } else if chosen.is_some() && layers.contains(&(depth - 1)) {
            self.context
                .store
                .monitor
                .warn("SGLang and llama.cpp cannot pass the output of the target's last layer to a draft, so they will not load this one");
        }
        Ok(layers)
    }

    /// For a draft that shares the target's embedding and LM head. A new draft takes the target's logit soft cap, but
    /// not its embedding scale, as in vLLM. A `model.init` draft keeps its own values, and takes both from the target
    /// if it has none.
    pub fn share_target_embedding_and_head(&mut self) -> Result<()> {
        let DecoderSpec { embedding_scale, logit_softcap, .. } = self.target.decoder;
        let default = if self.init_config.is_null() { 1.0 } else { embedding_scale };
        let scale = self.inherited(EMBEDDING_SCALE)?.or((embedding_scale != 1.0).then_some(default));
        for (key, value) in [(EMBEDDING_SCALE, scale), (SOFTCAP, self.inherited(SOFTCAP)?.or(logit_softcap))]
        {
            check_positive(key, value.unwrap_or(1.0)).map_err(|error| self.blame_init(error))?;
            self.config[key] = json!(value);
        }
        Ok(())
    }

    pub fn vocabulary_size(&self) -> usize {
        self.context.vocabulary_size.unwrap_or(self.target.decoder.vocab_size)
    }

    /// Builds the spec of a draft with `depth` layers.
    pub fn finish(mut self, depth: usize, network: impl Network + 'static) -> Result<Box<dyn ModelSpec>> {
        let config = &mut self.config;
        config["num_hidden_layers"] = depth.into();
        if config["sliding_window"].is_null() {
            config["layer_types"] = Value::Null;
        }
        let mut layers = DraftLayers::parse(config).map_err(|error| error.key("model"))?;
        network.adapt(&mut layers);
        // Write both the old and the new RoPE keys, since a loader silently uses its default if the one that it knows
        // is absent.
        let rope = &layers.rope.parameters;
        config["rope_theta"] = rope["rope_theta"].clone();
        config["rope_scaling"] = json!((rope["rope_type"] != "default").then_some(rope));
        config["rope_parameters"] = rope.clone();
        // Some trainers write their training length here, and a server's draft would fail beyond it.
        if config["rope_scaling"].is_null() {
            layers.max_positions = layers.max_positions.max(self.target.decoder.max_positions);
            config["max_position_embeddings"] = layers.max_positions.into();
        }
        drop_nulls(config);
        let Self { config: architecture, target, context, .. } = self;
        Ok(Box::new(DraftSpec {
            network: Rc::new(network),
            target: target.clone(),
            architecture,
            layers,
            seed: context.seed,
        }))
    }
}
