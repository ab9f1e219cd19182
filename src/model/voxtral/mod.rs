//! Voxtral: a Llama decoder whose prompts hold the embeddings of Whisper's encoder.

mod encoder;
mod mel;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::{Value, json};

pub use encoder::AudioConfig;
use encoder::{Encoder, PROJECTOR, TOWER};

use super::Repository;
use super::decoder::DecoderConfig;
use super::layout::{Causal, Layout};
use crate::error::{Error, Result};
use crate::ops::Backend;
use crate::store::weights::{Pending, Stored};
use crate::types::Sample;

/// `<s>`, `[INST]` and `[BEGIN_AUDIO]`
const OPENING: [u32; 3] = [1, 3, 25];
/// `[/INST]`
const CLOSING: u32 = 4;
/// `[TRANSCRIBE]`
const TRANSCRIBE: u32 = 34;

pub struct Voxtral;

/// One of the two nested configs, with what `transformers` assumes for the keys that it lacks.
fn section(config: &Value, name: &str, defaults: Value) -> Value {
    let written = config[name].as_object().into_iter().flatten();
    defaults
        .as_object()
        .into_iter()
        .flatten()
        .chain(written)
        .map(|(key, value)| (key, value.clone()))
        .collect()
}

impl Layout for Voxtral {
    fn decoder(&self, config: &Value) -> Result<DecoderConfig> {
        let defaults = json!({
            "model_type": "llama", "vocab_size": 131_072, "hidden_size": 3072, "intermediate_size": 8192,
            "num_hidden_layers": 30, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e8,
        });
        DecoderConfig::parse(&section(config, "text_config", defaults))
            .map_err(|error| error.within("`text_config`"))
    }

    fn audio(&self, config: &Value, decoder: &DecoderConfig) -> Result<Option<AudioConfig>> {
        AudioConfig::parse(config, decoder).map(Some)
    }

    fn write_layers(&self, decoder: &DecoderConfig, config: &mut Value) {
        config["text_config"] = section(config, "text_config", json!({}));
        decoder.write_layers(&mut config["text_config"]);
    }

    /// The hub has `language_model.model.layers`. Versions of `transformers` have also saved
    /// `model.language_model.layers` and `language_model.model.model.layers`.
    fn unpack(&self, stored: Stored) -> Vec<(String, Stored)> {
        let name = stored.name.trim_start_matches("model.").trim_start_matches("language_model.");
        vec![(name.trim_start_matches("model.").into(), stored)]
    }

    fn pack<'a>(&self, mut tensors: Vec<Pending<'a>>) -> Vec<Pending<'a>> {
        for tensor in tensors
            .iter_mut()
            .filter(|tensor| !tensor.name.starts_with(TOWER) && !tensor.name.starts_with(PROJECTOR))
        {
            tensor.name = format!("language_model.{}", Causal::stored_name(&tensor.name));
        }
        tensors
    }
}

/// Turns clips into prompts that ask for their transcripts.
pub struct Listener {
    encoder: Encoder,
    /// What follows the audio.
    request: Vec<u32>,
    max_positions: usize,
}

impl Listener {
    /// Without a `language`, the model detects it.
    pub fn load(repository: &Arc<Repository>, language: Option<&str>, backend: &Backend) -> Result<Self> {
        let name = &repository.source.name;
        let config = repository
            .audio
            .clone()
            .ok_or_else(|| Error::input(format!("{name} takes no audio")).hint("use a Voxtral model"))?;
        let language = match (language, repository.tokenizer()?) {
            (Some(language), Some(tokenizer)) => tokenizer.encode(&format!("lang:{language}"))?,
            (Some(language), None) => {
                let warning =
                    format!("{name} has no tekken.json, so the prompt cannot name the language `{language}`");
                repository.source.store.monitor.warn(warning);
                Vec::new()
            }
            (None, _) => Vec::new(),
        };
        let request = [vec![CLOSING], language, vec![TRANSCRIBE]].concat();
        if let Some(id) = request.iter().find(|&&id| id as usize >= repository.decoder.vocab) {
            return Err(Error::input(format!(
                "{name}: the prompt needs the id {id}, which lies outside the vocabulary"
            )));
        }
        Ok(Self {
            encoder: Encoder::load(repository, config, backend)?,
            request,
            max_positions: repository.decoder.max_positions,
        })
    }

    /// `samples` are mono, at [`crate::data::audio::SAMPLE_RATE`].
    pub fn prompt(&self, samples: &[f32]) -> Result<Sample> {
        let (token, count) = (self.encoder.config.token, self.encoder.config.tokens_for(samples.len()));
        let tokens = [&OPENING[..], &vec![token; count], &self.request].concat();
        if tokens.len() >= self.max_positions {
            return Err(Error::input(format!("its {} tokens fill the model's whole context", tokens.len()))
                .hint("split the clip"));
        }
        Ok(Sample::unlabelled(tokens).overriding(token, self.encoder.encode(samples)?))
    }
}
