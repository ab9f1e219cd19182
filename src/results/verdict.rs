//! A run's metrics beside those that a recipe expects, or that an earlier run recorded.

use std::collections::BTreeMap;
use std::path::Path;

use comfy_table::{Table, presets};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::catalog;
use super::curves;
use super::summary::{Summary, code_cell};
use crate::error::Result;
use crate::io::atomic;
use crate::metric::Metrics;
use crate::train::step::LOSS;

/// How far a reproduced figure that the recipe gives no tolerance for may move, as a share of itself.
const RELATIVE_TOLERANCE: f64 = 0.01;

pub const FILE: &str = "verdict.md";

pub type Expectations = BTreeMap<String, Expectation>;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Expectation {
    /// The figure; or a list, with one for each step from the first.
    pub value: Figures,
    /// The largest difference that passes.
    #[schemars(range(min = 0))]
    pub tolerance: f64,
    /// Where the figure comes from.
    pub source: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Figures {
    Last(f64),
    EachStep(#[schemars(length(min = 1))] Vec<f64>),
}

struct Line {
    metric: String,
    expected: f64,
    measured: Option<f64>,
    tolerance: f64,
    source: String,
}

impl Line {
    fn gap(&self) -> f64 {
        self.measured.map_or(f64::INFINITY, |measured| (measured - self.expected).abs())
    }

    fn passes(&self) -> bool {
        self.gap() <= self.tolerance
    }
}

pub struct Verdict(Vec<Line>);

impl Verdict {
    pub fn of_expectations(expectations: &Expectations, summary: &Summary, folder: &Path) -> Result<Self> {
        let mut lines = Vec::new();
        for (metric, Expectation { value, tolerance, source }) in expectations {
            let line = |metric, expected, measured| Line {
                metric,
                expected,
                measured,
                tolerance: *tolerance,
                source: source.clone().unwrap_or_default(),
            };
            match value {
                Figures::Last(value) => {
                    lines.push(line(metric.clone(), *value, summary.metrics.get(metric).copied()))
                }
                Figures::EachStep(values) => {
                    let series = curves::series(folder, metric)?;
                    lines.extend((1..).zip(values).map(|(step, &value)| {
                        line(format!("{metric}, step {step}"), value, series.get(&step).copied())
                    }));
                }
            }
        }
        Ok(Self(lines))
    }

    /// The recorded metrics; and, given both runs' folders, the step at which the training losses are furthest apart.
    pub fn of_record(
        expectations: &Expectations,
        [recorded, measured]: [&Metrics; 2],
        folders: Option<[&Path; 2]>,
    ) -> Result<Self> {
        let line = |metric: &str, label: String, expected: f64, measured| {
            let tolerance =
                expectations.get(metric).map_or(RELATIVE_TOLERANCE * expected.abs(), |own| own.tolerance);
            Line { metric: label, expected, measured, tolerance, source: "the record".into() }
        };
        let figures = recorded.iter().filter(|(metric, _)| !catalog::metric(metric).is_timing);
        let mut lines: Vec<Line> = figures
            .map(|(metric, &value)| line(metric, metric.clone(), value, measured.get(metric).copied()))
            .collect();
        let Some([record, folder]) = folders else { return Ok(Self(lines)) };
        let (loss, again) = (LOSS.name, curves::series(folder, LOSS.name)?);
        let steps = curves::series(record, loss)?.into_iter().map(|(step, value)| {
            line(loss, format!("{loss}, step {step}"), value, again.get(&step).copied())
        });
        lines.extend(steps.max_by(|a, b| (!a.passes()).cmp(&!b.passes()).then(a.gap().total_cmp(&b.gap()))));
        Ok(Self(lines))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn misses(&self) -> usize {
        self.0.iter().filter(|line| !line.passes()).count()
    }

    pub fn is_exact(&self) -> bool {
        self.0.iter().all(|line| line.gap() == 0.0)
    }

    /// `text` presents what users wrote.
    pub fn table(&self, text: fn(&str) -> String) -> Table {
        let number = |value: f64| {
            if value == 0.0 || value.abs() >= 1e-3 { format!("{value:.4}") } else { format!("{value:.2e}") }
        };
        let mut table = Table::new();
        table.set_header(["metric", "expected", "measured", "tolerance", "source", "verdict"]);
        for line in &self.0 {
            let (measured, verdict) =
                (line.measured.map_or("none".into(), number), if line.passes() { "pass" } else { "MISS" });
            table.add_row([
                text(&line.metric),
                number(line.expected),
                measured,
                number(line.tolerance),
                text(&line.source),
                verdict.into(),
            ]);
        }
        table
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut table = self.table(code_cell);
        atomic::write(&folder.join(FILE), format!("{}\n", table.load_style(presets::ASCII_MARKDOWN)))
    }
}
