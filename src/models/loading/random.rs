//! A frozen decoder of any size with no checkpoint, for timing.

use candle_core::{DType, Tensor};
use serde_json::Value;

use super::init::Init;
use crate::error::Result;
use crate::models::build::BuildOptions;
use crate::models::decoder::Decoder;
use crate::models::families::family_of;
use crate::ops::{Backend, Param, ParamSpec, Role};

/// A prime, so that no two rows of a matrix are alike.
const DISTINCT: usize = 1_000_003;

/// A decoder with this `config.json`. Drawing billions of random numbers would take minutes, so the matrices repeat
/// the same million.
pub fn random_decoder(config: &Value, backend: &Backend) -> Result<Decoder> {
    let spec = family_of(config)?.decoder(config)?;
    let init = Init { seed: 0, deviation: 0.02, residual_deviation: 0.02 };
    let tensors = spec.tensors();
    let largest = tensors.iter().map(ParamSpec::count).max().unwrap_or(0);
    let distinct = init.draw(&ParamSpec::new("numbers", &[DISTINCT], Role::Table))?.to_dtype(DType::BF16)?;
    let numbers = Tensor::cat(&vec![distinct; largest.div_ceil(DISTINCT)], 0)?;
    let params = tensors.into_iter().map(|spec| {
        let value = match spec.role {
            Role::Vector | Role::Buffer => init.draw(&spec)?,
            // Moving a view to a GPU would copy its whole storage.
            _ => numbers.narrow(0, 0, spec.count())?.force_contiguous()?.reshape(spec.shape.as_slice())?,
        };
        Ok(Param::frozen(spec, value, backend)?)
    });
    Ok(Decoder::new(spec, params.collect::<Result<_>>()?, &BuildOptions::frozen(backend, &[])))
}
