//! A sweep's trials, ranked, and the files that hold them.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use comfy_table::{Table, presets};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::catalog::show;
use super::lock::Lock;
use super::summary::{code, stored_name};
use crate::error::{Error, FileContext, Result};
use crate::io::atomic::{self, FolderLock};
use crate::io::text;
use crate::metric::Metrics;

const FORMAT: u32 = 1;
const JSON: &str = "sweep.json";
pub const REPORT: &str = "report.html";
pub const TRIALS: &str = "trials";
pub const TRIAL_LOG: &str = "stderr.log";
pub const BEST_RECIPE: &str = "best.toml";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Goal {
    pub metric: String,
    pub maximize: bool,
}

impl Goal {
    /// The better value comes first, and a missing one last.
    pub fn order(&self, a: Option<f64>, b: Option<f64>) -> Ordering {
        let cost = |value: Option<f64>| {
            value.map_or(f64::INFINITY, |value| if self.maximize { -value } else { value })
        };
        cost(a).total_cmp(&cost(b))
    }
}

/// In the order of the ranking.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum State {
    #[serde(rename = "finished")]
    Finished,
    #[serde(rename = "running")]
    Running,
    /// By halving, until the others have caught up.
    #[serde(rename = "paused")]
    Paused,
    #[serde(rename = "interrupted")]
    Interrupted,
    /// By halving, for good.
    #[serde(rename = "stopped")]
    Stopped,
    #[serde(rename = "pending")]
    Pending,
    #[serde(rename = "failed")]
    Failed,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub id: String,
    pub status: State,
    /// Why it failed, or what it missed.
    pub reason: Option<String>,
    pub missed: bool,
    pub group: usize,
    pub seed: u64,
    pub steps: u64,
    pub values: BTreeMap<String, Value>,
    /// The same for people, in the order of the axes.
    pub labels: Vec<String>,
    pub metrics: Metrics,
}

impl Entry {
    pub fn pending(
        id: &str,
        group: usize,
        seed: u64,
        values: BTreeMap<String, Value>,
        labels: Vec<String>,
    ) -> Self {
        let (reason, missed, steps, metrics) = Default::default();
        Self {
            id: id.into(),
            status: State::Pending,
            reason,
            missed,
            group,
            seed,
            steps,
            values,
            labels,
            metrics,
        }
    }
}

/// The trials that differ only in their seeds.
#[derive(Debug, Clone, Serialize)]
pub struct Group {
    pub number: usize,
    /// That of its least fortunate trial.
    pub status: State,
    pub steps: u64,
    /// Indices of the sweep's trials.
    pub trials: Vec<usize>,
    pub score: Option<Score>,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Score {
    pub mean: f64,
    /// The sample standard deviation, of more than one.
    pub deviation: Option<f64>,
    pub count: usize,
}

impl Group {
    pub fn mean(&self) -> Option<f64> {
        self.score.map(|score| score.mean)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Standings {
    format: u32,
    pub name: String,
    pub id: String,
    #[serde(flatten)]
    pub goal: Goal,
    pub axes: Vec<String>,
    pub trials: Vec<Entry>,
}

impl Standings {
    pub fn new(name: &str, id: &str, goal: Goal, axes: Vec<String>, trials: Vec<Entry>) -> Self {
        Self { format: FORMAT, name: name.into(), id: id.into(), goal, axes, trials }
    }

    pub fn is_in(folder: &Path) -> bool {
        folder.join(JSON).exists()
    }

    /// A damaged file counts as none, since the sweep can write it again.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        text::check_format(&folder.join(JSON), FORMAT)?;
        Ok(text::read_json(&folder.join(JSON)).ok())
    }

    /// Takes a folder that is new, or that holds the sweep with this id.
    pub fn claim(folder: &Path, id: &str) -> Result<FolderLock> {
        let foreign = || {
            [BEST_RECIPE, "sweep.csv", "sweep.md", REPORT].into_iter().any(|name| folder.join(name).exists())
        };
        let taken = match Self::read(folder)? {
            Some(other) => (other.id != id).then(|| format!("a different sweep: {}, not {id}", other.id)),
            None if Lock::read(folder)?.is_some() => Some("a run".into()),
            None => (!Self::is_in(folder) && foreign()).then(|| "files that a sweep would overwrite".into()),
        };
        if let Some(other) = taken {
            return Err(Error::input(format!("{} holds {other}", folder.display()))
                .hint("choose another folder with --out"));
        }
        let lock = FolderLock::take_soon(folder)?;
        atomic::sweep(folder);
        Ok(lock)
    }

    /// The groups of these trials, in the order in which they were planned.
    pub fn groups_among(&self, trials: &[usize]) -> Vec<Group> {
        let each = trials.chunk_by(|&a, &b| self.trials[a].group == self.trials[b].group).map(|members| {
            let entries = || members.iter().map(|&trial| &self.trials[trial]);
            let values = Vec::from_iter(entries().filter_map(|entry| entry.metrics.get(&self.goal.metric)));
            let (count, mean) = (values.len(), values.iter().copied().sum::<f64>() / values.len() as f64);
            let squares: f64 = values.iter().map(|&value| (value - mean).powi(2)).sum();
            Group {
                number: self.trials[members[0]].group,
                status: entries().map(|entry| entry.status).max().unwrap_or(State::Pending),
                steps: entries().map(|entry| entry.steps).min().unwrap_or(0),
                trials: members.into(),
                score: (count > 0).then(|| Score {
                    mean,
                    deviation: (count > 1).then(|| (squares / (count - 1) as f64).sqrt()),
                    count,
                }),
            }
        });
        each.collect()
    }

    /// Those that finished come first, and then those that halving let go furthest.
    pub fn ranking(&self) -> Vec<Group> {
        let mut groups = self.groups_among(&Vec::from_iter(0..self.trials.len()));
        let stage = |group: &Group| {
            (group.status, std::cmp::Reverse(if group.status == State::Stopped { group.steps } else { 0 }))
        };
        groups.sort_by(|a, b| stage(a).cmp(&stage(b)).then(self.goal.order(a.mean(), b.mean())));
        groups
    }

    /// The first trial of the best group that has finished.
    pub fn best(&self) -> Option<usize> {
        self.ranking()
            .first()
            .filter(|group| group.status == State::Finished && group.score.is_some())
            .map(|group| group.trials[0])
    }

    pub fn count(&self, status: State) -> usize {
        self.trials.iter().filter(|entry| entry.status == status).count()
    }

    pub fn headline(&self) -> String {
        let states = BTreeSet::from_iter(self.trials.iter().map(|entry| entry.status));
        let counts = Vec::from_iter(
            states.into_iter().map(|state| format!("{} {}", self.count(state), stored_name(&state))),
        );
        let better = if self.goal.maximize { "higher" } else { "lower" };
        format!(
            "{} trials: {}; {better} {} is better",
            self.trials.len(),
            counts.join(", "),
            self.goal.metric
        )
    }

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
            let score = score.map(|Score { mean, deviation, count }| {
                show(metric, mean)
                    + &deviation
                        .map(|size| format!(" ± {} of {count}", show(metric, size)))
                        .unwrap_or_default()
            });
            let status = stored_name(&status)
                + &reasons.next().map(|reason| format!(": {}", text(reason))).unwrap_or_default();
            let rest = [score.unwrap_or_default(), steps.to_string(), status, first.id.clone()];
            table.add_row(
                [format!("{rank}")]
                    .into_iter()
                    .chain(first.labels.iter().map(|label| text(label)))
                    .chain(rest),
            );
        }
        table
    }

    /// Every trial, in the order of the ranking.
    pub fn ranked_trials(&self) -> Vec<&Entry> {
        self.ranking().into_iter().flat_map(|group| group.trials).map(|trial| &self.trials[trial]).collect()
    }

    /// The goal, and then the rest.
    pub fn metric_names(&self) -> Vec<&String> {
        let all = BTreeSet::from_iter(self.trials.iter().flat_map(|entry| entry.metrics.keys()));
        [&self.goal.metric]
            .into_iter()
            .chain(all.into_iter().filter(|name| **name != self.goal.metric))
            .collect()
    }

    fn csv(&self) -> csv::Result<Vec<u8>> {
        // A spreadsheet would run a cell that begins like a formula.
        let text = |text: &String| {
            let formula =
                text.starts_with(['=', '+', '-', '@', '\t', '\r']) && !text.parse().is_ok_and(f64::is_finite);
            if formula { format!("'{text}") } else { text.clone() }
        };
        let (metrics, mut writer) = (self.metric_names(), csv::Writer::from_writer(Vec::new()));
        let seeded = !self.axes.iter().any(|axis| axis == "seed");
        let own = ["trial", "status", "steps"].into_iter().chain(seeded.then_some("seed")).map(String::from);
        writer.write_record(
            own.chain(self.axes.iter().chain(metrics.iter().copied()).map(text)).chain(["reason".into()]),
        )?;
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
        let mut table = self.table(|text| code(text).replace('|', "\\|"));
        let page = format!(
            "# {}\n\n{}.\n\n{}\n",
            code(&self.name),
            self.headline(),
            table.load_style(presets::ASCII_MARKDOWN)
        );
        atomic::write(&folder.join("sweep.md"), page)
    }
}
