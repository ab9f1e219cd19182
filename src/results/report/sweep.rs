//! The page of a sweep.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;
use serde_json::json;

use super::chart::{Chart, Scale, Series};
use super::effects;
use super::page::{cells, write};
use crate::error::Result;
use crate::eval::loss::LOSS;
use crate::results::catalog::{self, PARAMETERS, TRAINED_PARAMETERS, show};
use crate::results::conclusion::{Combination, Conclusion};
use crate::results::curves::{Curves, curves, totals};
use crate::results::score::Score;
use crate::results::standings::{Entry, REPORT, Standings, TRIALS};
use crate::results::summary::stored_name;
use crate::train::step::OPTIMIZER_LR;
use crate::train::trainer::SMOOTHED_LOSS;

/// More curves than this are hard to tell apart.
const MAX_CURVES: usize = 6;
const X_AXES: [(&str, Scale); 3] =
    [("step", Scale::Integer), ("tokens", Scale::Integer), ("seconds of training", Scale::Linear)];

/// The mean of the seeds' curves against one of `X_AXES`, with a band from the lowest seed to the highest.
fn banded(name: &str, seeds: &[Curves], metric: &str, x_axis: usize) -> Series {
    let mut by_step: BTreeMap<u64, Vec<(f64, f64)>> = BTreeMap::new();
    for curves in seeds {
        let totals = totals(curves);
        for &(step, value) in curves.get(metric).into_iter().flatten() {
            let [tokens, seconds] = totals.get(&(step as u64)).copied().unwrap_or_default();
            by_step.entry(step as u64).or_default().push(([step, tokens, seconds][x_axis], value));
        }
    }
    // The untrained model's value would squash the rest of the curve.
    if by_step.len() > 3 {
        by_step.remove(&0);
    }
    let each = by_step.values().filter(|points| points.len() == seeds.len()).filter_map(|points| {
        let (xs, ys) = (points.iter().map(|point| point.0), points.iter().map(|point| point.1));
        let (x, (low, high)) = (Score::of(xs)?.mean, ys.clone().minmax().into_option()?);
        Some(((x, Score::of(ys)?.mean), (x, low), (x, high)))
    });
    let (means, low, high) = each.collect();
    Series {
        band: if seeds.len() > 1 { [low, high] } else { Default::default() },
        ..Series::curve(name.into(), means)
    }
}

/// The curves of the best combinations that have started.
fn overlaid_curves(conclusion: &Conclusion, folder: &Path) -> Vec<Chart> {
    let standings = conclusion.standings;
    let logs = conclusion.combinations.iter().filter_map(|Combination { trials, .. }| {
        let seeds = Vec::from_iter(
            trials.iter().filter_map(|entry| curves(&folder.join(TRIALS).join(&entry.id)).ok()),
        );
        let name = standings.settings(trials[0]).iter().map(|(_, label)| label).join(", ");
        (!seeds.is_empty()).then_some((name, seeds))
    });
    let logs = Vec::from_iter(logs.take(MAX_CURVES));
    let metrics = [standings.goal.metric.as_str(), LOSS.name, SMOOTHED_LOSS.name].into_iter().unique();
    let charts = metrics.cartesian_product(0..X_AXES.len()).filter_map(|(metric, x_axis)| {
        let series = logs.iter().map(|(name, seeds)| banded(name, seeds, metric, x_axis));
        Chart::new(metric, X_AXES[x_axis].0, X_AXES[x_axis].1, series.collect())
    });
    charts.collect()
}

/// A row for each combination, the best first.
fn ranking(standings: &Standings) -> Vec<Vec<String>> {
    let metric = &standings.goal.metric;
    let has_frozen =
        |entry: &Entry| entry.metrics.get(TRAINED_PARAMETERS.name) != entry.metrics.get(PARAMETERS.name);
    let mut counts = vec![PARAMETERS.name];
    if standings.trials.iter().any(has_frozen) {
        counts.push(TRAINED_PARAMETERS.name);
    }
    let names =
        ["rank"].into_iter().chain(standings.axes.iter().map(String::as_str)).chain([metric.as_str()]);
    let heading = names.chain(counts.iter().copied()).chain(["steps", "status"]).map(String::from).collect();
    let rows = (1..).zip(standings.ranking()).map(|(rank, group): (usize, _)| {
        let first = &standings.trials[group.trials[0]];
        let counts = counts.iter().map(|name| {
            first.metrics.get(*name).map(|&count| indicatif::HumanCount(count as u64).to_string())
        });
        let values = [group.score.map(|score| score.show(metric))]
            .into_iter()
            .chain(counts)
            .map(Option::unwrap_or_default);
        let rank = if standings.goal.ranks { rank.to_string() } else { String::new() };
        let ending = [group.steps.to_string(), stored_name(&group.status)];
        [rank].into_iter().chain(first.labels.clone()).chain(values).chain(ending).collect()
    });
    [heading].into_iter().chain(rows).collect()
}

pub fn write_sweep(folder: &Path, standings: &Standings) -> Result<()> {
    let conclusion = Conclusion::of(standings, folder);
    let mut metrics = standings.metric_names();
    metrics.retain(|name| {
        **name == standings.goal.metric || !catalog::metric(name).is_detail && !OPTIMIZER_LR.matches(name)
    });
    let trials = standings.ranked_trials().into_iter().map(|entry| {
        let values =
            metrics.iter().map(|&name| entry.metrics.get(name).map(|&value| (value, show(name, value))));
        let has_report = folder.join(TRIALS).join(&entry.id).join(REPORT).exists();
        json!({ "entry": entry, "metrics": Vec::from_iter(values), "has_report": has_report })
    });
    let context = json!({
        "name": standings.name, "id": standings.id, "headline": standings.headline(), "axes": standings.axes,
        "sentences": conclusion.sentences(str::to_owned), "pause": conclusion.pause, "ranking": ranking(standings),
        "effects": conclusion.effects.as_ref().map(|fitted| effects::context(fitted, &standings.goal)),
        "others": standings.others_table(str::to_owned).as_ref().map(cells), "others_title": Standings::OTHERS,
        "metrics": metrics, "trials": Vec::from_iter(trials), "curves": overlaid_curves(&conclusion, folder),
    });
    write(folder, include_str!("sweep.html"), context)
}
