//! Voxtral: a Llama decoder whose prompts hold the projected output of Whisper's encoder.

use serde_json::{Value, json};

use super::family::{Family, renamed, stored_name};
use super::llama::Llama;
use crate::error::{Error, Result};
use crate::io::text::from_json;
use crate::io::weights::{Pending, Stored};
use crate::models::audio::{AudioEmbedding, AudioPrompt, AudioSpec, EncoderSpec, PromptRequest};
use crate::models::checks::{check_implemented, with_defaults};
use crate::models::decoder::DecoderSpec;
use crate::nn::LinearSpec;

const TOWER: &str = "audio_tower.";
const PROJECTOR: &str = "multi_modal_projector.";
/// `<s>`, `[INST]` and `[BEGIN_AUDIO]`
const OPENING: [u32; 3] = [1, 3, 25];
/// `[/INST]`
const CLOSING: u32 = 4;
/// `[TRANSCRIBE]`
const TRANSCRIBE: u32 = 34;

pub struct Voxtral;

impl Family for Voxtral {
    fn model_types(&self) -> &'static [&'static str] {
        &["voxtral"]
    }

    fn decoder(&self, config: &Value) -> Result<DecoderSpec> {
        let defaults = json!({
            "model_type": "llama", "vocab_size": 131_072, "hidden_size": 3072, "intermediate_size": 8192,
            "num_hidden_layers": 30, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e8,
        });
        Llama
            .decoder(&with_defaults(&config["text_config"], defaults))
            .map_err(|error| error.within("`text_config`"))
    }

    fn audio(&self, config: &Value, decoder: &DecoderSpec) -> Result<Option<AudioSpec>> {
        let defaults = json!({
            "hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20,
            "num_mel_bins": 128, "max_source_positions": 1500,
        });
        let written = with_defaults(&config["audio_config"], defaults);
        check_implemented(&written, &json!({ "activation_function": "gelu" }))?;
        check_implemented(config, &json!({ "projector_hidden_act": "gelu" }))?;
        let token: u32 =
            from_json(&config["audio_token_id"]).map_err(|error| error.within("`audio_token_id`"))?;
        let encoder = EncoderSpec {
            prefix: TOWER,
            ..from_json(&written).map_err(|error| error.within("`audio_config`"))?
        };
        // The projector joins as many frames into one token as make up the width of the encoder's MLP.
        let EncoderSpec { hidden_size, intermediate_size: joined, max_source_positions: frames, .. } =
            encoder;
        let sizes = [hidden_size, joined, encoder.num_attention_heads, encoder.num_mel_bins, frames];
        let fits = sizes.iter().all(|size| (1..=1 << 16).contains(size))
            && encoder.num_hidden_layers <= 1024
            && hidden_size.is_multiple_of(encoder.num_attention_heads)
            && joined.is_multiple_of(hidden_size)
            && (frames * hidden_size).is_multiple_of(joined)
            && (token as usize) < decoder.vocab_size;
        if !fits {
            return Err(Error::input(
                "the sizes in `audio_config` are inconsistent, or `audio_token_id` is outside the vocabulary",
            ));
        }
        let projector = [
            LinearSpec::new(format!("{PROJECTOR}linear_1"), joined, decoder.hidden_size, false),
            LinearSpec::new(format!("{PROJECTOR}linear_2"), decoder.hidden_size, decoder.hidden_size, false),
        ];
        Ok(Some(AudioSpec { encoder, embedding: Some(AudioEmbedding { token, projector }), prompt }))
    }

    fn write_layers(&self, decoder: &DecoderSpec, config: &mut Value) {
        config["text_config"] = with_defaults(&config["text_config"], json!({}));
        Llama.write_layers(decoder, &mut config["text_config"]);
    }

    fn module_name(&self, stored: &str, _: &Value) -> String {
        stored.replacen("language_model.model.", "model.language_model.", 1)
    }

    /// The hub has `language_model.model.layers`. Versions of `transformers` have also saved
    /// `model.language_model.layers` and `language_model.model.model.layers`.
    fn unpack(&self, stored: Stored, _: &DecoderSpec) -> Vec<(String, Stored)> {
        let name = stored.name.trim_start_matches("model.").trim_start_matches("language_model.");
        vec![(name.trim_start_matches("model.").into(), stored)]
    }

    fn pack<'a>(&self, tensors: Vec<Pending<'a>>) -> Vec<Pending<'a>> {
        renamed(tensors, |name| {
            if name.starts_with(TOWER) || name.starts_with(PROJECTOR) {
                return name.into();
            }
            format!("language_model.{}", stored_name(name))
        })
    }
}

/// Without a language in its prompt, the model detects it.
fn prompt(request: &PromptRequest) -> Result<AudioPrompt> {
    let language = match (request.language, request.tokenizer) {
        (Some(language), Some(tokenizer)) => tokenizer.encode(&format!("lang:{language}"))?,
        (Some(language), None) => {
            let name = &request.source.name;
            let warning =
                format!("{name} has no tekken.json, so the prompt cannot name the language `{language}`");
            request.source.store.monitor.warn(warning);
            Vec::new()
        }
        (None, _) => Vec::new(),
    };
    Ok(AudioPrompt::new(OPENING.into(), [vec![CLOSING], language, vec![TRANSCRIBE]].concat()))
}
