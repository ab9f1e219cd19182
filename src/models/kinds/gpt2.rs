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
    /// The vocabulary size, by default the target's or the tokenizer's.
    #[schemars(range(min = 1))]
    pub vocab_size: Option<usize>,
    /// The hidden size, by default 768.
    #[schemars(range(min = 1))]
    pub n_embd: Option<usize>,
    /// The number of layers, by default 12.
    #[schemars(range(min = 1))]
    pub n_layer: Option<usize>,
    /// The number of attention heads, by default 12.
    #[schemars(range(min = 1))]
    pub n_head: Option<usize>,
    /// The context length, which is the number of learned position embeddings, by default 1024.
    #[schemars(range(min = 2))]
    pub n_positions: Option<usize>,
    /// The MLP's inner size, by default 4 × `n_embd`.
    #[schemars(range(min = 1))]
    pub n_inner: Option<usize>,
    /// `gelu` is the exact GELU, and the others are its tanh approximation. By default `gelu_new`.
    pub activation_function: Option<Activation>,
    /// The epsilon of the layer norms, by default 1e-5.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub layer_norm_epsilon: Option<f64>,
    /// Whether the LM head shares the embedding's weights. By default it does.
    pub tie_word_embeddings: Option<bool>,
    /// Whether linear layers and norms have biases. By default they do. Without them, the export has biases of zero.
    pub bias: Option<bool>,
    /// The dropout rate on the embeddings, the attention weights, and the output of each attention and MLP.
    #[serde(default)]
    #[schemars(extend("minimum" = 0, "exclusiveMaximum" = 1))]
    pub dropout: f64,
    /// The standard deviation of the initial weight matrices. For the output projections of the attention and the
    /// MLP, it is divided by √(2·`n_layer`).
    #[serde(default = "scratch::deviation")]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub initializer_range: f64,
}

impl Gpt2Config {
    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        let init_config = context.init_config(|config| config["model_type"] == "gpt2");
        let mut config = scratch::merge_config(json!(self), init_config, json!(Config::default()), context);
        let derived = json!({ "n_inner": scratch::size(&config, "n_embd")?.saturating_mul(4) });
        let resolved = scratch::inherit_derived_sizes(&mut config, init_config, derived, context);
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
