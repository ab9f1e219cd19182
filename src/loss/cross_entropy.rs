//! `[loss.cross_entropy]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flow::Flow;
use crate::loss::{Form, LossTerm};
use crate::ops::Objective;
use crate::random::Key;

/// Cross-entropy against the data's tokens, or against the target's argmax.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CrossEntropy {
    /// This term's weight in the total loss.
    #[schemars(range(min = 0))]
    pub weight: f64,
    /// The fraction of steps, chosen at random, that use the target's argmax as their labels.
    #[schemars(range(min = 0, max = 1))]
    pub target_label_fraction: f64,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self { weight: 1.0, target_label_fraction: 0.0 }
    }
}

impl LossTerm for CrossEntropy {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn needs(&self) -> Vec<Flow> {
        Vec::from_iter((self.target_label_fraction > 0.0).then_some(Flow::TargetStates))
    }

    fn form(&self, key: Key) -> Form {
        Form::FusedLogits(Objective::CrossEntropy {
            target_labels: key.uniform() < self.target_label_fraction,
        })
    }
}
