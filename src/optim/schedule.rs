//! `[schedule]`: the multiplier of every learning rate.

use std::f64::consts::PI;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The learning-rate schedule: a multiplier on every optimizer's `lr`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ScheduleConfig {
    #[serde(flatten)]
    pub kind: Shape,
    /// The steps of linear warm-up, none by default. At step s, counted from 0, the multiplier is `warmup_from` + (1
    /// − `warmup_from`)·s / `warmup_steps`.
    #[schemars(extend("x-displaces" = ["warmup_fraction"]))]
    pub warmup_steps: Option<u64>,
    /// The warm-up as a fraction of all steps, rounded to the nearest step.
    #[schemars(range(min = 0, max = 1), extend("x-displaces" = ["warmup_steps"]))]
    pub warmup_fraction: Option<f64>,
    /// The multiplier of the first step of warm-up.
    #[serde(default)]
    #[schemars(range(min = 0, max = 1))]
    pub warmup_from: f64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[schemars(extend("x-default-kind" = "constant"))]
pub enum Shape {
    /// Stays at 1 after the warm-up.
    #[default]
    Constant,
    /// Decays linearly after the warm-up.
    Linear(Decay),
    /// Decays along a cosine after the warm-up.
    Cosine(Decay),
    /// Warmup-stable-decay: stays at 1 after the warm-up, and decays linearly over the last steps.
    Wsd {
        #[serde(flatten)]
        decay: Decay,
        /// The fraction of all steps over which it decays, rounded to the nearest step.
        #[serde(default = "decay_fraction")]
        #[schemars(range(min = 0, max = 1))]
        decay_fraction: f64,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Decay {
    /// The final multiplier: the minimum learning rate as a fraction of the peak.
    #[serde(default)]
    #[schemars(range(min = 0, max = 1))]
    pub floor: f64,
}

fn decay_fraction() -> f64 {
    0.2
}

impl ScheduleConfig {
    pub fn warmup(&self, steps: u64) -> u64 {
        self.warmup_steps.unwrap_or((self.warmup_fraction.unwrap_or(0.0) * steps as f64).round() as u64)
    }

    /// The multiplier of `step`, counted from 0, in a run of `steps`.
    pub fn lr_multiplier(&self, step: u64, steps: u64) -> f64 {
        let warmup = self.warmup(steps);
        if step < warmup {
            return self.warmup_from + (1.0 - self.warmup_from) * step as f64 / warmup as f64;
        }
        let progress = (step - warmup) as f64 / (steps - warmup) as f64;
        let (floor, height) = match self.kind {
            Shape::Constant => return 1.0,
            Shape::Wsd { decay: Decay { floor }, decay_fraction } => {
                (floor, ((steps - step) as f64 / (decay_fraction * steps as f64).round()).min(1.0))
            }
            Shape::Linear(Decay { floor }) => (floor, 1.0 - progress),
            Shape::Cosine(Decay { floor }) => (floor, 0.5 * (1.0 + (PI * progress).cos())),
        };
        floor + (1.0 - floor) * height
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warm_up_leads_into_the_decay() {
        let text = "kind = 'linear'\nfloor = 0.5\nwarmup_fraction = 0.34\nwarmup_from = 0.5";
        let schedule: ScheduleConfig = toml::from_str(text).unwrap();
        assert_eq!(
            [0, 1, 2, 3, 4, 5].map(|step| schedule.lr_multiplier(step, 6)),
            [0.5, 0.75, 1.0, 0.875, 0.75, 0.625]
        );
    }
}
