//! Files: the cache, the hub, weights, hashes and atomic writes.

pub mod atomic;
mod cache;
mod download;
pub mod folder;
pub mod gguf;
pub mod hash;
mod hub;
mod input;
pub mod machine;
mod pickle;
pub mod server;
pub mod shipped;
mod source;
pub mod text;
pub mod torch;
pub mod weights;

pub use cache::Store;
pub use hub::{DatasetUrl, HubFile, Repo, RepoKind};
pub use input::InputFile;
pub use source::{ADAPTER_CONFIG, OWN_BASE, Source};
