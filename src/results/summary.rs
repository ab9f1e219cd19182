//! `summary.json` and `summary.md`: how a run ended.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use comfy_table::{CellAlignment, Table, presets};
use serde::{Deserialize, Serialize};

use super::catalog::{PEAK_MEMORY, TOKENS_PER_SECOND, TRAIN_SECONDS, metric, show};
use crate::error::Result;
use crate::eval::TEST;
use crate::eval::acceptance::{
    DECODER_SPEEDUP, SLOT_ACCEPTANCE, SPEEDUP, SPEEDUP_DRAFT_TOKENS, SPEEDUP_HIGH, SPEEDUP_LOW,
};
use crate::eval::loss::{COVERAGE, SLOT_ACCURACY};
use crate::io::{atomic, text};
use crate::metric::{Metric, Metrics};
use crate::redact;
use crate::stages::AGREEMENT;
use crate::train::log::{Overview, STEP_SECONDS, TOTAL_SECONDS};
use crate::train::step::TOKENS;

const FORMAT: u32 = 1;
pub const JSON: &str = "summary.json";
pub const MARKDOWN: &str = "summary.md";
pub const PAUSES: &str = "pauses";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Status {
    #[serde(rename = "running")]
    Running,
    #[serde(rename = "finished")]
    Finished,
    #[serde(rename = "interrupted")]
    Interrupted,
    /// By a sweep's halving.
    #[serde(rename = "paused")]
    Paused,
    #[serde(rename = "failed")]
    Failed,
}

/// The word that a variant is stored as, which tables show too.
pub fn stored_name(variant: &impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Summary {
    pub format: u32,
    pub name: String,
    pub id: String,
    pub status: Status,
    /// Why it did not finish.
    pub error: Option<String>,
    pub steps: u64,
    /// What was trained.
    pub model: String,
    /// The source's layers that it keeps.
    pub layers: Vec<usize>,
    /// The step of the weights in `model/`.
    pub exported_step: Option<u64>,
    /// Of the hashes of its weight files, so that a record without them can still be compared.
    pub weights_sha256: Option<String>,
    /// The metric that chose those weights, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chosen_by: Option<String>,
    /// Set if it ended with no `model/`. A recipe that asks for one then goes on from its last checkpoint.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub without_model: bool,
    /// The instructions that the CPU's matmuls used, for `bf16` and for `int8` if the run had those.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub matmul_paths: BTreeMap<String, String>,
    /// The last step's, and the exported model's evaluation.
    pub metrics: Metrics,
    /// The evaluation before the first step.
    pub metrics_before: Metrics,
}

impl Summary {
    pub fn new(name: &str, id: &str, model: String, layers: &[usize]) -> Self {
        let (name, id, layers) = (name.into(), id.into(), layers.into());
        let (error, steps, exported_step, weights_sha256, metrics, metrics_before) = Default::default();
        Self {
            format: FORMAT,
            name,
            id,
            status: Status::Running,
            error,
            steps,
            model,
            layers,
            exported_step,
            weights_sha256,
            chosen_by: None,
            without_model: false,
            matmul_paths: BTreeMap::new(),
            metrics,
            metrics_before,
        }
    }

    /// Takes in the training's metrics.
    pub fn absorb(&mut self, overview: &Overview) {
        self.steps = overview.step;
        if overview.seconds > 0.0 {
            self.metrics.extend(overview.last_step.clone());
            self.metrics.retain(|name, _| {
                ![TOKENS.name, STEP_SECONDS.name, TOTAL_SECONDS.name].contains(&name.as_str())
            });
            self.metrics.extend([
                TRAIN_SECONDS.is(overview.seconds),
                TOKENS_PER_SECOND.is(overview.tokens / overview.seconds),
            ]);
            self.metrics_before.clone_from(&overview.before);
        }
        self.metrics.extend(peak_memory().map(|bytes| PEAK_MEMORY.is(bytes)));
        // JSON cannot hold the rest.
        self.metrics.retain(|_, value| value.is_finite());
        self.metrics_before.retain(|_, value| value.is_finite());
    }

    /// Where a run keeps its summary as it was at a pause.
    pub fn pause_folder(run: &Path, step: u64) -> PathBuf {
        run.join(PAUSES).join(format!("step-{step:06}"))
    }

    /// A damaged summary counts as none, since the run can write it again.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        Ok(text::read_stored(&folder.join(JSON), FORMAT)?.ok())
    }

    /// The JSON comes last, since it marks the run as finished.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let page = format!("# {}\n\n{}\n\n{}\n", code(&self.name), code(&self.headline()), self.markdown());
        atomic::write(&folder.join(MARKDOWN), page)?;
        atomic::write_json(&folder.join(JSON), self)
    }

    pub fn headline(&self) -> String {
        let status = stored_name(&self.status);
        let best = self
            .exported_step
            .filter(|&step| step != self.steps)
            .map(|step| format!("; the best is step {step}"));
        let tail = best.or(self.error.as_ref().map(|error| format!(": {error}"))).unwrap_or_default();
        format!("{}: {status} after {} steps{tail}", self.model, self.steps)
    }

    /// A metric of each draft slot, in order.
    pub fn by_slot(&self, metric: Metric) -> Vec<f64> {
        (0..).map_while(|slot| self.metrics.get(&metric.of_slot(slot)).copied()).collect()
    }

    /// What the draft gains, and which metrics chose the weights, in words.
    pub fn remarks(&self) -> Vec<String> {
        let titles = [(SLOT_ACCURACY, "Accuracy by slot"), (SLOT_ACCEPTANCE, "Rounds that accept each slot")];
        let each = titles.into_iter().filter_map(|(metric, title)| {
            let shares =
                Vec::from_iter(self.by_slot(metric).iter().map(|share| format!("{:.0}%", share * 100.0)));
            (!shares.is_empty()).then(|| format!("{title}: {}", shares.join(" ")))
        });
        let speed = self.metrics.get(SPEEDUP.name).zip(self.metrics.get(SPEEDUP_DRAFT_TOKENS.name));
        let speed = speed.map(|(speedup, count)| {
            let interval = self.metrics.get(SPEEDUP_LOW.name).zip(self.metrics.get(SPEEDUP_HIGH.name));
            let (low, high) = interval.unwrap_or((speedup, speedup));
            let mut tail = interval.map(|_| format!(" (95% interval {low:.2} to {high:.2})")).unwrap_or_default();
            if *high <= 1.0 {
                tail += ": the draft does not pay for itself on this machine";
            } else if *low <= 1.0 {
                tail += ": no gain is certain on this machine";
            }
            let start = format!("With the draft proposing {count} a round");
            match self.metrics.get(DECODER_SPEEDUP.name) {
                Some(decoder) => format!(
                    "{start}, the decoder ran at {decoder:.2}× its plain speed, and the way from clip to last token at \
                     {speedup:.2}×{tail}."
                ),
                None => format!("{start}, decoding ran at {speedup:.2}× the plain speed{tail}."),
            }
        });
        let coverage = self.metrics.get(COVERAGE.name).map(|share| {
            format!("The draft vocabulary holds {:.1}% of the labels. The rest add nothing to the loss and the perplexity.", share * 100.0)
        });
        let chosen = self.chosen_by.as_ref().map(|metric| {
            format!("{metric} chose this checkpoint, so it flatters the model, as may other metrics of the same data.")
        });
        let tested = self.metrics.keys().any(|name| name.starts_with(TEST)).then(|| {
            "The test.* metrics are of data that was read once and chose nothing: they are the ones to report.".into()
        });
        let agreement = self.metrics.get(AGREEMENT.name).map(|share| {
            format!("The int8 target chooses the exact one's token at {:.1}% of the labels. Whatever reads the target read the int8 one.", share * 100.0)
        });
        let paths = self.matmul_paths.iter().map(|(kind, path)| format!("The {kind} matmuls ran on {path}."));
        coverage
            .into_iter()
            .chain(each)
            .chain(speed)
            .chain(agreement)
            .chain(paths)
            .chain(chosen)
            .chain(tested)
            .collect()
    }

    pub fn table(&self) -> Table {
        let compares = !self.metrics_before.is_empty();
        let mut table = Table::new();
        table.set_header(if compares { vec!["metric", "before", "after"] } else { vec!["metric", "value"] });
        let mut names: Vec<&String> = self.metrics.keys().filter(|name| !metric(name).is_detail).collect();
        names.sort_by_key(|name| {
            [TEST, "eval.", "train.", "loss.", "lr.", "target.", "model.", "perf."]
                .iter()
                .position(|group| name.starts_with(group))
        });
        for name in names {
            let cell =
                |metrics: &Metrics| metrics.get(name).map(|&value| show(name, value)).unwrap_or_default();
            let before = compares.then(|| cell(&self.metrics_before));
            table.add_row(
                [name.clone()].into_iter().chain(before).chain([cell(&self.metrics)]).collect::<Vec<_>>(),
            );
        }
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        table
    }

    /// The table and the remarks.
    pub fn markdown(&self) -> String {
        let table = self.table().load_style(presets::ASCII_MARKDOWN).to_string();
        [table].into_iter().chain(self.remarks()).collect::<Vec<_>>().join("\n\n")
    }
}

/// Users' text as a Markdown code span, in which nothing is markup.
pub fn code(text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let (fence, gap) = ("`".repeat(longest + 1), if longest > 0 { " " } else { "" });
    format!("{fence}{gap}{}{gap}{fence}", redact::printable(&text.replace(['\n', '\r'], " ")))
}

/// The same in a cell of a table.
pub fn code_cell(text: &str) -> String {
    if text.is_empty() { String::new() } else { code(text).replace('|', "\\|") }
}

/// This process's largest resident memory so far, where the system tells.
fn peak_memory() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0)
}
