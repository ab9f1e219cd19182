//! Running a plan in a folder, and making models of what earlier runs left.

mod export;
mod leaks;
mod lineage;
mod pipeline;
mod prepare;
mod record;
#[cfg(test)]
mod tests;

pub use export::{ExportOptions, export, merge};
pub use pipeline::{finished, run};
pub use prepare::{prepare_data, run_stages};
pub use record::{lock, pin};
