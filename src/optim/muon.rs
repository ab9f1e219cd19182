//! `[optimizer.muon]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ops::{Backend, MuonStep, ParamSpec, Role};
use crate::optim::{Optimizer, ParamState, Update};

/// Muon: orthogonalised momentum, for the hidden layers' matrices. Embeddings, heads, norms and biases need a second
/// optimizer.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Muon {
    /// The peak learning rate.
    #[schemars(range(min = 0))]
    pub lr: f64,
    /// The decay of the gradient's running mean.
    #[serde(default = "momentum")]
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub momentum: f64,
    /// Each update shrinks a weight by this times the learning rate.
    #[serde(default)]
    #[schemars(range(min = 0))]
    pub weight_decay: f64,
    /// An `[out, in]` matrix's update is multiplied by √max(1, out / in) with `original`, or by
    /// 0.2·√max(out, in) with `match_adamw`, which lets it share AdamW's learning rate.
    #[serde(default)]
    pub scale: Scale,
    /// Glob patterns for the trained tensors, of which it updates only the hidden matrices. By default, all that no
    /// other optimizer names.
    #[schemars(length(min = 1))]
    pub params: Option<Vec<String>>,
}

fn momentum() -> f64 {
    0.95
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scale {
    #[default]
    Original,
    MatchAdamw,
}

impl Optimizer for Muon {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn patterns(&self) -> Option<&[String]> {
        self.params.as_deref()
    }

    fn only(&self) -> Option<Role> {
        Some(Role::Matrix)
    }

    fn state(&self, spec: &ParamSpec) -> Vec<(&'static str, Vec<usize>)> {
        vec![("mean", spec.shape.clone())]
    }

    /// Five Newton-Schulz iterations, each with two rectangular matmuls and a square one.
    fn flops(&self, spec: &ParamSpec) -> f64 {
        let (outs, ins) = spec.outs_and_ins();
        let short = outs.min(ins) as f64;
        let long = outs.max(ins) as f64;
        spec.count() as f64 * (200.0 + 10.0 * short * (2.0 + short / long))
    }

    fn workspace_bytes(&self, backend: &Backend, specs: &[ParamSpec]) -> f64 {
        backend.muon_bytes(specs)
    }

    fn is_fused(&self) -> bool {
        true
    }

    fn step(&self, update: &Update, params: &[ParamState]) -> Result<()> {
        let steps = params.iter().map(|&(param, state)| {
            let (outs, ins) = param.spec().outs_and_ins();
            let rows = outs as f64;
            let cols = ins as f64;
            let lr = self.lr * update.lr_multiplier;
            let scale = match self.scale {
                Scale::Original => (rows / cols).max(1.0).sqrt(),
                Scale::MatchAdamw => 0.2 * rows.max(cols).sqrt(),
            };
            MuonStep {
                param,
                mean: &state[0],
                rate: lr * scale,
                keep: 1.0 - lr * self.weight_decay,
                momentum: self.momentum,
            }
        });
        Ok(MuonStep::apply_all(update.backend, update.clipping, &Vec::from_iter(steps))?)
    }
}
