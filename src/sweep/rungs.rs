//! Refusing axes that halving's pauses cannot tell apart.

use std::collections::HashMap;

use serde_json::json;

use super::trial::Trial;
use crate::error::{Error, Result};
use crate::io::hash;
use crate::recipe::sweep::HalvingConfig;

/// The schedules are compared at so many steps at most.
const SAMPLED_STEPS: u64 = 1000;

/// The multipliers of a trial's learning rate up to its last pause, if its length is known and it pauses at all.
fn early_rates(trial: &Trial, halving: HalvingConfig) -> Option<Vec<f64>> {
    let steps = trial.estimate.steps?;
    let pauses = std::iter::successors(Some(halving.min_steps), |step| step.checked_mul(halving.factor));
    let last = pauses.take_while(|&pause| pause < steps).last()?;
    let sampled = (0..last).rev().step_by(last.div_ceil(SAMPLED_STEPS) as usize);
    Some(sampled.map(|step| trial.recipe.schedule.lr_multiplier(step, steps)).collect())
}

pub fn check(trials: &[Trial], halving: HalvingConfig) -> Result<()> {
    // Trials by all that decides them but their lengths and their schedules.
    let mut alike: HashMap<String, Vec<&Trial>> = HashMap::new();
    for trial in trials {
        let mut recipe = trial.recipe.clone();
        (recipe.train.steps, recipe.train.epochs, recipe.schedule) = Default::default();
        let others = alike.entry(hash::of_json(&json!(recipe))).or_default();
        let length = |trial: &Trial| (trial.recipe.train.steps, trial.recipe.train.epochs);
        let rates = early_rates(trial, halving);
        let is_twin = |other: &&&Trial| {
            length(other) != length(trial) || rates.is_some() && early_rates(other, halving) == rates
        };
        if let Some(twin) = others.iter().find(is_twin) {
            let (one, other) = (twin.describe(), trial.describe());
            return Err(Error::input(format!(
                "halving cannot tell {one} from {other}, which differ only after its pauses"
            ))
            .hint("remove [sweep.halving], or sweep that axis on its own")
            .key("sweep.halving"));
        }
        others.push(trial);
    }
    Ok(())
}
