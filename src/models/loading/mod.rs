//! From a folder or a hub id to weights in memory.

mod base;
mod files;
mod generation;
mod init;
mod warm;
mod weights;

pub use base::BaseModel;
pub use files::{ModelFiles, SourceName, weight_files, weights_hash};
pub use generation::GenerationConfig;
pub use init::Init;
pub use warm::{Mismatch, WarmConfig, WarmStart};
