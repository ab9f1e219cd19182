//! A sweep's tables: for the terminal, and as `sweep.json`, `sweep.csv` and `sweep.md`.

use std::collections::BTreeMap;
use std::path::Path;

use comfy_table::{Table, presets};

use super::conclusion::Conclusion;
use super::metric_table::csv_text;
use super::score::Score;
use super::standings::{Entry, Group, JSON, Standings};
use super::summary::{code, code_cell, stored_name};
use crate::error::{FileContext, Result};
use crate::io::atomic;

impl Standings {
    pub const OTHERS: &str = "Finished earlier, and outside the current grid";

    /// The ranked groups. `text` presents what users wrote.
    pub fn table(&self, text: fn(&str) -> String) -> Table {
        let (metric, mut table) = (&self.goal.metric, Table::new());
        let axes = self.axes.iter().map(|axis| text(axis));
        table.set_header(
            ["rank".into()]
                .into_iter()
                .chain(axes)
                .chain([metric, "steps", "status", "trial"].map(String::from)),
        );
        for (rank, Group { status, steps, trials, score, .. }) in (1..).zip(self.ranking()) {
            let (first, mut reasons) = (
                &self.trials[trials[0]],
                trials.iter().filter_map(|&trial| self.trials[trial].reason.as_ref()),
            );
            let score = score.map(|score| with_count(score, metric));
            let status = stored_name(&status)
                + &reasons.next().map(|reason| format!(": {}", text(reason))).unwrap_or_default();
            let rest = [score.unwrap_or_default(), steps.to_string(), status, first.id.clone()];
            table.add_row(
                [if self.goal.ranks { rank.to_string() } else { String::new() }]
                    .into_iter()
                    .chain(first.labels.iter().map(|label| text(label)))
                    .chain(rest),
            );
        }
        table
    }

    /// The finished trials that the axes no longer reach, a row for each combination, with a word if one is better.
    pub fn others_table(&self, text: fn(&str) -> String) -> Option<Table> {
        let metric = &self.goal.metric;
        let best = self.best().and_then(|_| self.ranking()[0].mean());
        let mut groups: BTreeMap<&[String], Vec<&Entry>> = BTreeMap::new();
        for entry in &self.others {
            groups.entry(&entry.labels).or_default().push(entry);
        }
        let mut table = Table::new();
        let axes = self.axes.iter().map(|axis| text(axis));
        table.set_header(axes.chain([metric, "steps", "note", "trial"].map(String::from)));
        for (labels, entries) in &groups {
            let score = Score::of(entries.iter().filter_map(|entry| entry.metrics.get(metric).copied()));
            let mean = score.map(|score| score.mean);
            let note = match entries.iter().find_map(|entry| entry.reason.as_ref()) {
                Some(reason) => reason,
                None if self.trials.iter().any(|entry| entry.labels == *labels) => "other seeds or inputs",
                None if best.is_some() && self.goal.order(mean, best).is_lt() => "better than the best above",
                None => "",
            };
            let score = score.map(|score| with_count(score, metric)).unwrap_or_default();
            let rest = [score, entries[0].steps.to_string(), note.into(), entries[0].id.clone()];
            table.add_row(labels.iter().map(|label| text(label)).chain(rest));
        }
        (!groups.is_empty()).then_some(table)
    }

    fn csv(&self) -> csv::Result<Vec<u8>> {
        let text = |text: &String| csv_text(text);
        let (metrics, mut writer) = (self.metric_names(), csv::Writer::from_writer(Vec::new()));
        let seeded = !self.axes.iter().any(|axis| axis == "seed");
        let own = ["trial", "status", "steps"].into_iter().chain(seeded.then_some("seed")).map(String::from);
        // `loss.kl` is both a key and a metric.
        let heading =
            |&name: &&String| if self.axes.contains(name) { format!("metrics.{name}") } else { text(name) };
        let headings = own.chain(self.axes.iter().map(text)).chain(metrics.iter().map(heading));
        writer.write_record(headings.chain(["reason".into()]))?;
        for entry in self.ranked_trials() {
            let own = [entry.id.clone(), stored_name(&entry.status), entry.steps.to_string()]
                .into_iter()
                .chain(seeded.then(|| entry.seed.to_string()));
            let figures =
                metrics.iter().map(|&name| entry.metrics.get(name).map(f64::to_string).unwrap_or_default());
            writer.write_record(
                own.chain(entry.labels.iter().map(text)).chain(figures).chain([entry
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

fn with_count(score: Score, metric: &str) -> String {
    score.show(metric) + &score.deviation.map(|_| format!(" of {}", score.count)).unwrap_or_default()
}
