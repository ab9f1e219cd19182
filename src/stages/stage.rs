//! What the graph knows of a stage that makes samples. Each also has a `run` with typed inputs of its own.

use std::path::PathBuf;

use super::counts::SampleCounts;
use crate::cost::{Cost, SampleShape};
use crate::error::Result;

pub trait Stage {
    fn name(&self) -> &'static str;
    fn detail(&self) -> String;
    /// Identifies its output.
    fn key(&self) -> String;
    /// Its folder in the cache, if a run goes on reading from that.
    fn folder(&self) -> Option<PathBuf> {
        None
    }
    /// It is part of the key, and once raised, of the id of every run that reads the stage.
    fn revision(&self) -> u32;
    /// `None` if it keeps nothing.
    fn is_cached(&self) -> Option<bool>;

    /// What it will give, as far as that is known without running anything. `input` is that of the stage before.
    fn forecast(&self, input: Option<SampleCounts>) -> Option<SampleCounts>;

    /// About how many samples it will give, where it has no forecast and that is quick to find out.
    fn rough_count(&self) -> Option<usize> {
        None
    }

    /// Of the work that is not cached yet, where that is worth counting.
    fn cost(&self, _input: Option<SampleCounts>, _shape: SampleShape) -> Result<Cost> {
        Ok(Cost::default())
    }

    /// Does what is quick and finds bad input, before any weights are downloaded. It gives the most samples
    /// that there can be, if that is its to say.
    fn check(&self) -> Result<Option<usize>>;
}
