//! The pages of a run and of a sweep.

use std::collections::BTreeMap;
use std::path::Path;

use minijinja::{Environment, Value};
use serde::Serialize;
use serde_json::json;

use super::chart::{Chart, Scale, Series};
use crate::error::{FileContext, Result};
use crate::eval::acceptance::SLOT_ACCEPTANCE;
use crate::eval::loss::{LOSS, SLOT_ACCURACY};
use crate::io::atomic;
use crate::results::catalog::{self, show};
use crate::results::curves::{Curves, curves};
use crate::results::standings::{Entry, REPORT, Standings, State, TRIALS};
use crate::results::summary::Summary;
use crate::train::step::{LR, OPTIMIZER_LR, TERM};
use crate::train::trainer::SMOOTHED_LOSS;

const STEPS: Scale = Scale::Whole { joined: true };
/// As many as the charts have colours.
const OVERLAID: usize = 9;

/// One node of a run's graph.
#[derive(Serialize)]
pub struct Part {
    pub phase: String,
    pub name: String,
    pub detail: String,
    pub reads: Vec<String>,
    pub gives: Vec<String>,
}

fn write(folder: &Path, page: &str, context: serde_json::Value) -> Result<()> {
    let (mut templates, path) = (Environment::new(), folder.join(REPORT));
    templates.add_template("base.html", include_str!("base.html")).writing(&path)?;
    // The name's ending turns escaping on.
    let text = templates.render_named_str(REPORT, page, Value::from(minijinja::value::Serde(context)));
    atomic::write(&path, text.writing(&path)?)
}

fn cells(table: &comfy_table::Table) -> Vec<Vec<String>> {
    table
        .header()
        .into_iter()
        .chain(table.row_iter())
        .map(|row| row.cell_iter().map(|cell| cell.content()).collect())
        .collect()
}

pub fn write_run(folder: &Path, summary: &Summary, graph: &[Part], recipe: &str) -> Result<()> {
    let mut curves = curves(folder)?;
    // These would only repeat another curve.
    if curves.keys().filter(|name| TERM.matches(name)).count() == 1 {
        curves.retain(|name, _| !TERM.matches(name));
    }
    if curves.keys().any(|name| OPTIMIZER_LR.matches(name)) {
        curves.remove(LR.name);
    }
    let mut by_title: BTreeMap<&str, Vec<Series>> = BTreeMap::new();
    for (name, points) in curves {
        if let Some(title) = catalog::metric(&name).chart {
            by_title.entry(title).or_default().push((name, points));
        }
    }
    let loss = LOSS.chart.and_then(|title| by_title.remove_entry(title));
    let charts =
        loss.into_iter().chain(by_title).map(|(title, series)| Chart::new(title, "step", STEPS, series));
    let by_slot = [
        (SLOT_ACCURACY, "accuracy, given the true text"),
        (SLOT_ACCEPTANCE, "share of rounds that accept it"),
    ];
    let by_slot = by_slot
        .map(|(metric, name)| (name.to_owned(), (1..).map(f64::from).zip(summary.by_slot(metric)).collect()));
    let charts = charts.chain([Chart::new("Acceptance by slot", "draft slot", STEPS, by_slot.into())]);
    let context = json!({
        "name": summary.name, "id": summary.id, "headline": summary.headline(), "remarks": summary.remarks(),
        "metrics": cells(&summary.table()), "charts": Vec::from_iter(charts.flatten()),
        "phases": Vec::from_iter(graph.chunk_by(|a, b| a.phase == b.phase)), "recipe": recipe,
    });
    write(folder, include_str!("run.html"), context)
}

/// The goal against one axis: on a number line if its values are numbers, and else side by side.
fn against_axis(standings: &Standings, axis: usize) -> Option<Chart> {
    let (name, metric) = (&standings.axes[axis], &standings.goal.metric);
    let finished = standings.trials.iter().filter(|entry| entry.status == State::Finished);
    let scored: Vec<(&Entry, f64)> =
        finished.filter_map(|entry| Some((entry, *entry.metrics.get(metric)?))).collect();
    let numbers: Option<Vec<(f64, f64)>> =
        scored.iter().map(|(entry, score)| Some((entry.values.get(name)?.as_f64()?, *score))).collect();
    if let Some(points) = numbers {
        let [low, high] =
            [f64::min, f64::max].map(|pick| points.iter().map(|point| point.0).reduce(pick).unwrap_or(0.0));
        let scale = if low > 0.0 && high >= 8.0 * low { Scale::Logarithmic } else { Scale::Linear };
        return Chart::new(metric, name, scale, vec![(String::new(), points)]);
    }
    let mut series: Vec<Series> = Vec::new();
    for (entry, score) in scored {
        let place = series.iter().position(|(label, _)| *label == entry.labels[axis]).unwrap_or(series.len());
        series.extend((place == series.len()).then(|| (entry.labels[axis].clone(), Vec::new())));
        series[place].1.push((place as f64 + 1.0, score));
    }
    let numbered = (1..).zip(series).map(|(number, (label, points))| (format!("{number}: {label}"), points));
    Chart::new(metric, name, Scale::Whole { joined: false }, numbered.collect())
}

pub fn write_sweep(folder: &Path, standings: &Standings) -> Result<()> {
    let ranking = standings.ranking();
    let leaders = ranking
        .iter()
        .filter(|group| group.score.is_some())
        .take(OVERLAID)
        .map(|group| &standings.trials[group.trials[0]]);
    let logs: Vec<(String, Curves)> = leaders
        .map(|entry| {
            (entry.labels.join(", "), curves(&folder.join(TRIALS).join(&entry.id)).unwrap_or_default())
        })
        .collect();
    let mut shown = vec![SMOOTHED_LOSS.name, LOSS.name];
    shown
        .extend((!shown.contains(&standings.goal.metric.as_str())).then_some(standings.goal.metric.as_str()));
    let overlaid = shown.into_iter().filter_map(|metric| {
        let series =
            logs.iter().filter_map(|(label, curves)| Some((label.clone(), curves.get(metric)?.clone())));
        Chart::new(metric, "step", STEPS, series.collect())
    });
    let mut metrics = standings.metric_names();
    metrics.retain(|name| {
        **name == standings.goal.metric || !catalog::metric(name).is_detail && !OPTIMIZER_LR.matches(name)
    });
    let trials = standings.ranked_trials().into_iter().map(|entry| {
        let figures =
            metrics.iter().map(|&name| entry.metrics.get(name).map(|&value| (value, show(name, value))));
        json!({ "entry": entry, "figures": Vec::from_iter(figures) })
    });
    let context = json!({
        "name": standings.name, "id": standings.id, "headline": standings.headline(), "axes": standings.axes,
        "ranking": (ranking.len() < standings.trials.len()).then(|| cells(&standings.table(str::to_owned))),
        "others": standings.others_table(str::to_owned).as_ref().map(cells), "others_title": Standings::OTHERS,
        "metrics": metrics, "trials": Vec::from_iter(trials), "curves": Vec::from_iter(overlaid), "leaders": logs.len(),
        "by_axis": Vec::from_iter((0..standings.axes.len()).filter_map(|axis| against_axis(standings, axis))),
    });
    write(folder, include_str!("sweep.html"), context)
}
