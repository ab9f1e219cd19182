//! Running a run's evaluations together.

use std::rc::Rc;

use super::config::EvalConfig;
use super::evaluation::{EvalContext, EvalPoint, EvalSetup, Evaluation};
use crate::data::{Dataset, Order};
use crate::error::Result;
use crate::generate::Engine;
use crate::metric::{Metric, Metrics};
use crate::models::{BaseModel, Model};
use crate::teacher::Teacher;

const EMA: &str = "eval.ema.";
/// What the metrics of `[eval.test]` begin with.
pub const TEST: &str = "test.";

fn of_ema(metric: &str) -> String {
    metric.replacen("eval.", EMA, 1)
}

fn of_source(metric: &str, source: &str) -> String {
    metric.replacen("eval.", &format!("eval.{source}."), 1)
}

fn of_test(metric: &str) -> String {
    metric.replacen("eval.", TEST, 1)
}

/// A metric's declaration. `test.loss`, `eval.ema.loss` and `eval.SOURCE.loss` all share that of `eval.loss`, and a
/// task's metrics are looked up in the same way.
pub(super) fn find(evaluations: &[&dyn Evaluation], name: &str) -> Option<Metric> {
    let declared = |name: &str| {
        evaluations.iter().flat_map(|evaluation| evaluation.metrics()).find(|metric| metric.matches(name))
    };
    let name = match name.strip_prefix(TEST) {
        Some(rest) => format!("eval.{rest}"),
        None => name.replacen(EMA, "eval.", 1),
    };
    match name.strip_prefix("eval.").and_then(|rest| rest.split_once('.')) {
        Some((part, rest)) if !part.starts_with("slot_") => declared(&format!("eval.{rest}")),
        _ => declared(&name),
    }
}

/// The metrics that these evaluations give.
pub fn metric_names(evaluations: &[&dyn Evaluation], setup: &EvalSetup, has_ema: bool) -> Vec<String> {
    let mut names = Vec::new();
    for evaluation in evaluations {
        let mut own = evaluation.names(setup);
        let untimed = Vec::from_iter(
            own.iter()
                .filter(|name| {
                    evaluation.reads_samples()
                        && find(evaluations, name).is_some_and(|metric| !metric.is_timing)
                })
                .cloned(),
        );
        own.extend(
            setup.sources.iter().flat_map(|source| untimed.iter().map(|name| of_source(name, source))),
        );
        names.extend(own.iter().cloned());
        if has_ema && evaluation.runs_on_ema() {
            names.extend(own.iter().map(|name| of_ema(name)));
        }
    }
    names
}

/// The metrics that they give on the test data.
pub fn test_metric_names(evaluations: &[&dyn Evaluation], setup: &EvalSetup) -> Vec<String> {
    let names = evaluations.iter().flat_map(|evaluation| evaluation.names(setup));
    names
        .filter(|name| find(evaluations, name).is_some_and(|metric| !metric.is_timing))
        .map(|name| of_test(&name))
        .collect()
}

/// Loads the target for an evaluation. It shares the training loop's weights if the loop has them loaded.
type Load<T> = Option<Rc<dyn Fn() -> Result<Rc<T>>>>;

pub struct Evaluator<'a> {
    pub evaluations: &'a [&'static dyn Evaluation],
    pub context: EvalContext<'a>,
    /// The held-out samples of each of the setup's `sources`.
    pub sources: &'a [Dataset],
    /// The test data, and the evaluations that read it.
    pub test: Option<(&'a Dataset, &'a [&'static dyn Evaluation])>,
    pub teacher: Load<dyn Teacher>,
    pub engine: Load<Engine>,
}

impl Evaluator<'_> {
    pub fn config(&self) -> &EvalConfig {
        &self.context.setup.config
    }

    /// With a `timed_target`, it also measures the wall-clock speed-up.
    pub fn run(
        &self,
        model: &dyn Model,
        moment: EvalPoint,
        timed_target: Option<&BaseModel>,
    ) -> Result<Metrics> {
        self.run_some(model, moment, timed_target, |_| true)
    }

    /// The `eval.ema.*` metrics, of a model that has the EMA weights swapped in.
    pub fn run_averaged(&self, model: &dyn Model) -> Result<Metrics> {
        let metrics =
            self.run_some(model, EvalPoint::Unlogged, None, |evaluation| evaluation.runs_on_ema())?;
        Ok(metrics.into_iter().map(|(name, value)| (of_ema(&name), value)).collect())
    }

    fn run_some(
        &self,
        model: &dyn Model,
        moment: EvalPoint,
        timed_target: Option<&BaseModel>,
        wanted: fn(&dyn Evaluation) -> bool,
    ) -> Result<Metrics> {
        let teacher = self.teacher.as_ref().map(|load| load()).transpose()?;
        let engine = self.engine.as_ref().map(|load| load()).transpose()?;
        let context = EvalContext {
            teacher: teacher.as_deref(),
            engine: engine.as_deref(),
            moment,
            timed_target,
            ..self.context
        };
        let mut metrics = Metrics::new();
        for evaluation in self.evaluations.iter().filter(|evaluation| wanted(**evaluation)) {
            metrics.extend(evaluation.run(&context, model)?);
            for (source, data) in
                context.setup.sources.iter().zip(self.sources).filter(|_| evaluation.reads_samples())
            {
                let own = evaluation.run(&EvalContext { data, timed_target: None, ..context }, model);
                let own = own.map_err(|error| if error.is_stop() { error } else { error.within(source) })?;
                metrics.extend(own.into_iter().map(|(name, value)| (of_source(&name, source), value)));
            }
        }
        if let (EvalPoint::Final(_), Some((data, evaluations))) = (moment, self.test) {
            // All of it is read, in order.
            let config = EvalConfig { order: Order::Sequential, batches: None, ..self.config().clone() };
            let setup = &EvalSetup { config, ..context.setup.clone() };
            for evaluation in evaluations {
                let own =
                    evaluation.run(&EvalContext { setup, data, timed_target: None, ..context }, model)?;
                metrics.extend(own.into_iter().map(|(name, value)| (of_test(&name), value)));
            }
        }
        Ok(metrics)
    }

    /// Formats the metrics as one line of progress.
    pub fn describe(&self, metrics: &Metrics) -> String {
        let each = metrics.iter().filter_map(|(name, &value)| {
            let metric = find(self.evaluations, name)
                .filter(|metric| !metric.is_detail && !name.ends_with("_error"))?;
            Some(format!("{} {}", name.trim_start_matches("eval."), metric.show(value)))
        });
        Vec::from_iter(each).join(", ")
    }
}
