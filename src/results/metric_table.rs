//! Metrics over seeds, with a row for each combination of settings, as text, Markdown, CSV, LaTeX and JSON.

use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;
use serde_json::{Value, json};

use super::escape::{Escape, code_cell, csv_text, latex_text};
use super::score::Score;
use crate::metric::Better;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum TableFormat {
    Text,
    Markdown,
    Csv,
    Latex,
    Json,
}

pub struct Column {
    pub metric: String,
    /// If set, the best row is shown in bold.
    pub better: Option<Better>,
}

pub struct Row {
    /// For each axis, its value and its label for display.
    pub settings: Vec<(Value, String)>,
    pub scores: Vec<Option<Score>>,
    /// How many of its runs have finished, and how many it has.
    pub finished: usize,
    pub runs: usize,
}

pub struct MetricTable {
    pub axes: Vec<String>,
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
}

impl MetricTable {
    /// Whether a row has the best mean in a column, among the rows whose runs have all finished.
    fn is_best(&self, row: &Row, column: usize) -> bool {
        let cost = |row: &Row| {
            let mean = row.scores[column].filter(|score| score.count == row.runs)?.mean;
            Some(if self.columns[column].better? == Better::Higher { -mean } else { mean })
        };
        let costs = || self.rows.iter().filter_map(cost);
        cost(row).is_some_and(|this| costs().all(|other| this <= other) && costs().any(|other| this < other))
    }

    /// The heading and the rows as text. `style` gets a formatted score, and whether it is the best of its column.
    fn cells(&self, escape: Escape, style: fn(&str, bool) -> String) -> Vec<Vec<String>> {
        let names = self.axes.iter().chain(self.columns.iter().map(|column| &column.metric));
        let heading = names.map(|name| escape(name)).chain(["runs".into()]).collect();
        let rows = self.rows.iter().map(|row| {
            let values = row.scores.iter().enumerate().map(|(index, score)| match score {
                Some(score) => style(&score.show(&self.columns[index].metric), self.is_best(row, index)),
                None => "-".into(),
            });
            let count = if row.finished == row.runs {
                row.runs.to_string()
            } else {
                format!("{} of {}", row.finished, row.runs)
            };
            row.settings.iter().map(|(_, label)| escape(label)).chain(values).chain([count]).collect()
        });
        [heading].into_iter().chain(rows).collect()
    }

    fn table(&self, mut cells: Vec<Vec<String>>) -> Table {
        let mut table = Table::new();
        table.set_header(cells.remove(0)).add_rows(cells);
        table
            .column_iter_mut()
            .skip(self.axes.len())
            .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        table
    }

    fn latex(&self) -> String {
        let style = |text: &str, is_best| {
            if is_best { format!("\\textbf{{{}}}", latex_text(text)) } else { latex_text(text) }
        };
        let mut lines = self.cells(latex_text, style).into_iter().map(|cells| cells.join(" & ") + " \\\\\n");
        let columns = "l".repeat(self.axes.len()) + &"r".repeat(self.columns.len() + 1);
        let (heading, rows) = (lines.next().unwrap_or_default(), lines.join(""));
        format!(
            "\\begin{{tabular}}{{{columns}}}\n\\hline\n{heading}\\hline\n{rows}\\hline\n\\end{{tabular}}\n"
        )
    }

    fn csv(&self) -> String {
        let names = self
            .columns
            .iter()
            .flat_map(|column| ["mean", "std", "count"].map(|part| format!("{}.{part}", column.metric)));
        let heading = Vec::from_iter(self.axes.iter().cloned().chain(names).map(|name| csv_text(&name)));
        let rows = self.rows.iter().map(|row| {
            let values = row.scores.iter().flat_map(|score| {
                let count = score.map_or(0, |score| score.count) as f64;
                [score.map(|score| score.mean), score.and_then(|score| score.deviation), Some(count)]
            });
            let values = values.map(|value| value.map(|value| value.to_string()).unwrap_or_default());
            row.settings.iter().map(|(_, label)| csv_text(label)).chain(values).collect()
        });
        let mut writer = csv::Writer::from_writer(Vec::new());
        for record in [heading].into_iter().chain(rows) {
            writer
                .write_record(record)
                .expect("all rows have the same length, and writing to memory cannot fail");
        }
        String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).replace("\r\n", "\n")
    }

    fn json(&self) -> Value {
        let rows = self.rows.iter().map(|row| {
            let values = self.axes.iter().zip(&row.settings).map(|(axis, (value, _))| (axis, value.clone()));
            let metrics = self.columns.iter().zip(&row.scores).map(|(column, score)| {
                let (mean, std) = (score.map(|score| score.mean), score.and_then(|score| score.deviation));
                (
                    &column.metric,
                    json!({ "mean": mean, "std": std, "count": score.map_or(0, |score| score.count) }),
                )
            });
            json!({ "values": Value::from_iter(values), "metrics": Value::from_iter(metrics) })
        });
        rows.collect()
    }

    pub fn render(&self, format: TableFormat) -> String {
        match format {
            TableFormat::Text => {
                let mut table = self.table(self.cells(str::to_owned, |text, _| text.into()));
                format!("{}\n", table.load_style(presets::UTF8_FULL_CONDENSED))
            }
            TableFormat::Markdown => {
                let style = |text: &str, is_best| if is_best { format!("**{text}**") } else { text.into() };
                format!("{}\n", self.table(self.cells(code_cell, style)).load_style(presets::ASCII_MARKDOWN))
            }
            TableFormat::Csv => self.csv(),
            TableFormat::Latex => self.latex(),
            TableFormat::Json => format!("{:#}\n", self.json()),
        }
    }
}
