//! `[eval.tasks.NAME]`: multiple choice, log-likelihood and generated answers, scored as lm-evaluation-harness scores them.

mod config;
mod likelihood;
mod questions;
mod scoring;
mod template;

pub use config::{TaskConfig, TaskKind};
pub use questions::{Task, TaskFiles};
pub use scoring::{FOLDER, METRICS, TaskScorer, main_metric, metric_names, of_target};
