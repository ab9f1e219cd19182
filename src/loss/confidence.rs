//! `[loss.confidence]`

use std::rc::Rc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::flow::Flow;
use crate::loss::{Form, LossTerm};
use crate::models::CONFIDENCE;
use crate::random::Key;

/// Trains DSpark's confidence head, with binary cross-entropy against the probability that the target accepts each
/// proposal.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Confidence {
    /// This term's weight in the total loss.
    #[schemars(range(min = 0))]
    pub weight: f64,
}

impl Default for Confidence {
    fn default() -> Self {
        Self { weight: 1.0 }
    }
}

impl LossTerm for Confidence {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn needs(&self) -> Vec<Flow> {
        vec![Flow::TargetStates, Flow::Output(CONFIDENCE)]
    }

    fn form(&self, _: Key) -> Form {
        Form::OnAcceptance(
            CONFIDENCE,
            Rc::new(|[logits, acceptance]| {
                // The shift keeps the exponentials finite, and changes neither the value nor the gradient.
                let top = logits.detach().relu()?;
                let softplus = (((logits - &top)?.exp()? + top.neg()?.exp()?)?.log()? + top)?;
                softplus - (logits * acceptance)?
            }),
        )
    }
}
