//! `[loss.total_variation]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Term;
use crate::ops::Objective;
use crate::types::{Key, Need};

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

    fn need(&self) -> Option<Need> {
        Some(Need::TargetStates)
    }

    fn objective(&self, _: Key) -> Objective {
        Objective::TotalVariation
    }
}
