//! Sweeps: every trial is an ordinary run in a process or a job of its own, and all are checked before the first starts.

mod candidates;
mod cluster;
mod course;
mod goal;
mod halving;
mod identity;
mod rungs;
mod space;
mod trial;
mod trials;

pub use candidates::candidates;
pub use trial::Trial;
pub use trials::{Check, Sweep};
