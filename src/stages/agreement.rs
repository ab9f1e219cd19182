//! The stage that measures how often an int8 target predicts the same token as the unquantized one.

use std::sync::Arc;

use serde_json::json;

use super::entry::Entry;
use crate::data::{Batch, Dataset, Rows};
use crate::error::Result;
use crate::metric::{Basis, Better, Metric, Unit};
use crate::models::{BaseModel, WeightPrecision};
use crate::monitor;
use crate::ops::{self, Backend, Tape};

pub const AGREEMENT: Metric = Metric::new("target.agreement", Unit::Fraction)
    .better(Better::Higher)
    .depends_on(&[Basis::TrainingSamples]);

pub struct Agreement {
    pub target: Arc<BaseModel>,
    /// Identifies the training samples. Only the first few are read.
    pub data: serde_json::Value,
    pub backend: Backend,
}

impl Agreement {
    pub const REVISION: u32 = 1;
    /// Samples are read until this many labels have been seen. At 98% agreement the standard error is then 0.3 points.
    pub const LABELS: usize = 2048;
    /// The most samples that are read, since each may have a long prompt.
    pub const SAMPLES: usize = 32;

    pub fn entry(&self) -> Entry {
        let identity = json!([
            self.target.output_identity(),
            self.target.revision(),
            self.data,
            self.backend.arithmetic()
        ]);
        Entry::new(&self.target.files.source.store, "agreement", Self::REVISION, identity)
    }

    pub fn is_cached(&self) -> bool {
        self.entry().cached_numbers::<f64>().is_some()
    }

    pub fn run(&self, data: &Dataset) -> Result<f64> {
        let measure = || {
            let exact = self.argmax_tokens(&self.target.in_precision(WeightPrecision::Source), data)?;
            let quantized = self.argmax_tokens(&self.target, data)?;
            let equal = quantized.iter().zip(&exact).filter(|(a, b)| a == b).count();
            Ok(vec![equal as f64 / quantized.len().max(1) as f64])
        };
        Ok(self.entry().numbers(measure)?[0])
    }

    /// The target's most likely token at each labelled position.
    fn argmax_tokens(&self, target: &BaseModel, data: &Dataset) -> Result<Vec<u32>> {
        let (decoder, monitor) = (target.load(&self.backend)?, &target.files.source.store.monitor);
        let task = monitor.task(
            "comparing the int8 target with the unquantized one",
            monitor::Unit::Items,
            0,
            Self::LABELS as u64,
        );
        let mut choices = Vec::new();
        for index in 0..data.len().min(Self::SAMPLES) {
            monitor.check_stop()?;
            let mut sample = data.get(index)?;
            sample.truncate(decoder.spec.max_positions);
            let batch: Batch = [sample].into_iter().collect();
            let mut positions = Rows::next_token(&batch).preceding();
            positions.truncate(Self::LABELS - choices.len());
            if positions.is_empty() {
                continue;
            }
            let states =
                decoder.forward(&Tape::new(&self.backend, false), &batch, &positions, None)?.detach();
            for rows in decoder.head.chunks(positions.len()) {
                let logits = decoder.head.logits(&states, rows)?;
                let argmax = ops::argmax(&self.backend, &logits, decoder.head.rows())?;
                choices.extend(self.backend.read::<u32>(&argmax)?);
            }
            task.advance(choices.len() as u64);
        }
        Ok(choices)
    }
}
