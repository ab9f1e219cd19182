//! A draft's `config.json`: the recipe's keys, over those of the draft that it starts from, or else
//! over the target's sizes.

use std::rc::Rc;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Design, Network, dflash, eagle_lite};
use crate::error::{Error, Result};
use crate::model::decoder::DecoderConfig;
use crate::model::{Blueprint, ModelKind, Pruning, Repository, Surroundings};
use crate::ops::{ParamSpec, Role};
use crate::store::text::from_json;

/// The sizes of a draft's own layers.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Sizes {
    /// The MLP's width, by default the target's.
    #[schemars(range(min = 1))]
    pub intermediate_size: Option<usize>,
    /// The query heads, by default as the target's.
    #[schemars(range(min = 1))]
    pub num_attention_heads: Option<usize>,
    /// The key heads, by default as the target's.
    #[schemars(range(min = 1))]
    pub num_key_value_heads: Option<usize>,
    /// A head's size, by default the target's.
    #[schemars(range(min = 2))]
    pub head_dim: Option<usize>,
}

/// The kind of draft that a `config.json` describes, if it reads a target's states.
pub fn kind_of(config: &Value) -> Option<ModelKind> {
    let name = config["speculators_model_type"].as_str().or(config["architectures"][0].as_str())?;
    match name {
        dflash::ARCHITECTURE | "dflash" => Some(ModelKind::Dflash(Default::default())),
        eagle_lite::ARCHITECTURE => Some(ModelKind::EagleLite(Default::default())),
        _ if name.contains("Eagle3") || name == "eagle3" => Some(ModelKind::Eagle3(Default::default())),
        _ => None,
    }
}

/// Keys of other trainers and servers that change what a draft computes, with the only values that are implemented.
fn neutral() -> Value {
    json!({
        "attention_bias": false, "bias": false, "qkv_bias": false, "mlp_bias": false, "logit_scale": 1,
        "is_neox_style": true, "rope_is_neox_style": true, "use_gemma_norm": false, "is_causal": false, "causal": false,
        "use_aux_hidden_state": true,  "use_aux_norm": false, "use_swa": false,
        "sample_from_anchor": false, "shift_label": false, "projector_type": null, "pure_draft_prefix_len": 0,
        "attention_sink_bias": false, "add_swa_attention_sink_bias": false, "has_own_lm_head": false,
        "conv_kernel_size": 0, "selector_rank": 0, "output_multiplier": 1, "attention_mode": "gqa", "use_hc": false,
        "final_logit_softcapping": null, "attention_value_scale": null, "attention_modes": null, "corrector": null,
    })
}

/// Keys that describe the layers, and are kept from a draft that this one starts from.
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

pub struct Settings<'a> {
    surroundings: &'a Surroundings<'a>,
    pub target: &'a Arc<Repository>,
    /// The config of the draft that it starts from, or null.
    pub earlier: &'a Value,
    /// What will be exported.
    pub config: Value,
}

impl<'a> Settings<'a> {
    pub fn new(
        surroundings: &'a Surroundings,
        architecture: &str,
        family: &str,
        sizes: &Sizes,
    ) -> Result<Self> {
        let target = surroundings.target.ok_or_else(|| {
            Error::input("this model is a draft that reads a target's states, and there is no target")
                .hint("add a [target] with its `source`; in `generate`, give the draft to `--draft`")
                .key("model.kind")
        })?;
        surroundings.refuse_pruning("a draft that reads the target's states")?;
        let same = |config: &&Value| {
            let kinds = [kind_of(config), kind_of(&json!({ "architectures": [architecture] }))];
            matches!(&kinds, [Some(a), Some(b)] if std::mem::discriminant(a) == std::mem::discriminant(b))
        };
        let earlier = surroundings.earlier().filter(same).unwrap_or(&Value::Null);
        let DecoderConfig { vocab, width, mlp_width, style, rope, max_positions, .. } = &target.decoder;
        let mut config = match earlier.get("transformer_layer_config").unwrap_or(earlier) {
            Value::Null => json!({
                "model_type": family, "vocab_size": vocab, "hidden_size": width, "intermediate_size": mlp_width,
                "num_attention_heads": style.heads.query, "num_key_value_heads": style.heads.kv,
                "head_dim": style.heads.dim, "hidden_act": "silu", "max_position_embeddings": max_positions,
                "rms_norm_eps": style.eps.to_string().parse::<f64>().ok(),
                "rope_parameters": rope.as_ref().map(|rope| &rope.parameters),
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
        let settings = Self { surroundings, target, earlier, config };
        settings.check_earlier().map_err(|error| settings.blame_earlier(error))?;
        Ok(settings)
    }

    fn blame_earlier(&self, error: Error) -> Error {
        error.within("the draft's config.json").key("model.init")
    }

    fn tables(&self) -> [&'a Value; 5] {
        let nested = |name: &str| &self.earlier[name];
        let own = nested("eagle_lite_config");
        [
            nested("dflash_config"),
            nested("eagle_config"),
            own,
            self.earlier,
            nested("transformer_layer_config"),
        ]
    }

    fn check_earlier(&self) -> Result<()> {
        for (key, only) in neutral().as_object().into_iter().flatten() {
            let differs = |value: &&Value| {
                !value.is_null() && *value != only && value.as_f64() != only.as_f64().or(Some(f64::NAN))
            };
            if let Some(value) = self.tables().iter().map(|table| &table[key]).find(differs) {
                return Err(Error::input(format!("`{key}` = {value} is not implemented"))
                    .hint("use a draft without that setting"));
            }
        }
        let DecoderConfig { vocab, width, windows, .. } = &self.target.decoder;
        let sizes = [
            ("hidden_size", *width),
            ("target_hidden_size", *width),
            ("vocab_size", *vocab),
            ("num_target_layers", windows.len()),
        ];
        for (key, size) in sizes {
            if let Some(other) = self
                .tables()
                .iter()
                .find_map(|table| table[key].as_u64())
                .filter(|&other| other != size as u64)
            {
                return Err(Error::input(format!(
                    "`{key}` is {other}, and for {} it must be {size}",
                    self.target.short_name()
                ))
                .hint("use the target that the draft was trained for"));
            }
        }
        Ok(())
    }

    /// A setting of the draft that it starts from, wherever its config keeps it.
    pub fn inherited<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let found = self.tables().into_iter().map(|table| &table[key]).find(|value| !value.is_null());
        found.map(from_json).transpose().map_err(|error| self.blame_earlier(error.within(key)))
    }

    /// The target layers to read: the recipe's, or those `inherited`, or the `usual` ones. Some configs
    /// count from the embedding, and so are `shifted` by one.
    pub fn layers(
        &self,
        chosen: &Option<Vec<usize>>,
        inherited: Option<Vec<usize>>,
        shifted: &str,
        usual: Vec<f64>,
    ) -> Result<Vec<usize>> {
        let depth = self.target.decoder.windows.len();
        let shifted = self.inherited::<Vec<usize>>(shifted)?;
        let shifted = shifted.map(|layers| layers.into_iter().map(|layer| layer.wrapping_sub(1)).collect());
        let usual = || usual.iter().map(|&layer| (layer as usize).min(depth - 1)).collect();
        let layers = chosen.clone().or(inherited).or(shifted).unwrap_or_else(usual);
        let key = if chosen.is_some() { "model.target_layers" } else { "model.init" };
        if layers.is_empty() || layers.iter().any(|&layer| layer >= depth) {
            return Err(Error::input(format!(
                "the draft reads the layers {layers:?}, which the target does not all have"
            ))
            .hint(format!("its {depth} layers are numbered 0 to {}", depth - 1))
            .key(key));
        } else if chosen.is_some() && !layers.is_sorted() {
            return Err(Error::input("the target layers are out of order")
                .hint("list them in rising order, which is how servers read them")
                .key(key));
        } else if chosen.is_some() && layers.contains(&(depth - 1)) {
            self.surroundings
                .store
                .monitor
                .warn("SGLang cannot give a draft the output of the target's last layer");
        }
        Ok(layers)
    }

    pub fn vocabulary_size(&self) -> usize {
        self.surroundings.vocabulary_size.unwrap_or(self.target.decoder.vocab)
    }

    /// Gives the draft `depth` layers, which slide only where they did in the draft that it starts from.
    pub fn finish(mut self, depth: usize, network: impl Network + 'static) -> Result<Box<dyn Blueprint>> {
        let config = &mut self.config;
        config["num_hidden_layers"] = depth.into();
        if config["sliding_window"].is_null() {
            config["layer_types"] = Value::Null;
        }
        let head_norms = config["model_type"] == "qwen3";
        let mut read = config.clone();
        read["use_sliding_window"] = (!config["sliding_window"].is_null()).into();
        (read["model_type"], read["architectures"]) = ("qwen3".into(), Value::Null);
        if read["head_dim"].is_null() && !head_norms {
            let [width, heads] =
                ["hidden_size", "num_attention_heads"].map(|key| config[key].as_u64().unwrap_or(0));
            read["head_dim"] = width.checked_div(heads).into();
        }
        let mut sizes = DecoderConfig {
            qk_norm: head_norms,
            ..DecoderConfig::parse(&read).map_err(|error| error.key("model"))?
        };
        // Loaders fall back in silence when the spelling that they know is absent.
        if let Some(rope) = &sizes.rope {
            config["rope_theta"] = rope.parameters["rope_theta"].clone();
            config["rope_scaling"] =
                json!((rope.parameters["rope_type"] != "default").then_some(&rope.parameters));
            config["rope_parameters"] = rope.parameters.clone();
            // Some trainers write the length that they trained at, past which a server's draft fails.
            if config["rope_scaling"].is_null() {
                sizes.max_positions = sizes.max_positions.max(self.target.decoder.max_positions);
                config["max_position_embeddings"] = sizes.max_positions.into();
            }
        }
        config.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let Self { config, target, surroundings, .. } = self;
        let (network, pruning) = (Rc::new(network), Pruning::Listed(Vec::new()));
        Ok(Box::new(Design {
            network,
            target: target.clone(),
            config,
            sizes,
            pruning,
            seed: surroundings.seed,
        }))
    }
}

/// The tensors of a draft's layers and of its final norm, after `first`.
pub fn specs(first: impl IntoIterator<Item = ParamSpec>, sizes: &DecoderConfig) -> Vec<ParamSpec> {
    first.into_iter().chain(sizes.specs().into_iter().filter(|spec| spec.role != Role::Table)).collect()
}
