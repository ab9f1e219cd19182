//! The page of a run.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use serde_json::json;

use super::chart::{Chart, Scale, Series};
use super::page::{cells, write};
use crate::error::Result;
use crate::eval::acceptance::SLOT_ACCEPTANCE;
use crate::eval::loss::{LOSS, SLOT_ACCURACY};
use crate::eval::texts;
use crate::results::catalog;
use crate::results::curves::curves;
use crate::results::summary::Summary;
use crate::train::step::{LR, OPTIMIZER_LR, TERM};

/// One node of a run's graph.
#[derive(Serialize)]
pub struct Part {
    pub phase: String,
    pub name: String,
    pub detail: String,
    pub reads: Vec<String>,
    pub gives: Vec<String>,
}

pub fn write_run(folder: &Path, summary: &Summary, graph: &[Part], recipe: &str) -> Result<()> {
    let mut curves = if summary.steps > 0 { curves(folder)? } else { Default::default() };
    // These would only repeat another curve.
    if curves.keys().filter(|name| TERM.matches(name)).count() == 1 {
        curves.retain(|name, _| !TERM.matches(name));
    }
    if curves.keys().any(|name| OPTIMIZER_LR.matches(name)) {
        curves.remove(LR.name);
    }
    let mut by_title: BTreeMap<&str, Vec<Series>> = BTreeMap::new();
    for (name, points) in curves {
        if let Some(title) = catalog::metric(&name).chart.filter(|_| !name.starts_with(crate::eval::TEST)) {
            by_title.entry(title).or_default().push(Series::curve(name, points));
        }
    }
    let loss = LOSS.chart.and_then(|title| by_title.remove_entry(title));
    let charts = loss
        .into_iter()
        .chain(by_title)
        .map(|(title, series)| Chart::new(title, "step", Scale::Integer, series));
    let by_slot =
        [(SLOT_ACCURACY, "accuracy with teacher forcing"), (SLOT_ACCEPTANCE, "acceptance rate in decoding")];
    let by_slot = by_slot.map(|(metric, name)| {
        Series::curve(name.into(), (1..).map(f64::from).zip(summary.by_slot(metric)).collect())
    });
    let charts = charts.chain([Chart::new(
        "Accuracy and acceptance",
        "draft slot (position in the draft)",
        Scale::Integer,
        by_slot.into(),
    )]);
    let context = json!({
        "name": summary.name, "id": summary.id, "headline": summary.headline(), "remarks": summary.remarks(),
        "metrics": cells(&summary.table()), "charts": Vec::from_iter(charts.flatten()),
        "phases": Vec::from_iter(graph.chunk_by(|a, b| a.phase == b.phase)), "recipe": recipe,
        "texts": texts::read(folder),
    });
    write(folder, include_str!("run.html"), context)
}
