//! `[optimizer.sgd]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ops::{ParamSpec, SgdStep};
use crate::optim::{Optimizer, ParamState, Update};

/// Stochastic gradient descent with momentum, as in PyTorch.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Sgd {
    /// The peak learning rate.
    #[schemars(range(min = 0))]
    pub lr: f64,
    /// The momentum factor: velocity = momentum × velocity + gradient.
    #[serde(default)]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub momentum: f64,
    /// Glob patterns for the trained tensors that it updates. By default, all that no other optimizer takes.
    #[schemars(length(min = 1))]
    pub params: Option<Vec<String>>,
}

impl Optimizer for Sgd {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn patterns(&self) -> Option<&[String]> {
        self.params.as_deref()
    }

    fn state(&self, spec: &ParamSpec) -> Vec<(&'static str, Vec<usize>)> {
        if self.momentum > 0.0 { vec![("velocity", spec.shape.clone())] } else { Vec::new() }
    }

    fn is_fused(&self) -> bool {
        true
    }

    fn step(&self, update: &Update, params: &[ParamState]) -> Result<()> {
        let step = SgdStep { lr: self.lr * update.lr_multiplier, momentum: self.momentum };
        Ok(params.iter().try_for_each(|(param, state)| {
            step.apply(update.backend, update.clipping, param, state.first())
        })?)
    }
}
