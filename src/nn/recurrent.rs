//! The state that a recurrent model takes from one batch to the next.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Result, Tensor};

/// Named f32 tensors, with a row for each sample of a batch. They are never changed in place, so a
/// clone keeps the state as it was. What it lacks is zero.
#[derive(Debug, Clone, Default)]
pub struct RecurrentState(pub BTreeMap<String, Tensor>);

impl RecurrentState {
    /// The first `shape[0]` rows.
    pub fn read(&self, name: &str, shape: &[usize], device: &Device) -> Result<Tensor> {
        let Some(held) = self.0.get(name) else { return Tensor::zeros(shape, DType::F32, device) };
        let rows = held.dim(0)?.min(shape[0]);
        held.to_device(device)?.narrow(0, 0, rows)?.pad_with_zeros(0, 0, shape[0] - rows)
    }

    /// Replaces the first rows. Those that a smaller batch did not reach stay.
    pub fn write(&mut self, name: &str, mut rows: Tensor) -> Result<()> {
        let count = rows.dim(0)?;
        if let Some(held) = self.0.get(name).filter(|held| held.dims()[0] > count) {
            rows = Tensor::cat(
                &[&rows, &held.to_device(rows.device())?.narrow(0, count, held.dims()[0] - count)?],
                0,
            )?;
        }
        self.0.insert(name.into(), rows);
        Ok(())
    }
}
