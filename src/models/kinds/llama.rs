//! `kind = "llama"`: a Llama from random weights.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::scratch;
use crate::error::{Error, Result};
use crate::models::loading::Init;
use crate::models::spec::{BuildContext, ModelSpec};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct LlamaConfig {
    /// The number of token ids, by default the target's or the tokenizer's.
    #[schemars(range(min = 1))]
    pub vocab_size: Option<usize>,
    /// The width.
    #[schemars(range(min = 1))]
    pub hidden_size: usize,
    /// The MLP's width.
    #[schemars(range(min = 1))]
    pub intermediate_size: usize,
    /// The depth.
    #[schemars(range(min = 1))]
    pub num_hidden_layers: usize,
    /// The query heads.
    #[schemars(range(min = 1))]
    pub num_attention_heads: usize,
    /// The key heads, by default as many.
    #[schemars(range(min = 1))]
    pub num_key_value_heads: Option<usize>,
    /// A head's size, by default the width over the query heads.
    #[schemars(range(min = 2))]
    pub head_dim: Option<usize>,
    /// The context.
    #[serde(default = "max_positions")]
    #[schemars(range(min = 2))]
    pub max_position_embeddings: usize,
    /// RoPE's base.
    #[serde(default = "base")]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub rope_theta: f64,
    /// Added to each norm's mean square.
    #[serde(default = "eps")]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub rms_norm_eps: f64,
    /// Whether the head is the embedding.
    #[serde(default)]
    pub tie_word_embeddings: bool,
    /// Whether the layers' projections have biases.
    #[serde(default)]
    pub bias: bool,
    /// The standard deviation of the initial matrices.
    #[serde(default = "deviation")]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub initializer_range: f64,
}

fn max_positions() -> usize {
    2048
}

fn base() -> f64 {
    10_000.0
}

fn eps() -> f64 {
    1e-6
}

fn deviation() -> f64 {
    0.02
}

impl LlamaConfig {
    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        // `transformers` refuses such a config, whatever its `head_dim`.
        if !self.hidden_size.is_multiple_of(self.num_attention_heads) {
            return Err(Error::input("`num_attention_heads` must divide `hidden_size`")
                .key("model.num_attention_heads"));
        }
        let mut config = json!(self);
        config["model_type"] = "llama".into();
        config["architectures"] = json!(["LlamaForCausalLM"]);
        config["attention_bias"] = self.bias.into();
        config["mlp_bias"] = config["bias"].take();
        let deviation = self.initializer_range;
        scratch::spec(
            config,
            Init { seed: context.seed, deviation, residual_deviation: deviation },
            json!({ "num_key_value_heads": self.num_attention_heads, "head_dim": self.hidden_size / self.num_attention_heads }),
            context,
        )
    }
}
