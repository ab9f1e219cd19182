//! The stage that ranks a model's layers by how much they change the residual stream.

use std::sync::Arc;

use serde_json::json;

use super::entry::Entry;
use crate::data::{Batch, Dataset};
use crate::error::Result;
use crate::models::{BaseModel, most_important};
use crate::monitor::Unit;
use crate::ops::Backend;

pub struct LayerImportance {
    pub model: Arc<BaseModel>,
    /// Identifies the training samples. Only the first `samples` of them are read.
    pub data: serde_json::Value,
    pub samples: usize,
    pub keep: usize,
    pub backend: Backend,
}

impl LayerImportance {
    pub const REVISION: u32 = 1;

    pub fn entry(&self) -> Entry {
        let identity =
            json!([self.model.output_identity(), self.data, self.samples, self.backend.arithmetic()]);
        Entry::new(&self.model.files.source.store, "rank", Self::REVISION, identity)
    }

    /// The layers to keep, in ascending order, if the stage has run.
    pub fn cached(&self) -> Option<Vec<usize>> {
        self.entry().cached_numbers().map(|importance| self.choose(&importance))
    }

    pub fn run(&self, data: &Dataset) -> Result<Vec<usize>> {
        Ok(self.choose(&self.entry().numbers(|| self.measure(data))?))
    }

    fn choose(&self, importance: &[f64]) -> Vec<usize> {
        most_important(&self.model.decoder, importance, self.keep)
    }

    /// For each layer, 1 − the mean cosine similarity of its input and its output.
    fn measure(&self, data: &Dataset) -> Result<Vec<f64>> {
        let (decoder, monitor) = (self.model.load(&self.backend)?, &self.model.files.source.store.monitor);
        let count = self.samples.min(data.len());
        let task = monitor.task("ranking the layers", Unit::Items, 0, count as u64);
        let (mut cosines, mut tokens) = (vec![0.0; decoder.spec.layers.len()], 0);
        for index in 0..count {
            monitor.check_stop()?;
            let mut sample = data.get(index)?;
            sample.truncate(decoder.spec.max_positions);
            let batch: Batch = [sample].into_iter().collect();
            tokens += batch.tokens.len();
            decoder.trace(&batch, |layer, input, output| {
                let norms = (input.sqr()?.sum(1)? * output.sqr()?.sum(1)?)?.sqrt()?.maximum(1e-12)?;
                cosines[layer] +=
                    f64::from(((input * output)?.sum(1)? / norms)?.sum_all()?.to_scalar::<f32>()?);
                Ok(())
            })?;
            task.advance(index as u64 + 1);
        }
        Ok(cosines.into_iter().map(|sum| 1.0 - sum / tokens as f64).collect())
    }
}
