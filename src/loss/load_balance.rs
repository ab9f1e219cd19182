//! `[loss.load_balance]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Measure, Term};
use crate::types::{Flow, Key};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LoadBalance {
    /// Its weight in the sum.
    #[schemars(range(min = 0))]
    pub weight: f64,
}

impl Default for LoadBalance {
    fn default() -> Self {
        Self { weight: 1.0 }
    }
}

impl Term for LoadBalance {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn needs(&self) -> Vec<Flow> {
        vec![Flow::RouterStatistics]
    }

    fn measure(&self, _: Key) -> Measure {
        Measure::Balance
    }
}
