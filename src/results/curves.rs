//! Reading a run's metrics over its steps.

use std::collections::BTreeMap;
use std::path::Path;

use super::catalog::metric;
use crate::error::Result;
use crate::train::log::{STEP_SECONDS, lines};
use crate::train::step::TOKENS;

/// A metric's values in a run's log, by step.
pub fn series(folder: &Path, name: &str) -> Result<BTreeMap<u64, f64>> {
    Ok(lines(folder)?.filter_map(|line| Some((line["step"].as_u64()?, line[name].as_f64()?))).collect())
}

/// The last step that a run has logged so far.
pub fn steps_taken(folder: &Path) -> u64 {
    lines(folder).ok().and_then(|lines| lines.last()?["step"].as_u64()).unwrap_or(0)
}

/// Each metric's steps and values.
pub type Curves = BTreeMap<String, Vec<(f64, f64)>>;

/// All the metrics in a run's log, except those marked as details.
pub fn curves(folder: &Path) -> Result<Curves> {
    let mut curves = Curves::new();
    for line in lines(folder)? {
        for (name, value) in
            line.as_object().into_iter().flatten().filter(|(name, _)| !metric(name).is_detail)
        {
            curves.entry(name.clone()).or_default().extend(line["step"].as_f64().zip(value.as_f64()));
        }
    }
    Ok(curves)
}

/// The cumulative tokens and seconds of training after each step.
pub fn totals(curves: &Curves) -> BTreeMap<u64, [f64; 2]> {
    let [tokens, seconds] =
        [TOKENS.name, STEP_SECONDS.name].map(|name| curves.get(name).into_iter().flatten());
    let sums = tokens.zip(seconds).scan([0.0; 2], |sums, ((step, tokens), (_, seconds))| {
        *sums = [sums[0] + tokens, sums[1] + seconds];
        Some((*step as u64, *sums))
    });
    sums.collect()
}
