//! Gives an export the chat template and the stop tokens that it was trained with.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::data::tokenizer::{TEMPLATE, TOOL_TEMPLATE};
use crate::error::{FileContext, Result};
use crate::io::{InputFile, Source, Store, atomic, text};
use crate::models::GenerationConfig;

const GENERATION: &str = "generation_config.json";

pub struct TrainedFormat {
    /// Replaces the source's template.
    pub chat_template: Option<PathBuf>,
    /// The tokens that ended its training answers.
    pub stop_tokens: Vec<u32>,
}

impl TrainedFormat {
    /// Changes only what the model in `folder` lacks. `config` is its `config.json`.
    pub fn apply(&self, store: &Store, folder: &Path, config: &Value) -> Result<()> {
        if let Some(template) = &self.chat_template {
            atomic::write(
                &folder.join(TEMPLATE),
                std::io::read_to_string(text::decoded(InputFile::open(template)?)).reading(template)?,
            )?;
            let for_tools = folder.join(TOOL_TEMPLATE);
            if for_tools.exists() {
                std::fs::remove_file(&for_tools).writing(&for_tools)?;
            }
        }
        let source = Source::around(store, &folder.join(GENERATION));
        let GenerationConfig { mut json, mut stop_tokens, .. } = GenerationConfig::read(&source, config)?;
        let listed = stop_tokens.len();
        for token in &self.stop_tokens {
            if !stop_tokens.contains(token) {
                stop_tokens.push(*token);
            }
        }
        if stop_tokens.len() == listed {
            return Ok(());
        } else if json.is_null() {
            json = json!({ "bos_token_id": config["bos_token_id"], "pad_token_id": config["pad_token_id"] });
        }
        json["eos_token_id"] = stop_tokens.into();
        atomic::write_json(&folder.join(GENERATION), &json)
    }
}
