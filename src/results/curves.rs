//! Reading a run's metrics over its steps.

use std::collections::BTreeMap;
use std::path::Path;

use super::catalog::metric;
use crate::error::Result;
use crate::train::log::lines;

/// A metric's values in a run's log, by step.
pub fn series(folder: &Path, name: &str) -> Result<BTreeMap<u64, f64>> {
    Ok(lines(folder)?.filter_map(|line| Some((line["step"].as_u64()?, line[name].as_f64()?))).collect())
}

/// How far a run has come, while it goes on.
pub fn steps_taken(folder: &Path) -> u64 {
    lines(folder).ok().and_then(|lines| lines.last()?["step"].as_u64()).unwrap_or(0)
}

/// Each metric's steps and values.
pub type Curves = BTreeMap<String, Vec<(f64, f64)>>;

/// Those of a run's log, but for the details.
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
