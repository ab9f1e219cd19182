//! Running a plan in a folder, and exporting or merging the models of earlier runs.

mod export;
mod leaks;
mod lineage;
mod pipeline;
mod prepare;
mod record;
mod reuse;
#[cfg(test)]
mod tests;

pub use export::{ExportOptions, export, merge, target_of, vacant};
pub use pipeline::{finished, forget_lost_model, run};
pub use prepare::{prepare_data, run_stages};
pub use record::{lock, pin, report_again};
pub use reuse::{FinishedRuns, Progress};
