//! `[loss.z_loss]`

use std::rc::Rc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::loss::{Form, LossTerm};
use crate::random::Key;

/// The square of the logarithm of the softmax's denominator, which keeps the logits small.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ZLoss {
    /// Its weight in the sum.
    #[schemars(range(min = 0))]
    pub weight: f64,
}

impl LossTerm for ZLoss {
    fn weight(&self) -> f64 {
        self.weight
    }

    fn form(&self, _: Key) -> Form {
        Form::PerRow(Rc::new(|rows| rows.logits.log_sum_exp(1)?.sqr()))
    }
}
