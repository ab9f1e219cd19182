//! Writing a model as a Hugging Face folder.

use std::path::{Path, PathBuf};

use candle_core::DType;

use crate::data::tokenizer;
use crate::error::{Error, Result};
use crate::io::{Source, atomic, weights};
use crate::models::{Model, ModelPlan, StateDict};

/// Copied along with the tokenizer's files, if the source has them.
const COPIED: [&str; 4] =
    ["generation_config.json", "preprocessor_config.json", "processor_config.json", tokenizer::TOOL_TEMPLATE];
/// An export works without these, so they are skipped if they are not cached and the hub is unreachable.
const OPTIONAL: [&str; 6] =
    ["normalizer.json", "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model", "LICENSE"];

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum ExportType {
    F32,
    F16,
    Bf16,
    /// Only in GGUF
    #[value(name = "q8_0")]
    Q8_0,
}

impl ExportType {
    /// The dtype of a Hugging Face export.
    pub fn dtype(self) -> Result<DType> {
        match self {
            Self::F32 => Ok(DType::F32),
            Self::F16 => Ok(DType::F16),
            Self::Bf16 => Ok(DType::BF16),
            Self::Q8_0 => {
                Err(Error::input("q8_0 is available only for GGUF files").hint("add --format gguf"))
            }
        }
    }
}

/// Writes in the source's dtype, unless `dtype` is given.
pub fn write(model: &dyn Model, folder: &Path, dtype: Option<DType>) -> Result<()> {
    write_state(model.state_dict(dtype)?, folder)
}

pub(super) fn write_state(state: StateDict, folder: &Path) -> Result<()> {
    let StateDict { config, generation_config, dtype, tensors, vocabulary, source } = state;
    write_config(config, dtype, folder)?;
    weights::write_model(folder, &tensors)?;
    if let Some(vocabulary) = vocabulary {
        vocabulary.write(folder)?;
    }
    copy_side_files(source, folder)?;
    if let Some(config) = generation_config {
        atomic::write_json(&folder.join("generation_config.json"), &config)?;
    }
    Ok(())
}

fn write_config(mut config: serde_json::Value, dtype: DType, folder: &Path) -> Result<()> {
    let declared = match dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        _ => "float32",
    };
    // Versions of `transformers` differ in which of these they read.
    for key in ["dtype", "torch_dtype"] {
        config[key] = declared.into();
    }
    atomic::write_json(&folder.join("config.json"), &config)
}

/// Writes an export without its weights, so that runs which build on it can be planned before it is trained.
pub fn write_stand_in(model: &ModelPlan, folder: &Path) -> Result<()> {
    let mut config = model.spec.config();
    if let Some(size) = model.vocabulary_size {
        config["draft_vocab_size"] = size.into();
    }
    write_config(config, model.spec.base().map_or(Ok(DType::F32), |base| base.dtype())?, folder)?;
    copy_side_files(&model.spec.files().source, folder)
}

/// The names of the files in a model's folder that a run may read, besides its config and its weights.
pub fn side_files() -> impl Iterator<Item = &'static str> {
    tokenizer::FILES.into_iter().chain(COPIED).chain(OPTIONAL)
}

/// The tokenizer, processor and generation files, downloaded if need be.
pub fn fetch_side_files(source: &Source) -> Result<Vec<(&'static str, PathBuf)>> {
    let mut files = Vec::new();
    for file in side_files().filter(|file| source.has(file)) {
        match source.fetch(file) {
            Ok(path) => files.push((file, path)),
            Err(error) if OPTIONAL.contains(&file) && !error.is_stop() => {
                source.store.monitor.warn(format!("{error}; the export will not include this optional file"));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(files)
}

pub fn copy_side_files(source: &Source, folder: &Path) -> Result<()> {
    fetch_side_files(source)?.into_iter().try_for_each(|(file, from)| atomic::copy(&from, &folder.join(file)))
}
