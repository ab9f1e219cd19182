//! Writing a decoder as a Hugging Face folder.

use std::fs;
use std::path::Path;

use candle_core::DType;

use super::Repository;
use super::decoder::{Decoder, DecoderConfig};
use super::repository::stored_name;
use crate::data::Tokenizer;
use crate::error::{FileContext, Result};
use crate::store::atomic;
use crate::store::weights::{self, Pending};

/// Copied from the source where it has them, beside the tokenizer's own files.
const CARRIED: [&str; 6] =
    ["generation_config.json", "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model", "LICENSE"];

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

pub fn write(
    folder: &Path,
    repository: &Repository,
    decoder: &Decoder,
    layers: &[usize],
    dtype: Option<DType>,
) -> Result<()> {
    let mut config = repository.config.clone();
    decoder.config.write_layers(&mut config);
    let declared = match dtype.map_or_else(|| repository.dtype(), Ok)? {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        _ => "float32",
    };
    // Versions of `transformers` differ in which of these they read.
    for key in ["dtype", "torch_dtype"] {
        config[key] = declared.into();
    }
    atomic::write_json(&folder.join("config.json"), &config)?;

    let stored = repository.tensors()?;
    let tensors = decoder.params().into_iter().map(|param| {
        let origin = &stored[&DecoderConfig::name_in_source(param.name(), layers)];
        Ok(Pending {
            name: stored_name(param.name()),
            shape: param.spec().shape.clone(),
            dtype: dtype.map_or_else(|| origin.dtype(), Ok)?,
            produce: Box::new(
                move || if param.trains() { Ok(param.master()?.clone()) } else { origin.read() },
            ),
        })
    });
    weights::write_model(folder, &tensors.collect::<Result<Vec<_>>>()?)?;

    for file in Tokenizer::FILES.into_iter().chain(CARRIED).filter(|file| repository.source.has(file)) {
        let from = repository.source.fetch(file)?;
        // Not `fs::copy`, which would carry a read-only mode along.
        atomic::write(&folder.join(file), fs::read(&from).reading(&from)?)?;
    }
    Ok(())
}
