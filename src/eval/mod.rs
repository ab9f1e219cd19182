//! Evaluation on held-out data.

mod config;
mod evaluation;
mod evaluator;

mod speed;
#[cfg(test)]
mod tests;
mod timings;

pub use config::EvalConfig;
pub use evaluation::{EvalContext, EvalSetup, Evaluation, Workload};
pub use evaluator::{Evaluator, metric_names};

crate::parts::register_list! {
    pub static EVALUATIONS: dyn Evaluation {
        loss::HeldOutLoss,
        streak::Streak,
        acceptance::Acceptance,
    }
}

/// The declaration of a metric that some evaluation gives.
pub fn metric(name: &str) -> Option<crate::metric::Metric> {
    evaluator::find(EVALUATIONS, name)
}
