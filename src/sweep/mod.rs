//! Sweeps: every trial is an ordinary run in a process or a job of its own, and all are checked before the first starts.

mod cluster;
mod course;
mod halving;
mod space;
mod trials;

pub use trials::{Sweep, label};
