//! The recipes that a sweep's axes and seeds give.

use std::collections::BTreeSet;

use rayon::prelude::*;
use toml::Value;

use super::space::{self, Point};
use super::trial::describe;
use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::recipe::{Computed, Layered, Origins, Recipe};

pub struct Candidate {
    /// The axes that apply to it.
    pub(super) point: Point,
    pub recipe: Recipe,
    pub computed: Vec<Computed>,
    /// `point` with the seed added, if the sweep sets that.
    seeded: Point,
    origins: Origins,
}

fn within(error: Error, point: &Point) -> Error {
    error.within(format!("in the trial with {}", describe(point)))
}

impl Candidate {
    /// Adds the place in the recipe and the trial to an error.
    pub(super) fn blame(&self, error: Error) -> Error {
        within(self.origins.locate(error), &self.seeded)
    }
}

fn group(base: &Layered, mut point: Point, seeds: &[Option<u64>]) -> Result<Vec<Candidate>> {
    let unseeded = base.with(&mut point).map_err(|error| within(error, &point))?;
    let each = seeds.iter().map(|seed| {
        let mut seed = Vec::from_iter(seed.map(|seed| ("seed".to_owned(), Value::from(seed as i64))));
        let layered = if seed.is_empty() { unseeded.clone() } else { unseeded.with(&mut seed)? };
        let seeded = [&point[..], &seed].concat();
        let (recipe, computed) = layered.evaluate().map_err(|error| within(error, &seeded))?;
        Ok(Candidate { point: point.clone(), recipe, computed, seeded, origins: layered.origins })
    });
    each.collect()
}

/// The names of the axes; and for each distinct combination, a candidate for each seed.
pub fn candidates(base: &Layered, monitor: &Monitor) -> Result<(Vec<String>, Vec<Vec<Candidate>>)> {
    let config = base.sweep.as_ref().expect("only a sweep has candidates");
    let points = space::points(config, base.seed(), monitor).map_err(|error| base.origins.locate(error))?;
    let axes = Vec::from_iter(points[0].iter().map(|(axis, _)| axis.clone()));
    let seeds = space::seeds(config, base.seed());
    let seeds = seeds.map_or(vec![None], |seeds| seeds.into_iter().map(Some).collect());
    let groups: Vec<Result<_>> = points.into_par_iter().map(|point| group(base, point, &seeds)).collect();
    let mut groups = groups.into_iter().collect::<Result<Vec<_>>>()?;
    let mut seen = BTreeSet::new();
    groups.retain(|group| seen.insert(format!("{:?}", group[0].point)));
    Ok((axes, groups))
}
