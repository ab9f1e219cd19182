//! `[loss.feature]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Measure, Term};
use crate::types::{Flow, Key};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Feature {
    /// Its weight in the sum.
    #[schemars(range(min = 0))]
    pub weight: f64,
}

impl Default for Feature {
    fn default() -> Self {
        Self { weight: 1.0 }
    }
}

impl Term for Feature {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn needs(&self) -> Vec<Flow> {
        vec![Flow::TargetStates, Flow::PredictedFeatures]
    }

    fn measure(&self, _: Key) -> Measure {
        Measure::Feature
    }
}
