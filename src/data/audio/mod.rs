//! `kind = "audio"`: clips, from a folder, a manifest or Parquet files, that the target transcribes.

mod clip;
mod clips;
mod config;
mod decode;
mod find;
mod shard;
#[cfg(test)]
mod tests;

pub use clip::{SAMPLE_RATE, read_clip};
pub use clips::Clips;
pub use config::{Audio, language};
pub(super) use find::find_files;
