//! `kind = "llama"`: a Llama from random weights.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::scratch;
use crate::error::{Error, Result};
use crate::models::loading::Init;
use crate::models::spec::{BuildContext, ModelSpec};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct LlamaConfig {
    /// The vocabulary size, by default the target's or the tokenizer's.
    #[schemars(range(min = 1))]
    pub vocab_size: Option<usize>,
    /// The hidden size. Required unless `init` gives it.
    #[schemars(range(min = 1))]
    pub hidden_size: Option<usize>,
    /// The MLP's inner size. Required unless `init` gives it.
    #[schemars(range(min = 1))]
    pub intermediate_size: Option<usize>,
    /// The number of layers. Required unless `init` gives it.
    #[schemars(range(min = 1))]
    pub num_hidden_layers: Option<usize>,
    /// The number of query heads. Required unless `init` gives it.
    #[schemars(range(min = 1))]
    pub num_attention_heads: Option<usize>,
    /// The number of key-value heads, by default `num_attention_heads`.
    #[schemars(range(min = 1))]
    pub num_key_value_heads: Option<usize>,
    /// The size of each attention head, by default `hidden_size / num_attention_heads`.
    #[schemars(range(min = 2))]
    pub head_dim: Option<usize>,
    /// The context length, by default 2048.
    #[schemars(range(min = 2))]
    pub max_position_embeddings: Option<usize>,
    /// The base of the RoPE frequencies, by default 10000.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub rope_theta: Option<f64>,
    /// The epsilon of the RMS norms, by default 1e-6.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub rms_norm_eps: Option<f64>,
    /// Whether the LM head shares the embedding's weights. By default it does not.
    pub tie_word_embeddings: Option<bool>,
    /// Whether the layers' projections have biases. By default they do not.
    pub bias: Option<bool>,
    /// The dropout rate on the embeddings, the attention weights, and the output of each attention and MLP.
    #[serde(default)]
    #[schemars(extend("minimum" = 0, "exclusiveMaximum" = 1))]
    pub dropout: f64,
    /// The standard deviation of the initial weight matrices.
    #[serde(default = "scratch::deviation")]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub initializer_range: f64,
}

impl LlamaConfig {
    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        let is_llama = |config: &Value| config["model_type"] == "llama" || config["model_type"] == "mistral";
        let mut init_config = context.init_config(is_llama).clone();
        let table = if init_config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
        let mut scaling = init_config[table].clone();
        if let Some(base) = scaling.as_object_mut().and_then(|fields| fields.shift_remove("rope_theta")) {
            init_config["rope_theta"] = base;
        }
        if let Some(bias) = init_config.get("attention_bias") {
            init_config["bias"] = bias.clone();
        }
        let defaults = json!({
            "hidden_size": null, "intermediate_size": null, "num_hidden_layers": null, "num_attention_heads": null,
            "max_position_embeddings": 2048, "rope_theta": 10_000.0, "rms_norm_eps": 1e-6,
            "tie_word_embeddings": false, "bias": false,
        });
        let mut config = scratch::merge_config(json!(self), &init_config, defaults, context);
        let width = scratch::size(&config, "hidden_size")?;
        scratch::size(&config, "intermediate_size")?;
        scratch::size(&config, "num_hidden_layers")?;
        let heads = scratch::size(&config, "num_attention_heads")?;
        // `transformers` refuses such a config, whatever its `head_dim`.
        if !width.is_multiple_of(heads) {
            return Err(Error::input("`num_attention_heads` must divide `hidden_size`")
                .key("model.num_attention_heads"));
        }
        let derived = json!({ "num_key_value_heads": heads, "head_dim": width / heads });
        let resolved = scratch::inherit_derived_sizes(&mut config, &init_config, derived, context);
        let is_scaled = ["rope_type", "type"]
            .iter()
            .any(|key| scaling[key].as_str().is_some_and(|kind| kind != "default"));
        if is_scaled && !context.is_as_released("model.init_mismatch") {
            config["rope_scaling"] = scaling;
        }
        config["model_type"] = "llama".into();
        config["architectures"] = json!(["LlamaForCausalLM"]);
        config["attention_bias"] = config["bias"].clone();
        config["mlp_bias"] = config["bias"].take();
        let deviation = self.initializer_range;
        scratch::spec(
            config,
            Init { seed: context.seed, deviation, residual_deviation: deviation },
            resolved,
            context,
        )
    }
}
