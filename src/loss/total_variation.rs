//! `[loss.total_variation]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Term;
use crate::ops::Objective;
use crate::types::{Flow, Key};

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

impl Term for TotalVariation {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn need(&self) -> Option<Flow> {
        Some(Flow::TargetStates)
    }

    fn objective(&self, _: Key) -> Objective {
        Objective::TotalVariation
    }
}
