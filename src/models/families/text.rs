//! Shared code of the families whose text model may be part of a multimodal checkpoint. Only the text model is loaded
//! and exported.

use serde::Deserialize;
use serde_json::Value;

use crate::error::Result;
use crate::io::text::from_json;
use crate::io::weights::Stored;
use crate::models::checks::{
    check_architecture, check_heads, check_plain_decoder, check_sizes, with_defaults,
};
use crate::models::decoder::DecoderSpec;
use crate::nn::{LayerSpec, NormKind, NormSpec};
use crate::ops::Heads;

/// The prefixes of the tensors outside the text model. `mtp` is Qwen's multi-token prediction head.
const OTHER_PARTS: [&str; 8] = [
    "visual.",
    "mtp.",
    "vision_tower.",
    "audio_tower.",
    "multi_modal_projector.",
    "vision_embedder.",
    "embed_vision.",
    "embed_audio.",
];

/// The text model's config, with the keys that the outer config overrides.
pub fn text_config(config: &Value) -> Value {
    let Some(model_type) = config["model_type"].as_str().filter(|name| !name.ends_with("_text")) else {
        return config.clone();
    };
    let mut text = with_defaults(&config["text_config"], serde_json::json!({}));
    text["model_type"] = format!("{model_type}_text").into();
    for key in
        ["bos_token_id", "eos_token_id", "pad_token_id"].into_iter().filter(|key| !config[key].is_null())
    {
        text[key] = config[key].clone();
    }
    let tie = "tie_word_embeddings";
    if text[tie] != true && !config[tie].is_null() {
        text[tie] = config[tie].clone();
    }
    text
}

/// Calls `parse` on the text model's config with `defaults` filled in. Errors name `text_config` if it is nested.
pub fn parse_text(
    config: &Value,
    defaults: Value,
    parse: impl Fn(&Value) -> Result<DecoderSpec>,
) -> Result<DecoderSpec> {
    check_architecture(config, &["ForCausalLM", "ForConditionalGeneration"])?;
    let parsed = parse(&with_defaults(&text_config(config), defaults));
    parsed
        .map_err(|error| if config["text_config"].is_null() { error } else { error.within("`text_config`") })
}

/// Replaces a config by its text model's, with `class` as its architecture.
pub fn keep_text(config: &mut Value, class: &str) {
    *config = text_config(config);
    config["architectures"] = serde_json::json!([class]);
}

/// A tensor with its name inside the text model, or `None` if it belongs to another part. Versions of `transformers`
/// nest the text model differently.
pub fn text_tensor(stored: Stored) -> Option<(String, Stored)> {
    let name = stored
        .name
        .trim_start_matches("model.")
        .trim_start_matches("language_model.")
        .trim_start_matches("model.");
    OTHER_PARTS.iter().all(|part| !name.starts_with(part)).then(|| name.into()).map(|name| (name, stored))
}

/// A text module's name in `transformers`, which has a `language_model` prefix if the config is multimodal.
pub fn module_beside_towers(stored: &str, config: &Value) -> String {
    let is_alone = config["model_type"].as_str().is_some_and(|name| name.ends_with("_text"));
    if is_alone { stored.into() } else { stored.replacen("model.", "model.language_model.", 1) }
}

/// The keys that all these families have.
#[derive(Deserialize)]
pub struct Sizes {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: usize,
    rms_norm_eps: f32,
    pub max_position_embeddings: usize,
    tie_word_embeddings: bool,
    attention_bias: Option<bool>,
}

impl Sizes {
    pub fn parse(config: &Value) -> Result<Self> {
        let own: Self = from_json(config)?;
        check_plain_decoder(config)?;
        check_sizes(
            &[("vocab_size", own.vocab_size), ("hidden_size", own.hidden_size)],
            &[("num_hidden_layers", own.num_hidden_layers)],
        )?;
        check_heads(own.heads()).map(|()| own)
    }

    pub fn heads(&self) -> Heads {
        Heads { query: self.num_attention_heads, kv: self.num_key_value_heads, dim: self.head_dim }
    }

    /// Whether each of the four attention projections has a bias.
    pub fn biases(&self) -> [bool; 4] {
        [self.attention_bias == Some(true); 4]
    }

    /// The final norm.
    pub fn norm(&self, kind: NormKind) -> NormSpec {
        NormSpec::new("norm", kind, self.hidden_size, self.rms_norm_eps)
    }

    pub fn decoder(&self, layers: Vec<LayerSpec>, norm: NormSpec) -> DecoderSpec {
        let scaled_contexts =
            layers.iter().filter_map(|layer| Some(layer.attention()?.rope.as_ref()?.scaled_context));
        let max_positions = scaled_contexts.fold(self.max_position_embeddings, usize::max);
        DecoderSpec::new(self.vocab_size, layers, norm, max_positions, self.tie_word_embeddings)
    }
}
