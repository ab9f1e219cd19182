//! A run's folder, and the records in it.

mod catalog;
mod curves;
mod folder;
mod lock;
pub mod report;
mod standings;
mod summary;
mod verdict;

pub use catalog::{PEAK_DEVICE_MEMORY, SUMMARY_METRICS, metric, show};
pub use curves::steps_taken;
pub use folder::{AVERAGED_MODEL, MODEL, RECIPE, RunFolder, TOKENIZER, not_a_run};
pub use lock::{Lock, LockedFile, LockedModel, Setup};
pub use standings::{BEST_RECIPE, Entry, Goal, REPORT, Standings, State, TRIAL_LOG, TRIALS};
pub use summary::{Status, Summary, code, stored_name};
pub use verdict::{Expectations, Verdict};
