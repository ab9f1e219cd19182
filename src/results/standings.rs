//! A sweep's trials, ranked.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::lock::Lock;
use super::score::Score;
use super::summary::stored_name;
use crate::error::{Error, Result};
use crate::io::atomic::{self, FolderLock};
use crate::io::text;
use crate::metric::Metrics;

const FORMAT: u32 = 1;
pub(super) const JSON: &str = "sweep.json";
pub const REPORT: &str = "report.html";
pub const TRIALS: &str = "trials";
/// Inside a trial's folder, where it runs again as far as a pause that it once went past.
pub const REPLAY: &str = "replay";
pub const TRIAL_LOG: &str = "stderr.log";
pub const BEST_RECIPE: &str = "best.toml";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Goal {
    pub metric: String,
    pub maximize: bool,
    /// A metric that decides between equal scores, and is better when lower.
    #[serde(default)]
    pub tie_break: Option<String>,
    /// Whether there is a winner at all.
    #[serde(default = "yes")]
    pub ranks: bool,
}

fn yes() -> bool {
    true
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
    /// Only a group whose every trial has one has a score.
    pub score: Option<Score>,
    #[serde(skip)]
    tie_break: Option<f64>,
}

impl Group {
    pub fn mean(&self) -> Option<f64> {
        self.score.map(|score| score.mean)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Standings {
    format: u32,
    /// The format of the sweep's `recipe.toml`, which is that of a run's.
    #[serde(default)]
    recipe_format: Option<u32>,
    pub name: String,
    pub id: String,
    #[serde(flatten)]
    pub goal: Goal,
    pub axes: Vec<String>,
    pub trials: Vec<Entry>,
    /// Finished trials that the axes no longer reach. One whose score does not compare says so as its `reason`.
    #[serde(default)]
    pub others: Vec<Entry>,
}

impl Standings {
    pub fn new(name: &str, id: &str, goal: Goal, axes: Vec<String>, trials: Vec<Entry>) -> Self {
        Self {
            format: FORMAT,
            recipe_format: Some(Lock::FORMAT),
            name: name.into(),
            id: id.into(),
            goal,
            axes,
            trials,
            others: Vec::new(),
        }
    }

    pub fn is_in(folder: &Path) -> bool {
        folder.join(JSON).exists()
    }

    /// A damaged file counts as none, since the sweep can write it again.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        Ok(text::read_stored(&folder.join(JSON), FORMAT)?.ok())
    }

    /// Takes a folder that is new, or that holds the sweep with this id, as `is_own` tells.
    pub fn claim(folder: &Path, id: &str, is_own: impl Fn(&Self) -> bool) -> Result<FolderLock> {
        let foreign = || {
            [BEST_RECIPE, "sweep.csv", "sweep.md", REPORT].into_iter().any(|name| folder.join(name).exists())
        };
        let taken = match Self::read(folder)? {
            Some(other) => (!is_own(&other)).then(|| format!("a different sweep: {}, not {id}", other.id)),
            None if Lock::read(folder)?.is_some() => Some("a run".into()),
            None => (!Self::is_in(folder) && foreign()).then(|| "files that a sweep would overwrite".into()),
        };
        if let Some(other) = taken {
            return Err(Error::input(format!("{} holds {other}", folder.display())).hint(
                "other settings or other inputs make another sweep; choose another folder with --out",
            ));
        }
        let lock = FolderLock::take_soon(folder)?;
        atomic::sweep(folder);
        Ok(lock)
    }

    /// The groups of these trials, in the order in which they were planned.
    pub fn groups_among(&self, trials: &[usize]) -> Vec<Group> {
        let each = trials.chunk_by(|&a, &b| self.trials[a].group == self.trials[b].group).map(|members| {
            let entries = || members.iter().map(|&trial| &self.trials[trial]);
            let score = |metric: &String| {
                let values = entries().filter_map(|entry| entry.metrics.get(metric).copied());
                Score::of(values).filter(|score| score.count == members.len())
            };
            Group {
                number: self.trials[members[0]].group,
                status: entries().map(|entry| entry.status).max().unwrap_or(State::Pending),
                steps: entries().map(|entry| entry.steps).min().unwrap_or(0),
                trials: members.into(),
                score: score(&self.goal.metric),
                tie_break: self.goal.tie_break.as_ref().and_then(score).map(|score| score.mean),
            }
        });
        each.collect()
    }

    /// The better group comes first.
    pub fn order(&self, a: &Group, b: &Group) -> Ordering {
        let tie_break = |group: &Group| group.tie_break.unwrap_or(f64::INFINITY);
        self.goal.order(a.mean(), b.mean()).then(tie_break(a).total_cmp(&tie_break(b)))
    }

    /// Those that finished come first, and then those that halving let go furthest. Ties go by the runs' ids,
    /// which the order of a list does not change.
    pub fn ranking(&self) -> Vec<Group> {
        let mut groups = self.groups_among(&Vec::from_iter(0..self.trials.len()));
        let stopped = Vec::from_iter(groups.iter().filter(|group| group.status == State::Stopped).cloned());
        // One that ended early comes after all that were stopped later and did better.
        let stage = |group: &Group| {
            let rivals =
                stopped.iter().filter(|rival| rival.steps >= group.steps && self.order(rival, group).is_lt());
            match (group.status, rivals.map(|rival| rival.steps).min()) {
                (State::Stopped, _) => (State::Stopped, std::cmp::Reverse(group.steps)),
                (State::Finished, Some(steps)) => (State::Stopped, std::cmp::Reverse(steps)),
                (status, _) => (status, std::cmp::Reverse(0)),
            }
        };
        let id = |group: &Group| &self.trials[group.trials[0]].id;
        if self.goal.ranks {
            groups = Vec::from_iter(
                groups
                    .into_iter()
                    .map(|group| (stage(&group), group))
                    .sorted_by(|a, b| a.0.cmp(&b.0).then(self.order(&a.1, &b.1)).then(id(&a.1).cmp(id(&b.1))))
                    .map(|(_, group)| group),
            );
        }
        groups
    }

    /// The first trial of the best group that has finished.
    pub fn best(&self) -> Option<usize> {
        self.ranking()
            .first()
            .filter(|group| self.goal.ranks && group.status == State::Finished && group.score.is_some())
            .map(|group| group.trials[0])
    }

    /// Whether every trial has ended, one way or another.
    pub fn is_over(&self) -> bool {
        self.trials
            .iter()
            .all(|entry| [State::Finished, State::Stopped, State::Failed].contains(&entry.status))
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
        let mut ending = format!("{better} {} is better", self.goal.metric);
        if !self.goal.ranks {
            ending = "they are not ranked".into();
        } else if let [first, second, ..] = &self.ranking()[..]
            && self.best().is_some()
            && second.status == State::Finished
            && self.order(first, second).is_eq()
        {
            ending += ", and the first place is a tie";
        }
        format!("{} trials: {}; {ending}", self.trials.len(), counts.join(", "))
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
}
