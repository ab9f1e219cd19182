//! `[loss.feature]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flow::Flow;
use crate::loss::{Form, LossTerm};
use crate::ops::smooth_l1;
use crate::random::Key;

/// The smooth L1 loss between the model's final hidden states and the target's, averaged over the hidden size.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Feature {
    /// This term's weight in the total loss.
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
