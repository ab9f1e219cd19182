//! The folders of runs and sweeps: their records, and the tables, conclusions and reports made from them.

mod catalog;
mod conclusion;
mod curves;
mod effects;
mod escape;
mod folder;
mod location;
mod lock;
mod metric_table;
pub mod report;
mod score;
mod search;
mod split;
mod standings;
mod summary;
mod sweep_tables;
mod verdict;

pub use catalog::{
    PARAMETERS, PEAK_DEVICE_MEMORY, SUMMARY_METRICS, TRAINED_PARAMETERS, headline_metrics, metric, show,
};
pub use conclusion::Conclusion;
pub use curves::{series, steps_taken};
pub use escape::code;
pub use folder::{ADAPTER, AVERAGED_ADAPTER, AVERAGED_MODEL, MODEL, RECIPE, RunFolder, TOKENIZER, not_a_run};
pub use location::Location;
pub use lock::{Lock, LockedFile, LockedModel, LockedParent, Setup};
pub use metric_table::{Column, MetricTable, Row, TableFormat};
pub use score::Score;
pub use search::{
    RESULTS, best_run, exporter_of, find_all, find_by_id_prefix, is_run, lost_export, model_of,
};
pub use split::{SplitRecord, TrainedStream};
pub use standings::{BEST_RECIPE, Entry, Goal, Group, REPLAY, REPORT, Standings, State, TRIAL_LOG, TRIALS};
pub use summary::{PAUSES, Status, Summary, stored_name};
pub use verdict::{Expectations, Verdict};
