//! `[loss.lk]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flow::Flow;
use crate::loss::{Form, LossTerm};
use crate::ops::Objective;
use crate::random::Key;

/// The LK loss, which maximises the acceptance rate α = Σ min(p, q): the probability that the target accepts a
/// sampled proposal.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Lk {
    /// This term's weight in the total loss.
    #[schemars(range(min = 0))]
    pub weight: f64,
    /// `hybrid` is λ·KL + (1 − λ)(1 − α) with λ = exp(−3α), so it moves from KL to total variation as a prediction
    /// gets better. `log` is −ln α.
    pub form: LkForm,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LkForm {
    Hybrid,
    Log,
}

impl Default for Lk {
    fn default() -> Self {
        Self { weight: 1.0, form: LkForm::Hybrid }
    }
}

impl LossTerm for Lk {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn needs(&self) -> Vec<Flow> {
        vec![Flow::TargetStates]
    }

    fn form(&self, _: Key) -> Form {
        Form::FusedLogits(Objective::Lk { log: self.form == LkForm::Log })
    }
}
