//! What commands print, and how they end.

use std::path::Path;
use std::time::Duration;

use comfy_table::{Table, presets};
use indicatif::{DecimalBytes, HumanDuration};

use crate::error::{FileContext, Result};
use crate::graph::{Estimate, Plan};
use crate::redact;
use crate::results::{Summary, Verdict};

/// What a command prints on stdout, and its exit code.
pub struct Output {
    pub text: String,
    pub ending: Ending,
}

/// The exit code of a command that ran to its end.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Done = 0,
    /// A trial of a sweep failed, or a kernel's check did.
    Failed = 1,
    /// A run finished, but a metric was outside its expected range.
    Missed = 3,
}

/// Reports a failed write to stdout. A closed pipe, as with `| head`, is not an error.
pub fn check_stdout(written: std::io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        other => other.writing("the standard output".as_ref()),
    }
}

/// How long ago a folder's entries last changed.
pub fn age(folder: &Path) -> String {
    let elapsed =
        folder.metadata().and_then(|folder| folder.modified()).ok().and_then(|time| time.elapsed().ok());
    elapsed.map(|elapsed| format!("{} ago", indicatif::HumanDuration(elapsed))).unwrap_or_default()
}

pub fn table(
    header: impl IntoIterator<Item = String>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    let shown = |cells: Vec<String>| Vec::from_iter(cells.iter().map(|cell| redact::shown(cell)));
    table.load_style(presets::UTF8_FULL_CONDENSED).set_header(shown(Vec::from_iter(header)));
    table.add_rows(rows.into_iter().map(shown));
    format!("{table}\n")
}

/// A setting's value for display. Strings have no quotes.
pub fn label(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::Null => String::new(),
        value => redact::shown(&value.as_str().map_or_else(|| value.to_string(), String::from)),
    }
}

impl From<String> for Output {
    fn from(text: String) -> Self {
        Self { text, ending: Ending::Done }
    }
}

/// Checks a finished run's metrics against the recipe's `[expect]` table, if it has one, and writes the
/// verdict.
pub fn judge(plan: &Plan, summary: &Summary, folder: &Path) -> Result<Output> {
    if plan.recipe.expect.is_empty() {
        return Ok(String::new().into());
    }
    let verdict = Verdict::of_expectations(&plan.recipe.expect, summary, folder)?;
    verdict.write(folder)?;
    let (count, misses, mut table) = (verdict.len(), verdict.misses(), verdict.table(str::to_owned));
    let tally = format!(
        "verdict: {}, with {} of {count} expected metrics met",
        if misses == 0 { "pass" } else { "MISS" },
        count - misses
    );
    Ok(Output {
        text: format!("{}\n{tally}\n", table.load_style(presets::UTF8_FULL_CONDENSED)),
        ending: if misses > 0 { Ending::Missed } else { Ending::Done },
    })
}

pub const PENDING: &str = "unknown until the data is read";

pub fn bytes(count: Option<u64>) -> String {
    if count == Some(0) {
        return "none".into();
    }
    count.map_or(PENDING.into(), |count| format!("about {}", DecimalBytes(count)))
}

pub fn memory(estimate: &Estimate) -> String {
    let bound = estimate
        .memory_bound_bytes
        .map(|bound| format!(" (a guess; up to {} if every sample fills `seq_len`)", DecimalBytes(bound)));
    bytes(Some(estimate.memory_bytes)) + &bound.unwrap_or_default()
}

pub fn duration(estimate: &Estimate) -> String {
    if estimate.seconds == Some(0.0) {
        return "none".into();
    }
    let unknown = if estimate.steps.is_some() { "not estimated for a GPU" } else { PENDING };
    estimate.seconds.map_or(unknown.into(), |seconds| {
        format!("about {}", HumanDuration(Duration::from_secs(seconds.ceil().min(1e12) as u64)))
    })
}
