//! A model's `generation_config.json`.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::io::Source;
use crate::io::text::from_json;
use crate::models::checks::{check_implemented, drop_nulls};

#[derive(Debug, Clone, Default)]
pub struct GenerationConfig {
    /// `generation_config.json` as it is written, or null.
    pub json: Value,
    /// The tokens that end an answer.
    pub stop_tokens: Vec<u32>,
    /// Where it comes from, for messages.
    source: String,
}

/// The settings of the logits processors, under their names in `transformers`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogitsSettings {
    pub repetition_penalty: f64,
    pub no_repeat_ngram_size: usize,
    pub bad_words_ids: Vec<Vec<u32>>,
    pub min_length: usize,
    pub min_new_tokens: usize,
    /// Tokens that are never chosen, and those that cannot be the first of an answer.
    pub suppress_tokens: Vec<u32>,
    pub begin_suppress_tokens: Vec<u32>,
    /// These three act only in sampling.
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
}

impl Default for LogitsSettings {
    fn default() -> Self {
        Self {
            repetition_penalty: 1.0,
            no_repeat_ngram_size: 0,
            bad_words_ids: Vec::new(),
            min_length: 0,
            min_new_tokens: 0,
            suppress_tokens: Vec::new(),
            begin_suppress_tokens: Vec::new(),
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
        }
    }
}

impl LogitsSettings {
    /// Replaces the settings that are given.
    pub fn overridden(
        self,
        top_p: Option<f64>,
        top_k: Option<usize>,
        repetition_penalty: Option<f64>,
    ) -> Self {
        Self {
            top_p: top_p.unwrap_or(self.top_p),
            top_k: top_k.unwrap_or(self.top_k),
            repetition_penalty: repetition_penalty.unwrap_or(self.repetition_penalty),
            ..self
        }
    }

    /// The settings that have an effect at this temperature, if any.
    pub fn in_effect(&self, temperature: f64) -> Option<Value> {
        let off = Self::default();
        let greedy = Self { top_k: off.top_k, top_p: off.top_p, min_p: off.min_p, ..self.clone() };
        let mut all = json!(if temperature > 0.0 { self } else { &greedy });
        let off = json!(off);
        all.as_object_mut()?.retain(|key, value| *value != off[key]);
        Some(all).filter(|all| *all != json!({}))
    }
}

/// One id, a list of them, or none.
fn ids(value: &Value) -> Result<Vec<u32>> {
    match value {
        Value::Null => Ok(Vec::new()),
        Value::Array(_) => from_json(value),
        _ => from_json(value).map(|id| vec![id]),
    }
}

impl GenerationConfig {
    /// Drops Whisper's timestamp tokens, which are the ids above `no_timestamps_token_id`.
    pub fn text_ids(&self, ids: &[u32]) -> Vec<u32> {
        let last = self.json["no_timestamps_token_id"].as_u64().unwrap_or(u64::MAX);
        ids.iter().copied().filter(|&id| u64::from(id) <= last).collect()
    }

    /// A key that its file lacks may be in the model's `config`.
    pub fn read(source: &Source, config: &Value) -> Result<Self> {
        let json: Value = source.json("generation_config.json")?.unwrap_or_default();
        let files = [&json, config, &config["text_config"]];
        let written = files.iter().map(|file| &file["eos_token_id"]).find(|value| !value.is_null());
        let stop_tokens = ids(written.unwrap_or(&Value::Null))
            .map_err(|error| error.within(format!("{}: eos_token_id", source.name)))?;
        Ok(Self { stop_tokens, json, source: source.name.clone() })
    }

    /// Refuses unsupported settings that would change the output. `switch` is the option that makes runner ignore the
    /// file.
    pub fn logits_settings(&self, switch: &str) -> Result<LogitsSettings> {
        let implemented = json!({
            "num_beams": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": 0, "top_h": null,
            "guidance_scale": 1, "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0,
            "sequence_bias": null, "force_words_ids": null, "forced_bos_token_id": null, "forced_eos_token_id": null,
            "exponential_decay_length_penalty": null, "watermarking_config": null, "stop_strings": null,
            "dola_layers": null, "presence_penalty": 0, "frequency_penalty": 0,
        });
        let mut written = if self.json.is_null() { json!({}) } else { self.json.clone() };
        drop_nulls(&mut written);
        // Servers write -1 for no limit.
        if written["top_k"] == -1 {
            written["top_k"] = 0.into();
        }
        let read = || {
            check_implemented(&written, &implemented)?;
            let settings: LogitsSettings = from_json(&written)?;
            let are_shares = [settings.top_p, settings.min_p].iter().all(|share| (0.0..=1.0).contains(share));
            if settings.repetition_penalty <= 0.0 || !are_shares {
                return Err(Error::input(
                    "`repetition_penalty` must be above 0, and `top_p` and `min_p` from 0 to 1",
                ));
            }
            Ok(settings)
        };
        read().map_err(|error| {
            error
                .within(format!("{}/generation_config.json", self.source))
                .hint(format!("use {switch} to decode without that file's settings"))
        })
    }
}
