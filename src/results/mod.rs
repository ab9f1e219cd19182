//! A run's folder, and the records in it.

mod catalog;
mod curves;
mod folder;
mod location;
mod lock;
pub mod report;
mod split;
mod standings;
mod summary;
mod sweep_tables;
mod verdict;

pub use catalog::{PEAK_DEVICE_MEMORY, SUMMARY_METRICS, metric, show};
pub use curves::{series, steps_taken};
pub use folder::{AVERAGED_MODEL, MODEL, RECIPE, RunFolder, TOKENIZER, not_a_run};
pub use location::Location;
pub use lock::{Lock, LockedFile, LockedModel, Setup};
pub use split::{SplitRecord, TrainedStream};
pub use standings::{BEST_RECIPE, Entry, Goal, Group, REPORT, Standings, State, TRIAL_LOG, TRIALS};
pub use summary::{Status, Summary, code, stored_name};
pub use verdict::{Expectations, Verdict};
