//! The training loop, which is the same for every method.

pub mod checkpoint;
mod config;
mod loader;
pub mod log;
mod resume;
mod scheduled_sampling;
mod sharding;
pub mod step;
pub mod tensorboard;
pub mod trainer;

pub use config::TrainConfig;
pub use resume::Start;
pub use trainer::{Trained, Training, train};
