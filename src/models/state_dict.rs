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
    /// Replaces the source's `generation_config.json`, if that no longer applies.
    pub generation_config: Option<Value>,
    /// The dtype to declare in the config.
    pub dtype: DType,
    /// Under the family's checkpoint names. Each is produced only when it is written.
    pub tensors: Vec<Pending<'a>>,
    /// A draft vocabulary that is stored in a file of its own, rather than as tensors.
    pub vocabulary: Option<&'a Vocabulary>,
    /// Where the tokenizer, processor and generation files are copied from.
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
    /// The frozen base model, if it differs from `source`.
    pub own_base: Option<StateDict<'a>>,
}

pub fn pending<'a>(name: &str, param: &'a Param, dtype: DType) -> Pending<'a> {
    let produce = Box::new(move || check_fits_dtype(param.name(), param.unrounded()?, dtype));
    Pending { name: name.into(), shape: param.spec().shape.clone(), dtype, produce }
}

/// Refuses a tensor that would overflow in f16. f32 and bf16 have the range for every finite weight.
pub fn check_fits_dtype(name: &str, tensor: Tensor, dtype: DType) -> Result<Tensor> {
    let largest = || tensor.abs()?.max_all()?.to_dtype(DType::F32)?.to_scalar::<f32>();
    if dtype == DType::F16 && tensor.dtype() != dtype && largest()? > half::f16::MAX.into() {
        return Err(Error::failed(format!(
            "{name} has values that are too large for f16, and would become non-finite"
        ))
        .hint("lower `lr`, or use `runner export --dtype bf16`"));
    }
    Ok(tensor)
}
