//! `[loss.total_variation]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flow::Flow;
use crate::loss::{Form, LossTerm};
use crate::ops::Objective;
use crate::random::Key;

/// The total variation distance between the target's distribution and the model's. It is the probability that
/// speculative sampling rejects a proposal.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TotalVariation {
    /// This term's weight in the total loss.
    #[schemars(range(min = 0))]
    pub weight: f64,
}

impl Default for TotalVariation {
    fn default() -> Self {
        Self { weight: 1.0 }
    }
}

impl LossTerm for TotalVariation {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn needs(&self) -> Vec<Flow> {
        vec![Flow::TargetStates]
    }

    fn form(&self, _: Key) -> Form {
        Form::FusedLogits(Objective::TotalVariation)
    }
}
