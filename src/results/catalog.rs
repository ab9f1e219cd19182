//! Every metric that some part declares, by name.

use std::collections::BTreeSet;

use crate::eval;
use crate::metric::{Better, Metric, Unit};
use crate::stages::AGREEMENT;
use crate::train::log::{STEP_SECONDS, TOTAL_SECONDS, TOTAL_TOKENS};
use crate::train::step;
use crate::train::trainer::SMOOTHED_LOSS;

pub const TOKENS_PER_SECOND: Metric =
    Metric::new("perf.tokens_per_second", Unit::Number).better(Better::Higher).timing();
pub const TRAIN_SECONDS: Metric =
    Metric::new("perf.train_seconds", Unit::Number).better(Better::Lower).timing();
pub const PEAK_MEMORY: Metric =
    Metric::new("perf.peak_memory_bytes", Unit::Bytes).better(Better::Lower).timing();
pub const PEAK_DEVICE_MEMORY: Metric = Metric { name: "perf.peak_device_memory_bytes", ..PEAK_MEMORY };
pub const PARAMETERS: Metric = Metric::new("model.parameters", Unit::Count);
pub const TRAINED_PARAMETERS: Metric = Metric::new("model.trained_parameters", Unit::Count);
/// The metrics of the whole run that every summary has.
pub const SUMMARY_METRICS: [Metric; 6] =
    [PARAMETERS, TRAINED_PARAMETERS, TOTAL_TOKENS, TOKENS_PER_SECOND, TRAIN_SECONDS, PEAK_MEMORY];

/// A metric's declaration. An unknown name, which a later version may have stored, counts as a plain number.
pub fn metric(name: &str) -> Metric {
    let mut declared = step::METRICS.into_iter().chain(SUMMARY_METRICS).chain([
        SMOOTHED_LOSS,
        STEP_SECONDS,
        TOTAL_SECONDS,
        PEAK_DEVICE_MEMORY,
        AGREEMENT,
    ]);
    declared
        .find(|metric| metric.matches(name))
        .or_else(|| eval::metric(name))
        .unwrap_or(Metric::new("", Unit::Number))
}

/// The main metrics among `names`, the most important first.
pub fn headline_metrics<'a>(names: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
    let priority = |name: &str| match Vec::from_iter(name.split('.'))[..] {
        _ if name == eval::acceptance::ACCEPTANCE_LENGTH.name => Some(0),
        _ if name == eval::loss::LOSS.name => Some(1),
        ["eval", part, "accuracy" | "exact_match"] if part != "ema" && !part.starts_with("slot_") => Some(2),
        _ => (name == step::LOSS.name).then_some(3),
    };
    let sorted = BTreeSet::from_iter(names.filter_map(|name| Some((priority(name)?, name))));
    sorted.into_iter().map(|(_, name)| name).collect()
}

/// Formats a metric's value for display.
pub fn show(name: &str, value: f64) -> String {
    metric(name).show(value)
}
