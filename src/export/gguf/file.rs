//! Assembles and writes a GGUF file.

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

/// Refuses a model that llama.cpp cannot load, or would compute differently. Reads no weights.
pub fn check(model: &ModelPlan) -> Result<()> {
    describe(model).map(drop)
}

/// Writes in the source's dtype, unless `dtype` is given.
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
    if let Some(top_k) = generation["top_k"].as_i64() {
        metadata.push(("general.sampling.top_k".into(), Value::I32(top_k as i32)));
    }
    let float_keys = [
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("temperature", "temp"),
        ("repetition_penalty", "penalty_repeat"),
    ];
    for (config_key, gguf_key) in float_keys {
        if let Some(value) = generation[config_key].as_f64() {
            metadata.push((format!("general.sampling.{gguf_key}"), Value::F32(value as f32)));
        }
    }
    metadata.extend(own);
    gguf::write(path, &metadata, &tensors::of(model, &architecture, dtype)?)
}
