//! `[train]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::scheduled_sampling::ScheduledSampling;
use super::step::{StepPolicy, TeacherForcing};
use crate::error::Result;
use crate::ops::Backend;
use crate::optim::EmaConfig;

/// The training loop.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TrainConfig {
    /// The number of optimizer steps. With 0, the run only evaluates and exports.
    #[schemars(extend("x-displaces" = ["epochs"]))]
    pub steps: Option<u64>,
    /// The number of passes over the data, instead of `steps`.
    #[schemars(extend("exclusiveMinimum" = 0, "x-displaces" = ["steps"]))]
    pub epochs: Option<f64>,
    /// Another run's checkpoint, whose weights, optimizer state, data position and step this run
    /// starts from. `--from` sets it.
    #[schemars(extend("format" = "path", "x-outside-id" = true))]
    pub from: Option<String>,
    /// The number of samples in a micro-batch, on each rank.
    #[schemars(range(min = 1, max = 1_000_000), extend("x-outside-id" = true))]
    pub batch_size: usize,
    /// Gradient accumulation: the number of micro-batches in a step, on each rank.
    #[schemars(range(min = 1, max = 1_000_000), extend("x-outside-id" = true))]
    pub accumulate: usize,
    /// Clips the global gradient norm to this value. `false` turns clipping off.
    pub clip_norm: Clip,
    /// `auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if the build and the machine have one.
    #[schemars(extend("x-outside-id" = true))]
    pub device: String,
    /// The precision of matmuls. `auto` is `bf16` on a GPU and `f32` on a CPU. On a CPU, `bf16` is faster if `runner
    /// doctor` shows AVX512-BF16. Accumulation, trained weights and optimizer state stay in f32.
    pub precision: Precision,
    /// CPU threads, by default one for each core. Results do not depend on it.
    #[schemars(range(min = 1, max = 4096), extend("x-outside-id" = true))]
    pub threads: Option<usize>,
    /// Gradient checkpointing: recomputes each layer in the backward pass instead of keeping its activations.
    #[schemars(extend("x-outside-id" = true))]
    pub recompute: bool,
    /// The steps between progress lines when stderr is not a terminal. `metrics.jsonl` has every step.
    #[schemars(range(min = 1), extend("x-outside-id" = true))]
    pub log_every: u64,
    /// The steps between checkpoints. One is also saved at the last step, and when a signal stops the run.
    #[schemars(range(min = 1), extend("x-outside-id" = true))]
    pub checkpoint_every: u64,
    /// How many of the newest checkpoints to keep, besides the best. By default all of them.
    #[schemars(range(min = 1), extend("x-outside-id" = true))]
    pub keep_checkpoints: Option<usize>,
    pub ema: Option<EmaConfig>,
    pub scheduled_sampling: Option<ScheduledSampling>,
}

impl Default for TrainConfig {
    fn default() -> Self {
        Self {
            steps: None,
            epochs: None,
            from: None,
            batch_size: 1,
            accumulate: 1,
            clip_norm: Clip::Norm(1.0),
            device: "auto".into(),
            precision: Precision::Auto,
            threads: None,
            recompute: false,
            log_every: 10,
            checkpoint_every: 500,
            keep_checkpoints: None,
            ema: None,
            scheduled_sampling: None,
        }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Clip {
    Norm(#[schemars(extend("exclusiveMinimum" = 0))] f64),
    Off(#[schemars(extend("const" = false))] bool),
}

impl Clip {
    pub fn limit(self) -> Option<f64> {
        if let Self::Norm(limit) = self { Some(limit) } else { None }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    Auto,
    F32,
    Bf16,
}

impl TrainConfig {
    pub fn samples_per_step(&self, ranks: usize) -> usize {
        self.batch_size * self.accumulate * ranks
    }

    /// How many checkpoints a run of `steps` leaves, not counting the best.
    pub fn kept_checkpoints(&self, steps: u64) -> u64 {
        steps.div_ceil(self.checkpoint_every).min(self.keep_checkpoints.map_or(u64::MAX, |keep| keep as u64))
    }

    pub fn policy(&self) -> &dyn StepPolicy {
        match &self.scheduled_sampling {
            Some(sampling) => sampling,
            None => &TeacherForcing,
        }
    }

    /// The number of steps. With `epochs` it is known only once `steps_per_epoch` is.
    pub fn total_steps(&self, steps_per_epoch: Option<usize>) -> Option<u64> {
        self.steps.or_else(|| Some((self.epochs? * steps_per_epoch? as f64 - 1e-9).ceil().max(1.0) as u64))
    }

    pub fn backend(&self) -> Result<Backend> {
        let bf16 = (self.precision != Precision::Auto).then_some(self.precision == Precision::Bf16);
        Backend::choose(&self.device, bf16).map_err(|error| error.key("train.device"))
    }
}
