//! Sweeps. Each trial is an ordinary run in its own process or Slurm job, and all are checked before the first starts.

mod candidates;
mod goal;
mod halving;
mod identity;
mod local;
mod plan;
mod progress;
mod run;
mod rungs;
mod slurm;
mod space;
mod trial;

pub use candidates::candidates;
pub use plan::{Check, Sweep};
pub use trial::Trial;
