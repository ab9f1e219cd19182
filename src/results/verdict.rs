//! Checking a run's metrics against those in its recipe's `[expect]`, or those that an earlier run recorded.

use std::collections::BTreeMap;
use std::path::Path;

use comfy_table::{Table, presets};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::catalog;
use super::curves;
use super::escape::{Escape, code_cell};
use super::summary::Summary;
use crate::error::Result;
use crate::io::atomic;
use crate::metric::{Metrics, Unit};
use crate::train::step::LOSS;

/// The relative tolerance for a reproduced metric that has none in the recipe.
const RELATIVE_TOLERANCE: f64 = 0.01;

pub const FILE: &str = "verdict.md";

pub type Expectations = BTreeMap<String, Expectation>;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Expectation {
    /// The expected final value; or a list with one value for each step, from step 1.
    pub value: ExpectedValue,
    /// The largest absolute difference that still passes.
    #[schemars(range(min = 0))]
    pub tolerance: f64,
    /// Where the expected value comes from, such as a paper or another program.
    pub source: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum ExpectedValue {
    Last(f64),
    EachStep(#[schemars(length(min = 1))] Vec<f64>),
}

struct Line {
    metric: String,
    unit: Unit,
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

    /// Formats a value as `[expect]` would have it, and with more digits than a summary shows.
    fn show(&self, value: f64) -> String {
        match self.unit {
            // The tolerance of a count may have decimals.
            Unit::Count | Unit::Bytes => ((value * 100.0).round() / 100.0).to_string(),
            Unit::Number | Unit::Fraction if value == 0.0 || value.abs() >= 1e-3 => format!("{value:.4}"),
            Unit::Number | Unit::Fraction => format!("{value:.2e}"),
        }
    }
}

pub struct Verdict(Vec<Line>);

impl Verdict {
    pub fn of_expectations(expectations: &Expectations, summary: &Summary, folder: &Path) -> Result<Self> {
        let mut lines = Vec::new();
        for (metric, Expectation { value, tolerance, source }) in expectations {
            let line = |label, expected, measured| Line {
                metric: label,
                unit: catalog::metric(metric).unit,
                expected,
                measured,
                tolerance: *tolerance,
                source: source.clone().unwrap_or_default(),
            };
            match value {
                ExpectedValue::Last(value) => {
                    lines.push(line(metric.clone(), *value, summary.metrics.get(metric).copied()))
                }
                ExpectedValue::EachStep(values) => {
                    let series = curves::series(folder, metric)?;
                    lines.extend((1..).zip(values).map(|(step, &value)| {
                        line(format!("{metric}, step {step}"), value, series.get(&step).copied())
                    }));
                }
            }
        }
        Ok(Self(lines))
    }

    /// Checks each recorded metric, except timings. Given both runs' folders, it also checks the step at which the
    /// training losses differ most.
    pub fn of_record(
        expectations: &Expectations,
        [recorded, measured]: [&Metrics; 2],
        folders: Option<[&Path; 2]>,
    ) -> Result<Self> {
        let line = |metric: &str, label: String, expected: f64, measured| {
            let tolerance = expectations
                .get(metric)
                .map_or(RELATIVE_TOLERANCE * expected.abs(), |expected| expected.tolerance);
            let unit = catalog::metric(metric).unit;
            Line { metric: label, unit, expected, measured, tolerance, source: "the record".into() }
        };
        let untimed = recorded.iter().filter(|(metric, _)| !catalog::metric(metric).is_timing);
        let mut lines: Vec<Line> = untimed
            .map(|(metric, &value)| line(metric, metric.clone(), value, measured.get(metric).copied()))
            .collect();
        let Some([record, folder]) = folders else { return Ok(Self(lines)) };
        let loss = LOSS.name;
        let again = curves::series(folder, loss)?;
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

    pub fn table(&self, escape: Escape) -> Table {
        let mut table = Table::new();
        table.set_header(["metric", "expected", "measured", "tolerance", "source", "verdict"]);
        for line in &self.0 {
            let measured = line.measured.map_or("none".into(), |value| line.show(value));
            let verdict = if line.passes() { "pass" } else { "MISS" };
            table.add_row([
                escape(&line.metric),
                line.show(line.expected),
                measured,
                line.show(line.tolerance),
                escape(&line.source),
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

#[cfg(test)]
#[test]
fn counts_are_shown_without_decimals() {
    let metrics = Metrics::from_iter([(crate::train::step::TOKENS.name.to_owned(), 104_192.0)]);
    let verdict = Verdict::of_record(&Expectations::new(), [&metrics, &metrics], None).unwrap();
    let table = verdict.table(str::to_owned).to_string();
    assert!(table.contains(" 104192 ") && table.contains(" 1041.92 "), "{table}");
}
