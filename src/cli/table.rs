//! `runner table`

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use clap::Args;
use itertools::Itertools;
use serde_json::Value;

use super::compare::check_metrics;
use super::names;
use super::output::label;
use super::record::Record;
use crate::error::{Error, Result, suggest};
use crate::graph::Environment;
use crate::metric::{Better, Metrics};
use crate::recipe::{Meaning, Settings};
use crate::results::{
    Column, Goal, MetricTable, Row, Score, Standings, State, Status, TRIALS, TableFormat, headline_metrics,
    metric,
};

#[derive(Args)]
pub struct TableArguments {
    /// Sweeps and runs, each given by its folder, the start of its id, or its recipe
    #[arg(value_name = "SWEEP_OR_RUN", required = true)]
    sources: Vec<PathBuf>,
    /// The metrics to show [default: the one that a sweep ranks by, or a run's main metric]
    #[arg(long, value_name = "M,...", value_delimiter = ',')]
    metrics: Vec<String>,
    /// Group by these axes, and average over the others
    #[arg(long, value_name = "AXIS,...", value_delimiter = ',')]
    by: Vec<String>,
    /// The output format
    #[arg(long, value_enum, default_value = "text")]
    format: TableFormat,
}

struct Run {
    id: String,
    /// Its sweep's axes, each with its value and its label for display.
    axes: Vec<(String, (Value, String))>,
    /// `None` unless it has finished.
    metrics: Option<Metrics>,
    /// `None` if the trial's folder is gone, and only the sweep's own records are left.
    settings: Option<Settings>,
    meaning: Option<Meaning>,
}

struct Source {
    name: String,
    goal: Option<Goal>,
    runs: Vec<Run>,
}

impl Source {
    fn read(folder: &Path) -> Result<Self> {
        let Some(sweep) = Standings::read(folder)? else {
            let record = Record::read(folder)?;
            let (settings, meaning, summary) =
                (Some(record.settings()), Some(record.meaning()), record.summary);
            let metrics = (summary.status == Status::Finished).then_some(summary.metrics);
            let runs = vec![Run { id: summary.id, axes: Vec::new(), metrics, settings, meaning }];
            return Ok(Self { name: summary.name, goal: None, runs });
        };
        let runs = sweep.trials.iter().map(|entry| {
            let record = Record::read(&folder.join(TRIALS).join(&entry.id)).ok();
            let value = |axis: &String| entry.values.get(axis).cloned().unwrap_or_default();
            let axes = sweep.axes.iter().zip(&entry.labels).filter(|(axis, _)| *axis != "seed");
            Run {
                id: entry.id.clone(),
                axes: axes.map(|(axis, label)| (axis.clone(), (value(axis), label.clone()))).collect(),
                metrics: (entry.status == State::Finished).then(|| entry.metrics.clone()),
                settings: record.as_ref().map(Record::settings),
                meaning: record.as_ref().map(Record::meaning),
            }
        });
        Ok(Self { runs: runs.collect(), name: sweep.name, goal: Some(sweep.goal) })
    }
}

impl Run {
    fn value(&self, key: &str) -> (Value, String) {
        let own = self.axes.iter().find(|(axis, _)| axis == key).map(|(_, own)| own.clone());
        own.unwrap_or_else(|| {
            let value = self.settings.as_ref().and_then(|own| own.0.get(key)).cloned().unwrap_or_default();
            (value.clone(), label(&value))
        })
    }
}

/// The sweeps' axes, and whatever else tells the sources apart, so that only seeds share a row.
fn axes(sources: &mut [Source]) -> Vec<String> {
    let own = Vec::from_iter(
        sources.iter().flat_map(|source| &source.runs[0].axes).map(|(axis, _)| axis.clone()).unique(),
    );
    let mut shared = Vec::new();
    for source in sources.iter() {
        let all = Vec::from_iter(source.runs.iter().filter_map(|run| run.settings.as_ref()));
        let (mut settings, varying) =
            (all.first().copied().cloned().unwrap_or_default(), Settings::differing(&all));
        settings.0.retain(|key, _| key != "seed" && !own.contains(key));
        shared.push((settings, varying, all.is_empty()));
    }
    let varying: HashSet<String> = shared.iter().flat_map(|(_, varying, _)| varying.clone()).collect();
    let is_complete = shared.iter().all(|(.., is_unknown)| !is_unknown)
        && sources
            .iter()
            .map(|source| source.runs[0].axes.iter().map(|own| &own.0).collect_vec())
            .all_equal();
    shared.iter_mut().for_each(|(settings, ..)| settings.0.retain(|key, _| !varying.contains(key)));
    let others = Settings::distinguishing(&Vec::from_iter(shared.iter().map(|(settings, ..)| settings)));
    let mut axes = [others, own].concat();
    let is_mixed = |runs: &Vec<&Run>| {
        let mut settings = Vec::from_iter(runs.iter().filter_map(|run| run.settings.clone()));
        settings.iter_mut().for_each(|own| drop(own.0.remove("seed")));
        !Settings::distinguishing(&Vec::from_iter(&settings)).is_empty()
    };
    let runs = sources.iter().flat_map(|source| &source.runs);
    let rows = runs.into_group_map_by(|run| Vec::from_iter(axes.iter().map(|axis| run.value(axis).1)));
    if axes.is_empty() || sources.len() > 1 && (!is_complete || rows.values().any(is_mixed)) {
        let are_distinct = sources.iter().map(|source| &source.name).all_unique() || axes.is_empty();
        for (number, source) in (1..).zip(sources) {
            let name = if are_distinct { source.name.clone() } else { format!("{} ({number})", source.name) };
            source
                .runs
                .iter_mut()
                .for_each(|run| run.axes.push(("name".into(), (name.clone().into(), name.clone()))));
        }
        axes.insert(0, "name".into());
    }
    axes
}

fn difference(name: &str, runs: &[&Run]) -> Option<&'static str> {
    let having = runs.iter().filter(|run| run.metrics.as_ref().is_some_and(|own| own.contains_key(name)));
    Meaning::difference(name, &Vec::from_iter(having.filter_map(|run| run.meaning.as_ref())))
        .map(|basis| basis.difference())
}

fn row(runs: &[&Run], axes: &[String], metrics: &[String]) -> Result<Row> {
    let finished = Vec::from_iter(runs.iter().filter_map(|run| run.metrics.as_ref()));
    let scores = metrics.iter().map(|name| match difference(name, runs) {
        Some(why) => Err(Error::input(format!("`{name}` cannot be averaged over runs that {why}"))
            .hint("add that axis to --by")),
        None => Ok(Score::of(finished.iter().filter_map(|own| own.get(name).copied()))),
    });
    let settings = axes.iter().map(|axis| runs[0].value(axis)).collect();
    Ok(Row { settings, scores: scores.collect::<Result<_>>()?, finished: finished.len(), runs: runs.len() })
}

impl TableArguments {
    pub fn execute(self, environment: &Environment) -> Result<String> {
        let monitor = &environment.store.monitor;
        let folders: Vec<PathBuf> =
            self.sources.iter().map(|name| names::stored(name, environment)).collect::<Result<_>>()?;
        let mut sources: Vec<Source> =
            folders.iter().unique().map(|folder| Source::read(folder)).collect::<Result<_>>()?;
        sources.retain(|source| !source.runs.is_empty());
        let all = axes(&mut sources);
        if let Some(unknown) = self.by.iter().find(|axis| !all.contains(axis)) {
            return Err(Error::input(format!("there is no axis `{unknown}`")).hint(suggest(unknown, &all)));
        }
        let axes = if self.by.is_empty() { all } else { self.by.into_iter().unique().collect() };
        let runs = Vec::from_iter(sources.iter().flat_map(|source| &source.runs));
        let known = || runs.iter().filter_map(|run| run.metrics.as_ref()).flat_map(Metrics::keys);
        if known().next().is_none() {
            return Err(
                Error::input("no run has finished yet").hint("`runner report` shows runs in progress")
            );
        }
        check_metrics(&self.metrics, known())?;
        let goals = Vec::from_iter(sources.iter().filter_map(|source| source.goal.as_ref()));
        let mut metrics = if self.metrics.is_empty() {
            goals.iter().map(|goal| goal.metric.clone()).collect()
        } else {
            self.metrics
        };
        let headline = headline_metrics(known()).into_iter().next();
        if metrics.is_empty() {
            metrics.extend(headline.map(String::from));
        }
        let metrics = Vec::from_iter(metrics.into_iter().unique());

        let key = |run: &Run| Vec::from_iter(axes.iter().map(|axis| run.value(axis).1));
        let mut groups = runs.iter().copied().into_group_map_by(|run| key(run));
        // A run that two sources share counts once.
        let groups = runs
            .iter()
            .filter_map(|run| groups.remove(&key(run)))
            .map(|own| own.into_iter().unique_by(|run| &run.id).collect_vec());
        let rows: Vec<Row> = groups.map(|own| row(&own, &axes, &metrics)).collect::<Result<_>>()?;
        if rows.iter().any(|row| row.finished < row.runs) {
            monitor.warn("the means leave out runs that have failed, been stopped or not finished");
        }
        let columns = metrics.into_iter().map(|name| {
            let why = difference(&name, &runs);
            if let Some(why) = why {
                monitor.warn(format!("`{name}` is not comparable between the rows, since the runs {why}"));
            }
            let goal = goals.iter().find(|goal| goal.metric == name);
            let asked = goal
                .map(|goal| goal.ranks.then_some(if goal.maximize { Better::Higher } else { Better::Lower }));
            Column {
                better: asked
                    .unwrap_or(metric(&name).better)
                    .filter(|_| why.is_none() && !name.starts_with(crate::eval::TEST)),
                metric: name,
            }
        });
        Ok(MetricTable { columns: columns.collect(), axes, rows }.render(self.format))
    }
}
