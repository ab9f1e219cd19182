//! How a model says that it is to be decoded.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::io::Source;
use crate::io::text::from_json;

#[derive(Debug, Clone, Default)]
pub struct GenerationConfig {
    /// `generation_config.json` as it is written, or null.
    pub json: Value,
    /// The tokens that end an answer.
    pub stop_tokens: Vec<u32>,
    /// Tokens that are never chosen, and those that cannot be the first of an answer.
    pub suppress_tokens: Vec<u32>,
    pub begin_suppress_tokens: Vec<u32>,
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
    /// The ids that are text. Whisper's timestamps follow its token that asks for none.
    pub fn text_ids(&self, ids: &[u32]) -> Vec<u32> {
        let last = self.json["no_timestamps_token_id"].as_u64().unwrap_or(u64::MAX);
        ids.iter().copied().filter(|&id| u64::from(id) <= last).collect()
    }

    /// A key that its file lacks may be in the model's `config`.
    pub fn read(source: &Source, config: &Value, suppresses: bool) -> Result<Self> {
        let json: Value = source.json("generation_config.json")?.unwrap_or_default();
        let read = |key: &str, files: &[&Value]| {
            let written = files.iter().map(|file| &file[key]).find(|value| !value.is_null());
            ids(written.unwrap_or(&Value::Null))
                .map_err(|error: Error| error.within(format!("{}: {key}", source.name)))
        };
        let lists = if suppresses { &[&json][..] } else { &[] };
        Ok(Self {
            stop_tokens: read("eos_token_id", &[&json, config, &config["text_config"]])?,
            suppress_tokens: read("suppress_tokens", lists)?,
            begin_suppress_tokens: read("begin_suppress_tokens", lists)?,
            json,
        })
    }
}
