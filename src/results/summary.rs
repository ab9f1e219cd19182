//! `summary.json` and `summary.md`: how a run ended.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::catalog::{PEAK_MEMORY, TOKENS_PER_SECOND, TRAIN_SECONDS, metric, show};
use super::escape::code;
use crate::error::Result;
use crate::eval::TEST;
use crate::eval::acceptance::{
    DECODER_SPEEDUP, SLOT_ACCEPTANCE, SPEEDUP, SPEEDUP_DRAFT_TOKENS, SPEEDUP_HIGH, SPEEDUP_LOW,
};
use crate::eval::loss::{COVERAGE, SLOT_ACCURACY};
use crate::io::{atomic, text};
use crate::metric::{Metric, Metrics};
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

/// The name that an enum's variant is serialized as, which tables show too.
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
    /// A description of the model.
    pub model: String,
    /// The layers of the source model that it keeps.
    pub layers: Vec<usize>,
    /// The step of the weights in `model/`.
    pub exported_step: Option<u64>,
    /// A hash over its weight files, so that a reproduction can be checked against a record that lacks the weights.
    pub weights_sha256: Option<String>,
    /// The `[eval.best]` metric that selected those weights, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chosen_by: Option<String>,
    /// Set if it finished without writing `model/`. A recipe that asks for one then exports from the last
    /// checkpoint.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub without_model: bool,
    /// The instructions that the CPU's matmuls used, for `bf16` and for `int8` if the run had those.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub matmul_paths: BTreeMap<String, String>,
    /// The metrics of the last step, and those of the exported model's evaluation.
    pub metrics: Metrics,
    /// The evaluation before the first step.
    pub metrics_before: Metrics,
}

impl Summary {
    pub fn new(name: &str, id: &str, model: String, layers: &[usize]) -> Self {
        Self {
            format: FORMAT,
            name: name.into(),
            id: id.into(),
            status: Status::Running,
            error: None,
            steps: 0,
            model,
            layers: layers.into(),
            exported_step: None,
            weights_sha256: None,
            chosen_by: None,
            without_model: false,
            matmul_paths: BTreeMap::new(),
            metrics: Metrics::new(),
            metrics_before: Metrics::new(),
        }
    }

    /// Adds the metrics from the training log, and the peak memory.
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
        // JSON has no NaN or infinity.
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
        let tail = match (self.exported_step, &self.error) {
            (Some(step), _) if step != self.steps => format!("; the best checkpoint is from step {step}"),
            (_, Some(error)) => format!(": {error}"),
            _ => String::new(),
        };
        let noun = if self.steps == 1 { "step" } else { "steps" };
        format!("{}: {status} after {} {noun}{tail}", self.model, self.steps)
    }

    /// A metric of each draft slot, in order.
    pub fn by_slot(&self, metric: Metric) -> Vec<f64> {
        (0..).map_while(|slot| self.metrics.get(&metric.of_slot(slot)).copied()).collect()
    }

    /// Sentences that explain the metrics, shown under their table.
    pub fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        if let Some(share) = self.metrics.get(COVERAGE.name) {
            remarks.push(format!(
                "The draft vocabulary covers {:.1}% of the label tokens. The others add nothing to the loss or the perplexity.",
                share * 100.0
            ));
        }
        for (metric, title) in [(SLOT_ACCURACY, "Accuracy"), (SLOT_ACCEPTANCE, "Acceptance rate")] {
            let shares = self.by_slot(metric).iter().map(|share| format!("{:.0}%", share * 100.0)).join(" ");
            if !shares.is_empty() {
                remarks.push(format!("{title} by slot (position in the draft): {shares}"));
            }
        }
        remarks.extend(self.speedup_remark());
        if let Some(share) = self.metrics.get(AGREEMENT.name) {
            remarks.push(format!(
                "The int8 target chooses the same token as the unquantised one at {:.1}% of the labelled positions. \
                 Training and evaluation used the int8 target.",
                share * 100.0
            ));
        }
        for (dtype, instructions) in &self.matmul_paths {
            remarks.push(format!("The {dtype} matmuls ran on {instructions}."));
        }
        if let Some(metric) = &self.chosen_by {
            remarks.push(format!(
                "This checkpoint was selected by {metric}, so that metric is optimistic, and others on the same data may be too."
            ));
        }
        if self.metrics.keys().any(|name| name.starts_with(TEST)) {
            remarks.push(
                "Report the test.* metrics: the test data was read once, at the end, and played no part in any selection."
                    .into(),
            );
        }
        remarks
    }

    fn speedup_remark(&self) -> Option<String> {
        let value = |metric: Metric| self.metrics.get(metric.name).copied();
        let speedup = value(SPEEDUP)?;
        let count = value(SPEEDUP_DRAFT_TOKENS)?;
        let noun = if count == 1.0 { "token" } else { "tokens" };
        let mut text = format!("With {count} draft {noun} per round, ");
        text += &match value(DECODER_SPEEDUP) {
            Some(decoder) => format!(
                "the decoder ran at {decoder:.2}× its speed without a draft; with the audio encoder included, \
                 that is {speedup:.2}×"
            ),
            None => format!("decoding ran at {speedup:.2}× the speed without a draft"),
        };
        let interval = value(SPEEDUP_LOW).zip(value(SPEEDUP_HIGH));
        if let Some((low, high)) = interval {
            text += &format!(" (95% interval {low:.2} to {high:.2})");
        }
        let (low, high) = interval.unwrap_or((speedup, speedup));
        if high <= 1.0 {
            text += ": the draft gives no speed-up on this machine";
        } else if low <= 1.0 {
            text += ": the difference on this machine may be timing noise";
        }
        Some(text + ".")
    }

    pub fn table(&self) -> Table {
        let has_before = !self.metrics_before.is_empty();
        let mut table = Table::new();
        table.set_header(if has_before {
            vec!["metric", "before", "after"]
        } else {
            vec!["metric", "value"]
        });
        let mut names: Vec<&String> = self.metrics.keys().filter(|name| !metric(name).is_detail).collect();
        names.sort_by_key(|name| {
            [TEST, "eval.", "train.", "loss.", "lr.", "target.", "model.", "perf."]
                .iter()
                .position(|group| name.starts_with(group))
        });
        for name in names {
            let cell =
                |metrics: &Metrics| metrics.get(name).map(|&value| show(name, value)).unwrap_or_default();
            let before = has_before.then(|| cell(&self.metrics_before));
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

/// This process's peak resident memory so far, on systems that report it.
fn peak_memory() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0)
}
