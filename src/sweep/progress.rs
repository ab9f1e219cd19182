//! A sweep in progress: collecting each trial's result, and keeping the tables and the report up to date.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use super::plan::Sweep;
use crate::error::{FileContext, Result};
use crate::io::atomic;
use crate::recipe::{Meaning, Overrides, Recipe};
use crate::redact;
use crate::results::{
    BEST_RECIPE, Entry, Lock, Score, Standings, State, Status, Summary, TRIALS, Verdict, report, show,
};

/// After writing the tables, wait this many times as long as that took before writing them again.
const WRITE_BACKOFF: u32 = 20;

pub(super) struct SweepRun<'a> {
    pub sweep: &'a Sweep,
    pub folder: &'a Path,
    pub standings: Standings,
    /// Whether to wait until Slurm's jobs have ended.
    pub wait: bool,
    /// Whether the tables on disk are out of date.
    pub is_stale: bool,
    /// When they may next be written.
    pub next_write: Instant,
}

impl SweepRun<'_> {
    /// Carries over the finished trials of an `earlier` table that are outside the current grid.
    pub(super) fn keep_others(&mut self, earlier: Standings) {
        let current: BTreeSet<&String> = self.sweep.trials.iter().map(|trial| &trial.id).collect();
        let others =
            earlier.trials.into_iter().chain(earlier.others).filter(|entry| !current.contains(&entry.id));
        self.standings.others = others.filter_map(|entry| self.as_other(entry)).collect();
    }

    fn as_other(&self, entry: Entry) -> Option<Entry> {
        let folder = self.folder.join(TRIALS).join(&entry.id);
        let summary = Summary::read(&folder).ok()?.filter(|summary| summary.status == Status::Finished)?;
        let recipe = Recipe::of_run(&folder, &Overrides::default()).ok()?.0;
        let meaning = Meaning::of(&recipe, &Lock::read(&folder).ok()??);
        let difference =
            Meaning::difference(&self.standings.goal.metric, &[&self.sweep.trials[0].meaning, &meaning]);
        let values =
            serde_json::from_str(&redact::private(&serde_json::json!(entry.values).to_string())).ok()?;
        Some(Entry {
            status: State::Finished,
            reason: difference.map(|basis| format!("not comparable: the trials {}", basis.difference())),
            steps: summary.steps,
            metrics: summary.metrics,
            labels: entry.labels.iter().map(|label| redact::shown(label)).collect(),
            values,
            ..entry
        })
    }

    /// Adds a note to each stopped trial that an earlier command ran to its end, with a better score than the
    /// winner.
    pub(super) fn note_better_stopped(&mut self) {
        let Some(best) = self.standings.best_score() else {
            return;
        };
        let goal = self.standings.goal.clone();
        for group in self.standings.ranking().into_iter().filter(|group| group.status == State::Stopped) {
            let finals = group.trials.iter().filter_map(|&trial| {
                let summary = Summary::read(&self.sweep.folder(self.folder, trial)).ok()??;
                summary.metrics.get(&goal.metric).copied().filter(|_| summary.status == Status::Finished)
            });
            let score = Score::of(finals).filter(|score| score.count == group.trials.len());
            if let Some(score) = score.filter(|score| goal.order(Some(score.mean), Some(best)).is_lt()) {
                let reason = format!(
                    "an earlier run of it finished with {}, better than the winner",
                    score.show(&goal.metric)
                );
                self.standings.trials[group.trials[0]].reason = Some(reason);
            }
        }
    }

    /// Reads a trial's metrics from its folder. Returns false if it has reached neither `pause` nor its end.
    pub(super) fn collect(&mut self, trial: usize, pause: Option<u64>) -> Result<bool> {
        atomic::refresh(&Summary::pause_folder(&self.sweep.folder(self.folder, trial), pause.unwrap_or(0)));
        let folder = self.sweep.folder_for(self.folder, trial, pause);
        let paused =
            pause.map(|step| Summary::read(&Summary::pause_folder(&folder, step))).transpose()?.flatten();
        let wants_model = self.sweep.trials[trial].recipe.export.model;
        let finished = Summary::read(&folder)?
            .filter(|summary| summary.status == Status::Finished && !(summary.without_model && wants_model));
        let Some(summary) = paused.or(finished).filter(|summary| summary.id == self.sweep.trials[trial].id)
        else {
            return Ok(false);
        };
        let entry = &mut self.standings.trials[trial];
        let finished = summary.status == Status::Finished;
        let misses =
            Verdict::of_expectations(&self.sweep.trials[trial].recipe.expect, &summary, &folder)?.misses();
        entry.missed = finished && misses > 0;
        entry.reason = entry.missed.then(|| format!("missed {misses} of the values in [expect]"));
        entry.status = if finished { State::Finished } else { State::Paused };
        entry.steps = summary.steps;
        entry.metrics = summary.metrics;
        let goal = &self.standings.goal;
        if goal.ranks && !entry.metrics.contains_key(&goal.metric) {
            entry.status = State::Failed;
            entry.reason = Some(format!("its {} is missing or not finite", goal.metric));
        }
        self.is_stale = true;
        Ok(true)
    }

    /// Records and reports the outcome of a trial whose process or job has ended.
    pub(super) fn conclude(
        &mut self,
        trial: usize,
        pause: Option<u64>,
        failure: Option<String>,
    ) -> Result<()> {
        let monitor = &self.sweep.environment.store.monitor;
        let collected = self.collect(trial, pause)?;
        let entry = &mut self.standings.trials[trial];
        let metric = &self.standings.goal.metric;
        let name = format!("trial {} ({})", entry.id, self.sweep.trials[trial].describe());
        self.is_stale = true;
        if collected {
            let score = entry.metrics.get(metric).map_or("is missing".into(), |&value| show(metric, value));
            monitor.note(format!("{name}: {metric} {score} after {} steps", entry.steps));
        } else if monitor.check_stop().is_err() {
            entry.status = State::Interrupted;
        } else {
            let reason = failure.unwrap_or("it ended without writing summary.json".into());
            monitor.warn(format!("{name} failed: {reason}"));
            entry.steps =
                Summary::read(&self.sweep.folder(self.folder, trial))?.map_or(0, |summary| summary.steps);
            entry.status = State::Failed;
            entry.reason = Some(redact::shown(&reason));
            entry.metrics.clear();
        }
        Ok(())
    }

    /// Writes the tables, the report and `best.toml`.
    pub(super) fn publish(&mut self) -> Result<()> {
        let start = Instant::now();
        self.standings.write(self.folder)?;
        report::write_sweep(self.folder, &self.standings)?;
        let path = self.folder.join(BEST_RECIPE);
        match self.standings.best() {
            Some(best) => atomic::write(&path, self.sweep.trials[best].recipe.stored_in(self.folder, None)?)?,
            None if path.exists() => std::fs::remove_file(&path).writing(&path)?,
            None => {}
        }
        self.is_stale = false;
        self.next_write = Instant::now() + start.elapsed() * WRITE_BACKOFF;
        Ok(())
    }
}
