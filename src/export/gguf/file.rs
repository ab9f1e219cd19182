//! Putting a GGUF file together.

use std::path::Path;

use candle_core::DType;

use super::architecture::Architecture;
use super::{tensors, tokenizer};
use crate::error::{Error, Result};
use crate::export::huggingface::ExportType;
use crate::io::gguf::{self, Metadata, Value};
use crate::models::ModelPlan;

fn describe(model: &ModelPlan) -> Result<(Architecture, Metadata)> {
    let architecture = Architecture::of(model)?;
    let mut names = model.spec.tensors().into_iter().map(|spec| spec.name);
    if let Some(name) = names.find(|name| tensors::rename(name).is_none()) {
        return Err(Error::input(format!("it does not support the tensor {name}")));
    }
    let mut metadata = architecture.metadata.clone();
    metadata.extend(tokenizer::metadata(&*model.spec)?);
    Ok((architecture, metadata))
}

/// Refuses what llama.cpp cannot hold, or would compute otherwise. It reads no weights.
pub fn check(model: &ModelPlan) -> Result<()> {
    describe(model).map(drop)
}

/// In the source's type, unless `dtype` says otherwise.
pub fn write(model: &ModelPlan, name: &str, dtype: Option<ExportType>, path: &Path) -> Result<()> {
    let (architecture, own) =
        describe(model).map_err(|error| error.within(format!("{name} cannot be written for llama.cpp")))?;
    model.check_weights(true)?;
    let dtype = dtype.unwrap_or(match model.spec.base().map_or(Ok(DType::F32), |base| base.dtype())? {
        DType::BF16 => ExportType::Bf16,
        DType::F16 => ExportType::F16,
        _ => ExportType::F32,
    });
    let file_type = match dtype {
        ExportType::F32 => 0,
        ExportType::F16 => 1,
        ExportType::Q8_0 => 7,
        ExportType::Bf16 => 32,
    };
    let general = [
        ("architecture", architecture.name.into()),
        ("type", "model".into()),
        ("name", name.into()),
        ("file_type", Value::U32(file_type)),
        ("quantization_version", Value::U32(2)),
    ];
    let mut metadata = Vec::from(general.map(|(key, value)| (format!("general.{key}"), value)));
    // The server's defaults for sampling.
    let generation = &model.spec.generation().json;
    let top_k = generation["top_k"].as_i64().map(|count| ("top_k", Value::I32(count as i32)));
    let others = [
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("temperature", "temp"),
        ("repetition_penalty", "penalty_repeat"),
    ];
    let others = others.map(|(ours, theirs)| Some((theirs, Value::F32(generation[ours].as_f64()? as f32))));
    let sampling = top_k.into_iter().chain(others.into_iter().flatten());
    metadata.extend(sampling.map(|(key, value)| (format!("general.sampling.{key}"), value)));
    metadata.extend(own);
    gguf::write(path, &metadata, &tensors::of(model, &architecture, dtype)?)
}
