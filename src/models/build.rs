//! Options for building a model, and how each weight is initialized or loaded.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Tensor;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::vocabulary::Vocabulary;
use crate::error::Result;
use crate::io::weights::Stored;
use crate::nn::Adapters;
use crate::ops::{Backend, Param, ParamSpec};

#[derive(Clone, Copy)]
pub struct BuildOptions<'a> {
    pub backend: &'a Backend,
    pub trained: &'a [ParamSpec],
    pub recompute: bool,
    /// The indices of the source's layers to keep.
    pub layers: &'a [usize],
    pub vocabulary: Option<&'a Vocabulary>,
    /// The weights from `model.init`, by the model's tensor names.
    pub initial: Option<&'a BTreeMap<String, Stored>>,
    pub adapters: Option<&'a Adapters>,
}

impl<'a> BuildOptions<'a> {
    pub fn frozen(backend: &'a Backend, layers: &'a [usize]) -> Self {
        Self {
            backend,
            trained: &[],
            recompute: false,
            layers,
            vocabulary: None,
            initial: None,
            adapters: None,
        }
    }

    fn trains(&self, spec: &ParamSpec) -> bool {
        self.trained.iter().any(|trained| trained.name == spec.name)
    }

    fn initial(&self, spec: &ParamSpec) -> Option<&Stored> {
        self.initial?.get(&spec.name)
    }

    /// Whether the tensor is frozen and not replaced by `model.init`, so that it can be shared with the source.
    pub(super) fn keeps_source_weight(&self, spec: &ParamSpec) -> bool {
        !self.trains(spec) && self.initial(spec).is_none()
    }

    /// Creates a parameter from `model.init` if that has the tensor, or else from `own`.
    pub(super) fn param(&self, spec: &ParamSpec, own: impl FnOnce() -> Result<Tensor>) -> Result<Param> {
        self.param_in(WeightPrecision::Source, spec, own)
    }

    /// Like [`Self::param`], but stores a frozen parameter in this precision.
    pub(super) fn param_in(
        &self,
        precision: WeightPrecision,
        spec: &ParamSpec,
        own: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Param> {
        match self.initial(spec) {
            initial if self.trains(spec) => Ok(Param::trained(
                spec.clone(),
                initial.map_or_else(own, Stored::read_finite)?,
                self.backend,
            )?),
            Some(stored) => precision.read(spec, stored, self.backend),
            None => precision.freeze(spec, own()?, self.backend),
        }
    }
}

/// The precision of a frozen model's weight matrices.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum WeightPrecision {
    #[default]
    Source,
    Int8,
}

impl WeightPrecision {
    pub(super) fn freeze(self, spec: &ParamSpec, value: Tensor, backend: &Backend) -> Result<Param> {
        let new = if self == Self::Int8 { Param::frozen_int8 } else { Param::frozen };
        Ok(new(spec.clone(), value, backend)?)
    }

    pub(super) fn read(self, spec: &ParamSpec, stored: &Stored, backend: &Backend) -> Result<Param> {
        if self == Self::Source
            && let Some(matrices) = stored.read_fp8()?
        {
            return Ok(Param::frozen_quantized(spec.clone(), matrices, backend)?);
        }
        let again = stored.clone();
        Ok(self
            .freeze(spec, stored.read_finite()?, backend)?
            .rereading(Arc::new(move || again.read_finite())))
    }
}
