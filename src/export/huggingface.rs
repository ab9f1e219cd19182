//! Writing a model as a Hugging Face folder.

use std::fs;
use std::path::Path;

use candle_core::DType;

use crate::data::tokenizer;
use crate::error::{FileContext, Result};
use crate::io::{Source, atomic, weights};
use crate::models::{Model, StateDict};

/// Copied from the source where it has them, beside the tokenizer's own files.
const CARRIED: [&str; 9] = [
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "normalizer.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "LICENSE",
];

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum ExportType {
    F32,
    F16,
    Bf16,
}

impl From<ExportType> for DType {
    fn from(dtype: ExportType) -> Self {
        match dtype {
            ExportType::F32 => Self::F32,
            ExportType::F16 => Self::F16,
            ExportType::Bf16 => Self::BF16,
        }
    }
}

/// In the source's type, unless `dtype` says otherwise.
pub fn write(model: &dyn Model, folder: &Path, dtype: Option<DType>) -> Result<()> {
    let StateDict { mut config, generation_config, dtype, tensors, vocabulary, source } =
        model.state_dict(dtype)?;
    let declared = match dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        _ => "float32",
    };
    // Versions of `transformers` differ in which of these they read.
    for key in ["dtype", "torch_dtype"] {
        config[key] = declared.into();
    }
    atomic::write_json(&folder.join("config.json"), &config)?;
    weights::write_model(folder, &tensors)?;
    if let Some(vocabulary) = vocabulary {
        vocabulary.write(folder)?;
    }
    carry_files(source, folder)?;
    generation_config.map_or(Ok(()), |own| atomic::write_json(&folder.join("generation_config.json"), &own))
}

/// Copies the tokenizer, processor and generation files.
pub fn carry_files(source: &Source, folder: &Path) -> Result<()> {
    for file in tokenizer::FILES.into_iter().chain(CARRIED).filter(|file| source.has(file)) {
        let from = source.fetch(file)?;
        // Not `fs::copy`, which would carry a read-only mode along.
        atomic::write(&folder.join(file), fs::read(&from).reading(&from)?)?;
    }
    Ok(())
}
