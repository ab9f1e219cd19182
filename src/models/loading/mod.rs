//! From a folder or a hub id to weights in memory.

mod adapter;
mod base;
mod files;
mod fit;
mod generation;
mod init;
mod lineage;
mod quantization;
mod random;
mod warm;
mod weights;

pub use adapter::{ADAPTER_WEIGHTS, PREFIX as ADAPTER_PREFIX};
pub use base::BaseModel;
pub use files::{ModelFiles, SourceName, weight_files, weights_hash};
pub use fit::{LoadedWeights, ModelLayout};
pub use generation::{GenerationConfig, LogitsSettings};
pub use init::Init;
pub use lineage::Lineage;
pub use random::random_decoder;
pub use warm::{Mismatch, WarmConfig, WarmStart};
