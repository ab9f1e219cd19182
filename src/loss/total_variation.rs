//! `[loss.total_variation]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flow::Flow;
use crate::loss::{Form, LossTerm};
use crate::ops::Objective;
use crate::random::Key;

/// Half the summed difference between the two distributions: the chance that sampled
/// speculative decoding rejects a proposal.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TotalVariation {
    /// Its weight in the sum.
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
