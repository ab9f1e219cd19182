//! What a model hands to an export.

use candle_core::{DType, Tensor};
use serde_json::Value;

use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::io::weights::Pending;
use crate::ops::Param;

pub struct StateDict<'a> {
    /// The `config.json`. It is no part of the model's identity, so it may gain what a server needs.
    pub config: Value,
    /// Set if the source's `generation_config.json` does not hold for it.
    pub generation_config: Option<Value>,
    /// The type that the config is to declare.
    pub dtype: DType,
    /// Under the names that its family stores them by. Each is read only when it is written.
    pub tensors: Vec<Pending<'a>>,
    /// A draft vocabulary that has no place among the tensors.
    pub vocabulary: Option<&'a Vocabulary>,
    /// Has its tokenizer, processor and generation files.
    pub source: &'a Source,
}

/// What a model with `[lora]` hands to the export of its adapter.
pub struct AdapterDict<'a> {
    pub rank: usize,
    pub alpha: f64,
    /// Each module's name in `transformers`, and its A and B.
    pub modules: Vec<(String, [Tensor; 2])>,
    /// Whether those modules hold their weights as `[in, out]`.
    pub is_transposed: bool,
    pub has_audio: bool,
    pub source: &'a Source,
    /// The frozen model, if it is not that source as it is.
    pub own_base: Option<StateDict<'a>>,
}

pub fn pending<'a>(name: &str, param: &'a Param, dtype: DType) -> Pending<'a> {
    let produce = Box::new(move || narrowed(param.name(), param.unrounded()?, dtype));
    Pending { name: name.into(), shape: param.spec().shape.clone(), dtype, produce }
}

/// Of the three types, only f16 cannot hold every finite weight.
pub fn narrowed(name: &str, tensor: Tensor, dtype: DType) -> Result<Tensor> {
    let largest = || tensor.abs()?.max_all()?.to_dtype(DType::F32)?.to_scalar::<f32>();
    if dtype == DType::F16 && tensor.dtype() != dtype && largest()? > half::f16::MAX.into() {
        return Err(Error::failed(format!(
            "{name} has values that are too large for f16, and would become non-finite"
        ))
        .hint("lower `lr`, or use `runner export --dtype bf16`"));
    }
    Ok(tensor)
}
