//! Metrics over seeds, with a row for each combination of settings, as text, Markdown, CSV, LaTeX and JSON.

use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;
use serde_json::{Value, json};

use super::score::Score;
use super::summary::code_cell;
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
    /// Set if its best row is to be bold.
    pub better: Option<Better>,
}

pub struct Row {
    /// For each axis: its value, and the same for people.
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

/// A spreadsheet would run a cell that begins like a formula.
pub(super) fn csv_text(text: &str) -> String {
    let formula =
        text.starts_with(['=', '+', '-', '@', '\t', '\r']) && !text.parse().is_ok_and(f64::is_finite);
    if formula { format!("'{text}") } else { text.into() }
}

/// It needs no package. pdfLaTeX stops at most characters beyond Latin-1, so there those show as their numbers.
fn latex_text(text: &str) -> String {
    let each = text.chars().map(|letter| match letter {
        '&' | '%' | '$' | '#' | '_' | '{' | '}' => format!("\\{letter}"),
        '\\' => "\\textbackslash{}".into(),
        '~' => "\\textasciitilde{}".into(),
        '^' => "\\textasciicircum{}".into(),
        '<' => "\\textless{}".into(),
        '>' => "\\textgreater{}".into(),
        '|' => "\\textbar{}".into(),
        '`' => "\\textasciigrave{}".into(),
        '\'' => "\\textquotesingle{}".into(),
        '"' => "\\texttt{\\char34}".into(),
        '±' => "$\\pm$".into(),
        // At a row's start, these would be read as part of the `\\` before them.
        '[' | '*' => format!("{{{letter}}}"),
        ' '..='~' => letter.into(),
        'À'..='ÿ' if !"ÐÞðþ".contains(letter) => letter.into(),
        _ if letter.is_control() => " ".into(),
        _ => format!("\\ifdefined\\Umathcode {letter}\\else{{[}}U+{:04X}]\\fi{{}}", u32::from(letter)),
    });
    String::from_iter(each).replace("--", "-{}-{}")
}

impl MetricTable {
    /// Only among the rows whose runs have all finished.
    fn is_best(&self, row: &Row, column: usize) -> bool {
        let cost = |row: &Row| {
            let mean = row.scores[column].filter(|score| score.count == row.runs)?.mean;
            Some(if self.columns[column].better? == Better::Higher { -mean } else { mean })
        };
        let costs = || self.rows.iter().filter_map(cost);
        cost(row).is_some_and(|own| costs().all(|other| own <= other) && costs().any(|other| own < other))
    }

    /// The heading and the rows, for people. `text` presents what users wrote.
    fn cells(&self, text: fn(&str) -> String, figure: fn(&str, bool) -> String) -> Vec<Vec<String>> {
        let names = self.axes.iter().chain(self.columns.iter().map(|column| &column.metric));
        let heading = names.map(|name| text(name)).chain(["runs".into()]).collect();
        let rows = self.rows.iter().map(|row| {
            let figures = row.scores.iter().enumerate().map(|(index, score)| match score {
                Some(score) => figure(&score.show(&self.columns[index].metric), self.is_best(row, index)),
                None => "-".into(),
            });
            let count = if row.finished == row.runs {
                row.runs.to_string()
            } else {
                format!("{} of {}", row.finished, row.runs)
            };
            row.settings.iter().map(|(_, label)| text(label)).chain(figures).chain([count]).collect()
        });
        [heading].into_iter().chain(rows).collect()
    }

    fn drawn(&self, mut cells: Vec<Vec<String>>) -> Table {
        let mut table = Table::new();
        table.set_header(cells.remove(0)).add_rows(cells);
        table
            .column_iter_mut()
            .skip(self.axes.len())
            .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        table
    }

    fn latex(&self) -> String {
        let figure = |text: &str, is_best| {
            if is_best { format!("\\textbf{{{}}}", latex_text(text)) } else { latex_text(text) }
        };
        let mut lines = self.cells(latex_text, figure).into_iter().map(|cells| cells.join(" & ") + " \\\\\n");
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
            .flat_map(|own| ["mean", "std", "count"].map(|part| format!("{}.{part}", own.metric)));
        let heading = Vec::from_iter(self.axes.iter().cloned().chain(names).map(|name| csv_text(&name)));
        let rows = self.rows.iter().map(|row| {
            let figures = row.scores.iter().flat_map(|score| {
                let count = score.map_or(0, |own| own.count) as f64;
                [score.map(|own| own.mean), score.and_then(|own| own.deviation), Some(count)]
            });
            let figures = figures.map(|figure| figure.map(|own| own.to_string()).unwrap_or_default());
            row.settings.iter().map(|(_, label)| csv_text(label)).chain(figures).collect()
        });
        let mut writer = csv::Writer::from_writer(Vec::new());
        for record in [heading].into_iter().chain(rows) {
            writer.write_record(record).expect("all rows are as long, and memory takes them");
        }
        String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).replace("\r\n", "\n")
    }

    fn json(&self) -> Value {
        let rows = self.rows.iter().map(|row| {
            let values = self.axes.iter().zip(&row.settings).map(|(axis, (value, _))| (axis, value.clone()));
            let metrics = self.columns.iter().zip(&row.scores).map(|(column, score)| {
                let (mean, std) = (score.map(|own| own.mean), score.and_then(|own| own.deviation));
                (
                    &column.metric,
                    json!({ "mean": mean, "std": std, "count": score.map_or(0, |own| own.count) }),
                )
            });
            json!({ "values": Value::from_iter(values), "metrics": Value::from_iter(metrics) })
        });
        rows.collect()
    }

    pub fn render(&self, format: TableFormat) -> String {
        match format {
            TableFormat::Text => {
                let mut table = self.drawn(self.cells(str::to_owned, |figure, _| figure.into()));
                format!("{}\n", table.load_style(presets::UTF8_FULL_CONDENSED))
            }
            TableFormat::Markdown => {
                let figure = |text: &str, is_best| if is_best { format!("**{text}**") } else { text.into() };
                format!("{}\n", self.drawn(self.cells(code_cell, figure)).load_style(presets::ASCII_MARKDOWN))
            }
            TableFormat::Csv => self.csv(),
            TableFormat::Latex => self.latex(),
            TableFormat::Json => format!("{:#}\n", self.json()),
        }
    }
}
