//! `[optimizer.row_rms]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ops::ParamSpec;
use crate::optim::{Optimizer, ParamState, Update};

/// RMSProp with one running mean square for each row of a weight.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RowRms {
    /// The peak learning rate.
    #[schemars(range(min = 0))]
    pub lr: f64,
    /// Globs over the trained tensors that it updates.
    pub params: Option<Vec<String>>,
}

impl Optimizer for RowRms {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn patterns(&self) -> Option<&[String]> {
        self.params.as_deref()
    }

    fn state(&self, spec: &ParamSpec) -> Vec<(&'static str, Vec<usize>)> {
        vec![("mean_square", vec![spec.shape[0], 1])]
    }

    fn step(&self, update: &Update, params: &[ParamState]) -> Result<()> {
        for (param, state) in params {
            let weight = param.master()?;
            let gradient = param.gradient()?.reshape((weight.dim(0)?, ()))?;
            let mean_square = ((&state[0] * 0.99)? + (gradient.sqr()?.mean_keepdim(1)? * 0.01)?)?;
            state[0].slice_set(&mean_square, 0, 0)?;
            let direction = gradient.broadcast_div(&(mean_square.sqrt()? + 1e-8)?)?;
            let change = (direction * (self.lr * update.lr_multiplier))?;
            param.set(&(weight - change.reshape(weight.shape())?)?)?;
        }
        Ok(())
    }
}
