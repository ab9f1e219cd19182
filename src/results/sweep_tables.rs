//! A sweep's tables: for the terminal, and as `sweep.json`, `sweep.csv` and `sweep.md`.

use std::collections::BTreeMap;
use std::path::Path;

use comfy_table::{Table, presets};

use super::conclusion::Conclusion;
use super::escape::{Escape, code, code_cell, csv_text};
use super::score::Score;
use super::standings::{Entry, Group, JSON, Standings};
use super::summary::stored_name;
use crate::error::{FileContext, Result};
use crate::io::atomic;

impl Standings {
    pub const OTHERS: &str = "Earlier trials outside the current grid";

    /// The ranking, with a row for each group of seeds.
    pub fn table(&self, escape: Escape) -> Table {
        let metric = &self.goal.metric;
        let mut table = Table::new();
        let axes = self.axes.iter().map(|axis| escape(axis));
        table.set_header(
            ["rank".into()]
                .into_iter()
                .chain(axes)
                .chain([metric, "steps", "status", "trial"].map(String::from)),
        );
        for (rank, Group { status, steps, trials, score, .. }) in (1..).zip(self.ranking()) {
            let first = &self.trials[trials[0]];
            let score = score.map(|score| with_count(score, metric));
            let mut status = stored_name(&status);
            if let Some(reason) = trials.iter().find_map(|&trial| self.trials[trial].reason.as_ref()) {
                status += &format!(": {}", escape(reason));
            }
            let rest = [score.unwrap_or_default(), steps.to_string(), status, first.id.clone()];
            table.add_row(
                [if self.goal.ranks { rank.to_string() } else { String::new() }]
                    .into_iter()
                    .chain(first.labels.iter().map(|label| escape(label)))
                    .chain(rest),
            );
        }
        table
    }

    /// The earlier trials outside the current grid, with a row for each combination and a note if it beats the
    /// winner.
    pub fn others_table(&self, escape: Escape) -> Option<Table> {
        let metric = &self.goal.metric;
        let best = self.best_score();
        let mut groups: BTreeMap<&[String], Vec<&Entry>> = BTreeMap::new();
        for entry in &self.others {
            groups.entry(&entry.labels).or_default().push(entry);
        }
        let mut table = Table::new();
        let axes = self.axes.iter().map(|axis| escape(axis));
        table.set_header(axes.chain([metric, "steps", "note", "trial"].map(String::from)));
        for (labels, entries) in &groups {
            let score = Score::of(entries.iter().filter_map(|entry| entry.metrics.get(metric).copied()));
            let mean = score.map(|score| score.mean);
            let note = match entries.iter().find_map(|entry| entry.reason.as_ref()) {
                Some(reason) => reason,
                None if self.trials.iter().any(|entry| entry.labels == *labels) => {
                    "ran with other seeds or inputs"
                }
                None if best.is_some() && self.goal.order(mean, best).is_lt() => "better than the best above",
                None => "",
            };
            let score = score.map(|score| with_count(score, metric)).unwrap_or_default();
            let rest = [score, entries[0].steps.to_string(), note.into(), entries[0].id.clone()];
            table.add_row(labels.iter().map(|label| escape(label)).chain(rest));
        }
        (!groups.is_empty()).then_some(table)
    }

    fn csv(&self) -> csv::Result<Vec<u8>> {
        let text = |text: &String| csv_text(text);
        let metrics = self.metric_names();
        let mut writer = csv::Writer::from_writer(Vec::new());
        let adds_seed_column = !self.axes.iter().any(|axis| axis == "seed");
        let fixed = ["trial", "status", "steps"]
            .into_iter()
            .chain(adds_seed_column.then_some("seed"))
            .map(String::from);
        // A name such as `loss.kl` can be both an axis and a metric.
        let heading =
            |&name: &&String| if self.axes.contains(name) { format!("metrics.{name}") } else { text(name) };
        let headings = fixed.chain(self.axes.iter().map(text)).chain(metrics.iter().map(heading));
        writer.write_record(headings.chain(["reason".into()]))?;
        for entry in self.ranked_trials() {
            let fixed = [entry.id.clone(), stored_name(&entry.status), entry.steps.to_string()]
                .into_iter()
                .chain(adds_seed_column.then(|| entry.seed.to_string()));
            let values =
                metrics.iter().map(|&name| entry.metrics.get(name).map(f64::to_string).unwrap_or_default());
            writer.write_record(
                fixed.chain(entry.labels.iter().map(text)).chain(values).chain([entry
                    .reason
                    .as_ref()
                    .map(text)
                    .unwrap_or_default()]),
            )?;
        }
        writer.into_inner().map_err(|error| error.into_error().into())
    }

    /// The JSON comes first, since it marks the folder as this sweep's.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut json = serde_json::json!(self);
        json["ranking"] = serde_json::json!(self.ranking());
        atomic::write_json(&folder.join(JSON), &json)?;
        atomic::write(&folder.join("sweep.csv"), self.csv().writing(folder)?)?;
        let mut table = self.table(code_cell);
        let sentences = Conclusion::of(self, folder).sentences(code);
        let mut page = format!(
            "# {}\n\n{}{}.\n\n{}\n",
            code(&self.name),
            String::from_iter(sentences.into_iter().map(|sentence| sentence + "\n\n")),
            self.headline(),
            table.load_style(presets::ASCII_MARKDOWN)
        );
        if let Some(mut others) = self.others_table(code_cell) {
            page += &format!("\n{}:\n\n{}\n", Self::OTHERS, others.load_style(presets::ASCII_MARKDOWN));
        }
        atomic::write(&folder.join("sweep.md"), page)
    }
}

/// Such as "2.35 ± 0.04 (3 seeds)".
fn with_count(score: Score, metric: &str) -> String {
    let shown = score.show(metric);
    if score.count > 1 { format!("{shown} ({} seeds)", score.count) } else { shown }
}
