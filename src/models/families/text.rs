//! What the families share whose text model may stand alone, or lie inside a checkpoint with towers for images and
//! sound. Only the text model is read, and an export is that model alone.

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

/// How the names of the other tensors begin. `mtp` is a draft that Qwen trains along with its models.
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

/// The text model's own config, with what the outer one decides for it.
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

/// Gives `parse` the text model's config over its `defaults`, and says where a fault lies.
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

/// Replaces a config by that of its text model, of this class in `transformers`.
pub fn keep_text(config: &mut Value, class: &str) {
    *config = text_config(config);
    config["architectures"] = serde_json::json!([class]);
}

/// A tensor of the text model by its name there. Versions of `transformers` nest that in different ways.
pub fn text_tensor(stored: Stored) -> Option<(String, Stored)> {
    let name = stored
        .name
        .trim_start_matches("model.")
        .trim_start_matches("language_model.")
        .trim_start_matches("model.");
    OTHER_PARTS.iter().all(|part| !name.starts_with(part)).then(|| name.into()).map(|name| (name, stored))
}

/// The name of a module of the text model, in a model that has towers if its config does.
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

    /// Of an attention's four projections.
    pub fn biases(&self) -> [bool; 4] {
        [self.attention_bias == Some(true); 4]
    }

    /// The final one.
    pub fn norm(&self, kind: NormKind) -> NormSpec {
        NormSpec::new("norm", kind, self.hidden_size, self.rms_norm_eps)
    }

    pub fn decoder(&self, layers: Vec<LayerSpec>, norm: NormSpec) -> DecoderSpec {
        let reaches = layers.iter().filter_map(|layer| Some(layer.attention()?.rope.as_ref()?.reach));
        let max_positions = reaches.fold(self.max_position_embeddings, usize::max);
        DecoderSpec::new(self.vocab_size, layers, norm, max_positions, self.tie_word_embeddings)
    }
}
