//! `kind = "gpt2"`: a GPT-2 from random weights. Its keys are those of the family's `config.json`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::scratch;
use crate::error::Result;
use crate::models::families::gpt2::{ARCHITECTURE, Activation, Config};
use crate::models::loading::Init;
use crate::models::spec::{BuildContext, ModelSpec};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Gpt2Config {
    /// The number of token ids, by default the target's or the tokenizer's.
    #[schemars(range(min = 1))]
    pub vocab_size: Option<usize>,
    /// The width, by default 768.
    #[schemars(range(min = 1))]
    pub n_embd: Option<usize>,
    /// The depth, by default 12.
    #[schemars(range(min = 1))]
    pub n_layer: Option<usize>,
    /// The heads, by default 12.
    #[schemars(range(min = 1))]
    pub n_head: Option<usize>,
    /// The context, which is the number of learned positions, by default 1024.
    #[schemars(range(min = 2))]
    pub n_positions: Option<usize>,
    /// The MLP's width, by default four times the model's.
    #[schemars(range(min = 1))]
    pub n_inner: Option<usize>,
    /// `gelu` is the exact GELU, and the others are its tanh form. By default `gelu_new`.
    pub activation_function: Option<Activation>,
    /// Added to each norm's variance, by default 1e-5.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub layer_norm_epsilon: Option<f64>,
    /// Whether the head is the embedding, as it is by default.
    pub tie_word_embeddings: Option<bool>,
    /// Whether projections and norms have biases, as they do by default. Without them, an export holds zeros there.
    pub bias: Option<bool>,
    /// The share that training drops of the embeddings, of the attention's weights, and of each sublayer's output.
    #[serde(default)]
    #[schemars(extend("minimum" = 0, "exclusiveMaximum" = 1))]
    pub dropout: f64,
    /// The standard deviation of the initial matrices. For the two that write to the residual
    /// stream, it is divided by √(2·`n_layer`).
    #[serde(default = "scratch::deviation")]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub initializer_range: f64,
}

impl Gpt2Config {
    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        let earlier = context.init_config(|config| config["model_type"] == "gpt2");
        let mut config = scratch::settle(json!(self), earlier, json!(Config::default()), context);
        let usual = json!({ "n_inner": scratch::size(&config, "n_embd")?.saturating_mul(4) });
        let resolved = scratch::inherit_sizes(&mut config, earlier, usual, context);
        config["model_type"] = "gpt2".into();
        config["architectures"] = json!([ARCHITECTURE]);
        for dropout in ["attn_pdrop", "embd_pdrop", "resid_pdrop"] {
            config[dropout] = 0.0.into();
        }
        let deviation = self.initializer_range;
        let residual_deviation = deviation / (2.0 * scratch::size(&config, "n_layer")? as f64).sqrt();
        scratch::spec(config, Init { seed: context.seed, deviation, residual_deviation }, resolved, context)
    }
}
