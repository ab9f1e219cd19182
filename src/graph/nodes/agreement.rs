//! The node that measures how often an int8 target agrees with the unquantized one.

use serde_json::Value;

use super::sources::{Models, TARGET};
use crate::cost::{Cost, SampleShape};
use crate::data::Dataset;
use crate::error::Result;
use crate::graph::wiring::{Graph, Output, Phase};
use crate::models::WeightPrecision;
use crate::ops::Backend;
use crate::stages::Agreement;

pub struct AgreementNode {
    stage: Agreement,
    samples: Output<Dataset>,
}

impl AgreementNode {
    /// There is one if some part runs an int8 target. `data` identifies the samples.
    pub fn add_to(
        graph: &mut Graph,
        models: &Models,
        samples: &Output<Dataset>,
        data: Value,
        backend: &Backend,
    ) -> Option<Self> {
        let target = models
            .target
            .clone()
            .filter(|target| target.precision == WeightPrecision::Int8 && graph.is_read(TARGET))?;
        let stage = Agreement { target, data, backend: backend.clone() };
        let node =
            graph.add("target agreement", Phase::Stage, "of the int8 target with the unquantized one".into());
        node.cached = Some(stage.is_cached());
        node.key = Some(stage.entry().key);
        node.revision = Agreement::REVISION;
        Some(Self { samples: node.reads(samples), stage })
    }

    pub fn run(&self) -> Result<f64> {
        self.stage.run(&self.samples.get()?)
    }

    /// The unquantized target is loaded first and alone, so it sets the peak memory.
    pub fn cost(&self, shape: SampleShape) -> Result<Cost> {
        if self.stage.is_cached() {
            return Ok(Cost::default());
        }
        let exact =
            self.stage.target.in_precision(WeightPrecision::Source).cost(shape, &self.stage.backend)?;
        let samples = (Agreement::LABELS as f64 / shape.labels.max(1.0)).min(Agreement::SAMPLES as f64);
        Ok(Cost { flops: 1.5 * samples * exact.flops, memory: exact.loading_bytes, disk: 0.0 })
    }
}
