//! `[optimizer.adamw]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ops::{AdamWStep, ParamSpec, Role};
use crate::optim::{Optimizer, ParamState, Update};

/// Adam with decoupled weight decay, as in PyTorch.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AdamW {
    /// The peak learning rate.
    #[schemars(range(min = 0))]
    pub lr: f64,
    /// The decay rates of the running means of the gradient and of its square.
    #[serde(default = "betas")]
    #[schemars(extend("items" = {"type": "number", "minimum": 0, "exclusiveMaximum": 1}))]
    pub betas: [f64; 2],
    /// Added to the denominator for numerical stability.
    #[serde(default = "eps")]
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub eps: f64,
    /// Each update shrinks a weight by this times the learning rate.
    #[serde(default = "weight_decay")]
    #[schemars(range(min = 0))]
    pub weight_decay: f64,
    /// Which tensors get weight decay. `matrices` leaves out norms and biases. Embeddings count as matrices.
    #[serde(default)]
    pub weight_decay_on: DecayOn,
    /// Glob patterns for the trained tensors that it updates. By default, all that no other optimizer takes.
    #[schemars(length(min = 1))]
    pub params: Option<Vec<String>>,
}

fn betas() -> [f64; 2] {
    [0.9, 0.999]
}

fn eps() -> f64 {
    1e-8
}

fn weight_decay() -> f64 {
    0.01
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DecayOn {
    #[default]
    All,
    Matrices,
}

impl Optimizer for AdamW {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn patterns(&self) -> Option<&[String]> {
        self.params.as_deref()
    }

    fn state(&self, spec: &ParamSpec) -> Vec<(&'static str, Vec<usize>)> {
        vec![("mean", spec.shape.clone()), ("mean_square", spec.shape.clone())]
    }

    fn is_fused(&self) -> bool {
        true
    }

    fn step(&self, update: &Update, params: &[ParamState]) -> Result<()> {
        for &(param, state) in params {
            let decays = self.weight_decay_on == DecayOn::All || param.spec().role != Role::Vector;
            let step = AdamWStep {
                lr: self.lr * update.lr_multiplier,
                betas: self.betas,
                eps: self.eps,
                weight_decay: if decays { self.weight_decay } else { 0.0 },
                count: update.count,
            };
            step.apply(update.backend, update.clipping, param, [&state[0], &state[1]])?;
        }
        Ok(())
    }
}
