//! `[train.ema]`: an exponential moving average (EMA) of the trained weights.

use candle_core::Tensor;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ops::{Backend, Param, blend};

/// Keeps an exponential moving average (EMA) of the weights, updated after every optimizer step. Both the plain and
/// the averaged weights are evaluated and exported.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct EmaConfig {
    /// The EMA decay: average = decay × average + (1 − decay) × weights.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    pub decay: f64,
    /// Bias correction, as in Adam: starts from zero and divides by 1 − decayᵗ, so that the initial weights do not
    /// count.
    #[serde(default = "debias")]
    pub debias: bool,
}

fn debias() -> bool {
    true
}

/// It holds the bias-corrected average, so that a checkpoint's copy can be used directly.
pub struct Ema {
    config: EmaConfig,
    /// Each trained weight, and its average.
    pub averages: Vec<(Param, Tensor)>,
}

impl Ema {
    pub fn new(config: EmaConfig, params: &[Param]) -> Result<Self> {
        let copies = params
            .iter()
            .filter(|param| param.trains())
            .map(|param| Ok((param.clone(), param.master()?.force_contiguous()?)));
        Ok(Self { config, averages: copies.collect::<Result<_>>()? })
    }

    /// Blends in the weights after update number `count`, from 1.
    pub fn update(&self, backend: &Backend, count: u64) -> Result<()> {
        let EmaConfig { decay, debias } = self.config;
        let correction = if debias { 1.0 - decay.powf(count as f64) } else { 1.0 };
        let share = (1.0 - decay) / correction;
        self.averages.iter().try_for_each(|(param, average)| {
            Ok(blend(backend, average, 1.0 - share, param.master()?, share)?)
        })
    }

    /// Runs `work` while the model has the averaged weights.
    pub fn with_ema_weights<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.swap()?;
        let outcome = work();
        self.swap().and(outcome)
    }

    fn swap(&self) -> Result<()> {
        for (param, average) in &self.averages {
            let held = param.master()?.force_contiguous()?;
            param.set(average)?;
            average.slice_set(&held, 0, 0)?;
        }
        Ok(())
    }
}
