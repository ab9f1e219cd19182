//! `[loss.load_balance]`

use std::rc::Rc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::Rows;
use crate::flow::Flow;
use crate::loss::{Form, LossTerm};
use crate::models::ROUTER_STATISTICS;
use crate::random::Key;

/// The auxiliary loss of a mixture of experts: how unevenly the router spreads its gates over the experts, summed
/// over the layers. It is computed for each micro-batch, and then averaged.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LoadBalance {
    /// This term's weight in the total loss.
    #[schemars(range(min = 0))]
    pub weight: f64,
}

impl Default for LoadBalance {
    fn default() -> Self {
        Self { weight: 1.0 }
    }
}

impl LossTerm for LoadBalance {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn needs(&self) -> Vec<Flow> {
        vec![Flow::Output(ROUTER_STATISTICS)]
    }

    fn normaliser(&self, _: &Rows) -> f64 {
        1.0
    }

    fn form(&self, _: Key) -> Form {
        Form::PerBatch(ROUTER_STATISTICS, Rc::new(|imbalance| imbalance.sum_all()))
    }
}
