//! Running a run's evaluations together.

use std::rc::Rc;

use super::config::EvalConfig;
use super::evaluation::{EvalContext, EvalSetup, Evaluation};
use crate::data::Dataset;
use crate::error::Result;
use crate::generate::Engine;
use crate::metric::{Metric, Metrics};
use crate::models::{BaseModel, Model};
use crate::teacher::Teacher;

const AVERAGED: &str = "eval.ema.";

fn of_average(metric: &str) -> String {
    metric.replacen("eval.", AVERAGED, 1)
}

fn of_source(metric: &str, source: &str) -> String {
    metric.replacen("eval.", &format!("eval.{source}."), 1)
}

/// A source's metric is declared as that of all the sources is.
pub(super) fn find(evaluations: &[&dyn Evaluation], name: &str) -> Option<Metric> {
    let declared = |name: &str| {
        evaluations.iter().flat_map(|evaluation| evaluation.metrics()).find(|metric| metric.matches(name))
    };
    let name = name.replacen(AVERAGED, "eval.", 1);
    declared(&name).or_else(|| declared(&format!("eval.{}", name.strip_prefix("eval.")?.split_once('.')?.1)))
}

/// The metrics that these evaluations give.
pub fn metric_names(evaluations: &[&dyn Evaluation], setup: &EvalSetup, has_ema: bool) -> Vec<String> {
    let mut names = Vec::new();
    for evaluation in evaluations {
        let mut own = evaluation.names(setup);
        let untimed = Vec::from_iter(
            own.iter()
                .filter(|name| find(evaluations, name).is_some_and(|metric| !metric.is_timing))
                .cloned(),
        );
        own.extend(
            setup.sources.iter().flat_map(|source| untimed.iter().map(|name| of_source(name, source))),
        );
        names.extend(own.iter().cloned());
        if has_ema && evaluation.covers_averages() {
            names.extend(own.iter().map(|name| of_average(name)));
        }
    }
    names
}

/// The target is loaded for each evaluation, and shares its weights with the loop's if that holds it anyway.
type Load<T> = Option<Rc<dyn Fn() -> Result<Rc<T>>>>;

pub struct Evaluator<'a> {
    pub evaluations: &'a [&'static dyn Evaluation],
    pub context: EvalContext<'a>,
    /// The held-out samples of each of the setup's `sources`.
    pub sources: &'a [Dataset],
    pub teacher: Load<dyn Teacher>,
    pub engine: Load<Engine>,
}

impl Evaluator<'_> {
    pub fn config(&self) -> &EvalConfig {
        &self.context.setup.config
    }

    /// With a `timed_target`, it also measures the wall-clock speed-up.
    pub fn run(&self, model: &dyn Model, timed_target: Option<&BaseModel>) -> Result<Metrics> {
        self.run_some(model, timed_target, |_| true)
    }

    /// The metrics of a model that holds the averaged weights.
    pub fn run_averaged(&self, model: &dyn Model) -> Result<Metrics> {
        let metrics = self.run_some(model, None, |evaluation| evaluation.covers_averages())?;
        Ok(metrics.into_iter().map(|(name, value)| (of_average(&name), value)).collect())
    }

    fn run_some(
        &self,
        model: &dyn Model,
        timed_target: Option<&BaseModel>,
        wanted: fn(&dyn Evaluation) -> bool,
    ) -> Result<Metrics> {
        let teacher = self.teacher.as_ref().map(|load| load()).transpose()?;
        let engine = self.engine.as_ref().map(|load| load()).transpose()?;
        let context = EvalContext {
            teacher: teacher.as_deref(),
            engine: engine.as_deref(),
            timed_target,
            ..self.context
        };
        let mut metrics = Metrics::new();
        for evaluation in self.evaluations.iter().filter(|evaluation| wanted(**evaluation)) {
            metrics.extend(evaluation.run(&context, model)?);
            for (source, data) in context.setup.sources.iter().zip(self.sources) {
                let own = evaluation.run(&EvalContext { data, timed_target: None, ..context }, model);
                let own = own.map_err(|error| if error.is_stop() { error } else { error.within(source) })?;
                metrics.extend(own.into_iter().map(|(name, value)| (of_source(&name, source), value)));
            }
        }
        Ok(metrics)
    }

    /// An evaluation in one line.
    pub fn describe(&self, metrics: &Metrics) -> String {
        let each = metrics.iter().filter_map(|(name, &value)| {
            let metric = find(self.evaluations, name).filter(|metric| !metric.is_detail)?;
            Some(format!("{} {}", name.trim_start_matches("eval."), metric.show(value)))
        });
        Vec::from_iter(each).join(", ")
    }
}
