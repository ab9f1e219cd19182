//! `[loss.feature]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flow::Flow;
use crate::loss::{Form, LossTerm};
use crate::ops::smooth_l1;
use crate::random::Key;

/// The smooth-L1 distance between the model's final state and the target's, as a mean over the width.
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

impl LossTerm for Feature {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn needs(&self) -> Vec<Flow> {
        vec![Flow::TargetStates, Flow::PredictedFeatures]
    }

    fn form(&self, _: Key) -> Form {
        Form::FusedHiddenStates(smooth_l1)
    }
}
