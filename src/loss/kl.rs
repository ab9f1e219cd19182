//! `[loss.kl]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flow::Flow;
use crate::loss::{Form, LossTerm};
use crate::ops::Objective;
use crate::random::Key;

/// The Kullback-Leibler divergence between the target's distribution and the model's.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Kl {
    /// This term's weight in the total loss.
    #[schemars(range(min = 0))]
    pub weight: f64,
    /// The distillation temperature. Both sets of logits are divided by it, and the loss is multiplied by its
    /// square.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub temperature: f64,
    /// `forward` is KL(target ‖ model), and `reverse` is KL(model ‖ target).
    pub direction: Direction,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Forward,
    Reverse,
}

impl Default for Kl {
    fn default() -> Self {
        Self { weight: 1.0, temperature: 1.0, direction: Direction::Forward }
    }
}

impl LossTerm for Kl {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn needs(&self) -> Vec<Flow> {
        vec![Flow::TargetStates]
    }

    fn form(&self, _: Key) -> Form {
        let reverse = self.direction == Direction::Reverse;
        Form::FusedLogits(Objective::Kl { temperature: self.temperature as f32, reverse })
    }
}
