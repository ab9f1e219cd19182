//! Refuses a halving sweep whose trials would be identical at every pause (rung), since it could not rank them.

use std::collections::HashMap;

use serde_json::json;

use super::trial::Trial;
use crate::error::{Error, Result};
use crate::io::hash;
use crate::recipe::sweep::HalvingConfig;

/// The most steps at which two schedules are compared.
const SAMPLED_STEPS: u64 = 1000;

/// The multipliers of a trial's learning rate up to its last pause, if its length is known and it pauses at all.
fn early_lr_multipliers(trial: &Trial, halving: HalvingConfig) -> Option<Vec<f64>> {
    let steps = trial.estimate.steps?;
    let pauses = std::iter::successors(Some(halving.min_steps), |step| step.checked_mul(halving.factor));
    let last = pauses.take_while(|&pause| pause < steps).last()?;
    let sampled = (0..last).rev().step_by(last.div_ceil(SAMPLED_STEPS) as usize);
    Some(sampled.map(|step| trial.recipe.schedule.lr_multiplier(step, steps)).collect())
}

pub fn check(trials: &[Trial], halving: HalvingConfig) -> Result<()> {
    // Trials grouped by their recipe without its length and its schedule.
    let mut alike: HashMap<String, Vec<&Trial>> = HashMap::new();
    for trial in trials {
        let mut recipe = trial.recipe.clone();
        (recipe.train.steps, recipe.train.epochs, recipe.schedule) = Default::default();
        let others = alike.entry(hash::of_json(&json!(recipe))).or_default();
        let length = |trial: &Trial| (trial.recipe.train.steps, trial.recipe.train.epochs);
        let multipliers = early_lr_multipliers(trial, halving);
        let is_indistinguishable = |other: &&&Trial| {
            length(other) != length(trial)
                || multipliers.is_some() && early_lr_multipliers(other, halving) == multipliers
        };
        if let Some(twin) = others.iter().find(is_indistinguishable) {
            let one = twin.describe();
            let other = trial.describe();
            return Err(Error::input(format!(
                "halving cannot tell {one} from {other}, since they differ only after the steps at which it compares trials"
            ))
            .hint("remove [sweep.halving], or sweep that axis on its own")
            .key("sweep.halving"));
        }
        others.push(trial);
    }
    Ok(())
}
