//! `sweep.json`: a sweep's trials with their results, and their ranking.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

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
/// A folder inside a trial's. A trial that once ran past a pause without being evaluated there reruns to it here.
pub const REPLAY: &str = "replay";
pub const TRIAL_LOG: &str = "stderr.log";
pub const BEST_RECIPE: &str = "best.toml";

/// The metric that ranks the trials.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Goal {
    pub metric: String,
    pub maximize: bool,
    /// A metric that breaks ties, where lower is better.
    #[serde(default)]
    pub tie_break: Option<String>,
    /// False with `sweep.rank = false`, which picks no winner.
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

/// A trial's status. The variants are in the order in which they rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum State {
    #[serde(rename = "finished")]
    Finished,
    #[serde(rename = "running")]
    Running,
    /// Paused by halving, until the other trials reach the same step.
    #[serde(rename = "paused")]
    Paused,
    #[serde(rename = "interrupted")]
    Interrupted,
    /// Eliminated by halving.
    #[serde(rename = "stopped")]
    Stopped,
    #[serde(rename = "pending")]
    Pending,
    #[serde(rename = "failed")]
    Failed,
}

/// One trial's row.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub id: String,
    pub status: State,
    /// Why it failed, or a note to show beside its status.
    pub reason: Option<String>,
    /// Whether it missed a value in `[expect]`.
    pub missed: bool,
    /// Trials that differ only in their seeds have the same number.
    pub group: usize,
    pub seed: u64,
    pub steps: u64,
    /// The value of each axis.
    pub values: BTreeMap<String, Value>,
    /// Those values for display, in the order of the axes.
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
        Self {
            id: id.into(),
            status: State::Pending,
            reason: None,
            missed: false,
            group,
            seed,
            steps: 0,
            values,
            labels,
            metrics: Metrics::new(),
        }
    }
}

/// The trials that differ only in their seeds.
#[derive(Debug, Clone, Serialize)]
pub struct Group {
    pub number: usize,
    /// The worst status among its trials.
    pub status: State,
    pub steps: u64,
    /// Indices of the sweep's trials.
    pub trials: Vec<usize>,
    /// The goal metric over its seeds, if every trial has a value.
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
    /// Trials that finished earlier and are outside the current grid. If a score is not comparable, `reason` says
    /// why.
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

    /// Locks a folder that is new or already holds this sweep. `is_own` says whether a stored sweep is this one.
    pub fn claim(folder: &Path, id: &str, is_own: impl Fn(&Self) -> bool) -> Result<FolderLock> {
        let has_other_files = || {
            [BEST_RECIPE, "sweep.csv", "sweep.md", REPORT].into_iter().any(|name| folder.join(name).exists())
        };
        let taken = match Self::read(folder)? {
            Some(other) => (!is_own(&other)).then(|| format!("a different sweep: {}, not {id}", other.id)),
            None if Lock::read(folder)?.is_some() => Some("a run".into()),
            None => (!Self::is_in(folder) && has_other_files())
                .then(|| "files that a sweep would overwrite".into()),
        };
        if let Some(other) = taken {
            return Err(Error::input(format!("{} holds {other}", folder.display())).hint(
                "choose another folder with --out; changing the settings or the input files makes a new sweep",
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

    /// The groups, best first: finished ones, and then those that halving stopped latest. Ties are broken by run id,
    /// so the order of an axis's values does not matter.
    pub fn ranking(&self) -> Vec<Group> {
        let groups = self.groups_among(&Vec::from_iter(0..self.trials.len()));
        if !self.goal.ranks {
            return groups;
        }
        let stopped = Vec::from_iter(groups.iter().filter(|group| group.status == State::Stopped).cloned());
        // A group that finished early, as by `patience`, ranks below those that were stopped later with a better
        // score.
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
        let mut staged = Vec::from_iter(groups.into_iter().map(|group| (stage(&group), group)));
        staged.sort_by(|(stage_a, a), (stage_b, b)| {
            stage_a.cmp(stage_b).then(self.order(a, b)).then(id(a).cmp(id(b)))
        });
        staged.into_iter().map(|(_, group)| group).collect()
    }

    /// The top of the ranking, if it has finished with a score.
    fn best_group(&self) -> Option<Group> {
        let first = self.ranking().into_iter().next()?;
        (self.goal.ranks && first.status == State::Finished && first.score.is_some()).then_some(first)
    }

    /// The index of the best group's first trial.
    pub fn best(&self) -> Option<usize> {
        Some(self.best_group()?.trials[0])
    }

    /// The best group's mean score.
    pub fn best_score(&self) -> Option<f64> {
        self.best_group()?.mean()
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
            ending += ", and first place is tied";
        }
        let noun = if self.trials.len() == 1 { "trial" } else { "trials" };
        format!("{} {noun}: {}; {ending}", self.trials.len(), counts.join(", "))
    }

    /// Every trial, in the order of the ranking.
    pub fn ranked_trials(&self) -> Vec<&Entry> {
        self.ranking().into_iter().flat_map(|group| group.trials).map(|trial| &self.trials[trial]).collect()
    }

    /// The names of all the trials' metrics, with the goal first.
    pub fn metric_names(&self) -> Vec<&String> {
        let all = BTreeSet::from_iter(self.trials.iter().flat_map(|entry| entry.metrics.keys()));
        [&self.goal.metric]
            .into_iter()
            .chain(all.into_iter().filter(|name| **name != self.goal.metric))
            .collect()
    }
}
