//! `[train.scheduled_sampling]`: a step policy that trains on the model's own predictions. Drawing them
//! waits for the device.

use candle_core::Tensor;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::step::{MicroBatches, PassOptions, Step, StepPolicy};
use crate::error::{Error, Result};
use crate::generate::Sampler;
use crate::models::Head;
use crate::ops::{Draw, Tape, Value};
use crate::random::Key;

/// Replaces some of the model's input tokens with its own predictions. The labels do not change.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct ScheduledSampling {
    /// `replace` predicts without gradients, and then trains once on the mixed batch. `second_pass` trains on the
    /// clean batch and then on the mixed one. Each pass gets its own optimizer update if `accumulate` is 1;
    /// otherwise they share one.
    pub mode: Mode,
    /// The fraction of steps that use mixed inputs; with `second_pass`, the fraction of micro-batches.
    #[serde(default = "one")]
    #[schemars(range(min = 0, max = 1))]
    pub batch_fraction: f64,
    /// The probability that an input token is replaced by the model's prediction for its position.
    #[serde(default = "default_token_fraction")]
    #[schemars(range(min = 0, max = 1))]
    pub token_fraction: f64,
    /// The temperature for sampling the predictions. 0 takes the argmax.
    #[serde(default)]
    #[schemars(range(min = 0))]
    pub temperature: f64,
    /// The weight of the second pass's loss.
    #[serde(default = "one")]
    #[schemars(range(min = 0))]
    pub weight: f64,
    /// For a recurrent model, starts the second pass from the state before the first pass, and carries on the first
    /// pass's state. Otherwise the second pass starts from a state that has already seen the clean chunk.
    #[serde(default)]
    pub restore_carry: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Replace,
    SecondPass,
}

fn one() -> f64 {
    1.0
}

fn default_token_fraction() -> f64 {
    0.2
}

impl ScheduledSampling {
    pub fn check(&self, is_recurrent: bool) -> Result<()> {
        if self.mode == Mode::Replace && self.weight != 1.0 {
            return Err(Error::input(
                "`weight` applies only to a second pass, and `mode = \"replace\"` has none",
            )
            .hint("remove it, or set `mode = \"second_pass\"`")
            .key("train.scheduled_sampling.weight"));
        } else if self.restore_carry && (self.mode == Mode::Replace || !is_recurrent) {
            return Err(Error::input(
                "`restore_carry` needs `mode = \"second_pass\"` and a recurrent model, which carries a state",
            )
            .hint("remove it")
            .key("train.scheduled_sampling.restore_carry"));
        }
        Ok(())
    }

    /// Whether a micro-batch of the step that `key` belongs to is mixed.
    fn mixes(&self, key: Key, micro_batch: usize) -> bool {
        let coin = key.purpose("mix").with(if self.mode == Mode::SecondPass { micro_batch } else { 0 });
        coin.uniform() < self.batch_fraction
    }

    /// The rows whose predictions become inputs, and those predictions. `keys` has one for each row.
    fn guesses(&self, head: &Head, states: &Tensor, keys: &[Key]) -> Result<Vec<(usize, u32)>> {
        let chosen =
            (0..keys.len()).filter(|&row| keys[row].purpose("replace").uniform() < self.token_fraction);
        let chosen = Vec::from_iter(chosen);
        let rows = Vec::from_iter(chosen.iter().map(|&row| row as u32));
        let states =
            Tape::new(&head.backend, false).select_rows(&Value::constant(states.clone()), &rows)?.detach();
        let draws =
            Vec::from_iter(chosen.iter().map(|&row| Draw { point: keys[row].uniform(), against: None }));
        let tokens = Sampler::new(head, self.temperature as f32).choose(&states, &draws, &mut drop)?;
        Ok(chosen.into_iter().zip(tokens).collect())
    }
}

impl StepPolicy for ScheduledSampling {
    fn accumulate(&self, step: &mut Step, micro_batches: &mut MicroBatches) -> Result<()> {
        let updates_between =
            self.mode == Mode::SecondPass && step.context.accumulate == 1 && self.mixes(step.key, 0);
        let mut micro_batches = micro_batches.peekable();
        // All ranks must make the update between the two passes, also one that has nothing to predict.
        if updates_between && micro_batches.peek().is_none() {
            step.update()?;
        }
        for micro_batch in micro_batches {
            let micro_batch = &micro_batch?;
            let teacher = step.run_teacher(micro_batch)?;
            if !self.mixes(step.key, micro_batch.index) {
                step.backward(micro_batch, &teacher, &PassOptions::default())?;
                continue;
            }
            let state_before = step.state.clone();
            let (hidden_states, extra) = match self.mode {
                Mode::Replace => (step.predict(micro_batch, &teacher)?, None),
                Mode::SecondPass => {
                    let clean = step.backward(micro_batch, &teacher, &PassOptions::default())?;
                    (clean, Some(("second_pass", self.weight)))
                }
            };
            let keys = micro_batch.rows.keys(&micro_batch.batch, micro_batch.draws.purpose("guess"));
            let guesses = self.guesses(step.context.model.head(), &hidden_states, &keys)?;
            if updates_between {
                step.update()?;
            }
            let state_after = self.restore_carry.then(|| std::mem::replace(&mut step.state, state_before));
            step.backward(micro_batch, &teacher, &PassOptions { guesses: &guesses, extra })?;
            if let Some(state) = state_after {
                step.state = state;
            }
        }
        Ok(())
    }

    fn passes(&self) -> f64 {
        1.0 + self.batch_fraction * if self.mode == Mode::SecondPass { 1.0 } else { 0.33 }
    }

    fn depends_on_split(&self) -> bool {
        self.mode == Mode::SecondPass
    }
}
