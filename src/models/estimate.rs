//! Estimates of a planned model's memory, compute and size on disk.

use std::collections::BTreeSet;

use super::decoder::{HEAD, in_layer};
use super::plan::ModelPlan;
use super::spec::DraftMethod;
use crate::cost::{ModelCost, SampleShape};
use crate::error::Result;
use crate::ops::{Backend, ParamSpec, Role};

impl ModelPlan {
    /// The cost of a forward pass, with the weights stored as in training.
    pub fn cost(&self, sample: SampleShape, backend: &Backend) -> Result<ModelCost> {
        let trained = count(&self.trained);
        let names = BTreeSet::from_iter(self.trained.iter().map(|spec| &spec.name));
        let frozen =
            Vec::from_iter(self.spec.tensors().into_iter().filter(|spec| !names.contains(&spec.name)));
        let frozen_bytes =
            self.spec.base().map_or(Ok(4.0 * count(&frozen)), |base| base.frozen_bytes(&frozen, backend))?;
        let vocab_size = self.vocabulary_size.unwrap_or(self.spec.dimensions().vocab_size);
        let footprint = self.spec.footprint(sample);
        // In bf16 on a GPU, a trained weight has a bf16 copy beside its f32 master.
        let bytes_per_trained = if backend.bf16 && backend.is_gpu() { 6.0 } else { 4.0 };
        Ok(ModelCost {
            weight_bytes: frozen_bytes + trained * bytes_per_trained,
            loading_bytes: self.spec.base().map_or(Ok(0.0), |base| base.loading_bytes(&frozen, backend))?,
            workspace_bytes: self
                .trained
                .iter()
                .map(|spec| backend.copy_bytes(spec, false, true))
                .chain(self.spec.base().map(|base| base.workspace_bytes(&frozen, backend)))
                .fold(0.0, f64::max),
            flops: footprint.flops(sample.tokens, vocab_size),
            state_bytes: 0.0,
            outputs: footprint.outputs,
            vocab_size,
        })
    }

    /// The number of leading layers that get no gradient, and so save no activations.
    pub fn leading_frozen_layers(&self) -> usize {
        let first = |spec: &ParamSpec| match in_layer(&spec.name) {
            Some((layer, _)) => layer,
            None if spec.name == HEAD || spec.name.starts_with("norm.") => usize::MAX,
            None => 0,
        };
        self.trained.iter().map(first).min().unwrap_or(0)
    }

    /// The fraction of the weights in a forward pass that train. A head shared with the target counts as frozen
    /// weights.
    pub fn trained_share(&self) -> f64 {
        let tensors = self.spec.tensors();
        let size = self.spec.dimensions();
        let has_head =
            tensors.iter().any(|spec| spec.role == Role::Table && spec.shape[1] == size.hidden_size);
        let borrowed =
            if has_head { 0 } else { self.vocabulary_size.unwrap_or(size.vocab_size) * size.hidden_size };
        count(&self.trained) / (count(&tensors) + borrowed as f64)
    }

    /// The size of its exported weights.
    pub fn export_bytes(&self) -> Result<f64> {
        let Some(base) = self.spec.base() else { return Ok(4.0 * count(&self.spec.tensors())) };
        let encoder =
            if self.spec.method() == DraftMethod::Standalone { count(&base.encoder_tensors()) } else { 0.0 };
        Ok((count(&self.spec.tensors()) + encoder) * base.dtype()?.size_in_bytes() as f64)
    }

    /// The size of `adapter/`, including the copy of the base model that a pruned or warm-started run stores there.
    pub fn adapter_bytes(&self) -> Result<f64> {
        let Some((lora, base)) = self.spec.lora().zip(self.spec.base()) else { return Ok(0.0) };
        let is_pruned = self.spec.layers().len() < base.decoder.layers.len();
        let own_base = if is_pruned || self.warm.is_some() || base.files.source.is_adapter() {
            self.export_bytes()?
        } else {
            0.0
        };
        Ok(4.0 * count(&lora.tensors()) + own_base)
    }
}

fn count(specs: &[ParamSpec]) -> f64 {
    specs.iter().map(|spec| spec.count() as f64).sum()
}
