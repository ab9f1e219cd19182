//! The interface between the graph and a stage that produces samples. Each stage also has its own typed `run`.

use std::path::PathBuf;

use super::counts::SampleCounts;
use crate::cost::{Cost, SampleShape};
use crate::error::Result;

pub trait Stage {
    fn name(&self) -> &'static str;
    fn detail(&self) -> String;
    /// Identifies its output.
    fn key(&self) -> String;
    /// Its cache folder, if a run keeps reading from it.
    fn folder(&self) -> Option<PathBuf> {
        None
    }
    /// Part of the key. Once raised above 1, it is also part of the id of every run that reads the stage.
    fn revision(&self) -> u32;
    /// `None` if the stage caches nothing.
    fn is_cached(&self) -> Option<bool>;

    /// Its sample counts, as far as they are known without running it. `input` holds the previous stage's counts.
    fn forecast(&self, input: Option<SampleCounts>) -> Option<SampleCounts>;

    /// A cheap estimate of the number of samples, for when there is no forecast.
    fn rough_count(&self) -> Option<usize> {
        None
    }

    /// The estimated cost of the work that is not cached yet. Zero for cheap stages.
    fn cost(&self, _input: Option<SampleCounts>, _shape: SampleShape) -> Result<Cost> {
        Ok(Cost::default())
    }

    /// Does the cheap work that finds bad input, before any weights are downloaded. Returns an upper bound on the
    /// number of samples, if this stage determines it.
    fn check(&self) -> Result<Option<usize>>;
}
