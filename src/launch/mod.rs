//! Starting a run in another process: on this machine, or as a Slurm job.

pub mod local;
mod script;
pub mod single;
pub mod slurm;

pub use local::LaunchRequest;
pub use script::STAGES;
