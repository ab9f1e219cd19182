//! Evaluation on held-out data.

mod config;
mod evaluation;
mod evaluator;

pub mod gains;
mod speed;
pub mod tasks;
#[cfg(test)]
mod tests;
pub mod texts;
mod timings;

pub use config::EvalConfig;
pub use evaluation::{EvalContext, EvalPoint, EvalSetup, Evaluation, Workload};
pub use evaluator::{Evaluator, TEST, metric_names, test_metric_names};

crate::parts::register_list! {
    pub static EVALUATIONS: dyn Evaluation {
        loss::HeldOutLoss,
        streak::Streak,
        acceptance::Acceptance,
        benchmarks::Tasks,
        samples::Samples,
    }
}

/// The declaration of a metric that some evaluation gives.
pub fn metric(name: &str) -> Option<crate::metric::Metric> {
    evaluator::find(EVALUATIONS, name)
}
