//! A sweep under way: what has become of each trial, and keeping the tables current.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use super::trials::Sweep;
use crate::error::{FileContext, Result};
use crate::io::atomic;
use crate::recipe::{Meaning, Overrides, Recipe};
use crate::redact;
use crate::results::{
    BEST_RECIPE, Entry, Lock, Score, Standings, State, Status, Summary, TRIALS, Verdict, report, show,
};

/// The tables are rewritten once this many times as long has passed as they last took.
const WRITING_PAUSE: u32 = 20;

pub(super) struct Course<'a> {
    pub sweep: &'a Sweep,
    pub folder: &'a Path,
    pub standings: Standings,
    /// Whether to stay until Slurm's jobs have ended.
    pub wait: bool,
    /// Whether the tables on disk are behind, and from when they may be written again.
    pub stale: bool,
    pub next_writing: Instant,
}

impl Course<'_> {
    /// Keeps the finished trials of an `earlier` table that the axes no longer reach.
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
            reason: difference.map(|basis| format!("does not compare: the trials {}", basis.difference())),
            steps: summary.steps,
            metrics: summary.metrics,
            labels: entry.labels.iter().map(|label| redact::shown(label)).collect(),
            values,
            ..entry
        })
    }

    /// Halving may stop a trial that has finished before, and did better than the winner.
    pub(super) fn note_better_stopped(&mut self) {
        let Some(best) = self.standings.best().and_then(|_| self.standings.ranking()[0].mean()) else {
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
                    "it has finished before with {}, better than the winner",
                    score.show(&goal.metric)
                );
                self.standings.trials[group.trials[0]].reason = Some(reason);
            }
        }
    }

    /// Takes a trial's metrics from its folder, if it has come as far as `pause` or to its end.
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
        let (entry, finished) = (&mut self.standings.trials[trial], summary.status == Status::Finished);
        let misses =
            Verdict::of_expectations(&self.sweep.trials[trial].recipe.expect, &summary, &folder)?.misses();
        entry.missed = finished && misses > 0;
        entry.reason = entry.missed.then(|| format!("missed {misses} of its expected figures"));
        (entry.status, entry.steps, entry.metrics) =
            (if finished { State::Finished } else { State::Paused }, summary.steps, summary.metrics);
        let goal = &self.standings.goal;
        if goal.ranks && !entry.metrics.contains_key(&goal.metric) {
            entry.status = State::Failed;
            entry.reason = Some(format!("its {} is missing or not finite", goal.metric));
        }
        self.stale = true;
        Ok(true)
    }

    pub(super) fn conclude(
        &mut self,
        trial: usize,
        pause: Option<u64>,
        failure: Option<String>,
    ) -> Result<()> {
        let (monitor, collected) = (&self.sweep.environment.store.monitor, self.collect(trial, pause)?);
        let (entry, metric) = (&mut self.standings.trials[trial], &self.standings.goal.metric);
        let whose = format!("trial {} ({})", entry.id, self.sweep.trials[trial].describe());
        self.stale = true;
        if collected {
            let score = entry.metrics.get(metric).map_or("is missing".into(), |&value| show(metric, value));
            monitor.note(format!("{whose}: {metric} {score} after {} steps", entry.steps));
        } else if monitor.proceed().is_err() {
            entry.status = State::Interrupted;
        } else {
            let reason = failure.unwrap_or("it left no summary".into());
            monitor.warn(format!("{whose} failed: {reason}"));
            entry.steps =
                Summary::read(&self.sweep.folder(self.folder, trial))?.map_or(0, |summary| summary.steps);
            (entry.status, entry.reason, entry.metrics) =
                (State::Failed, Some(redact::shown(&reason)), Default::default());
        }
        Ok(())
    }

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
        (self.stale, self.next_writing) = (false, Instant::now() + start.elapsed() * WRITING_PAUSE);
        Ok(())
    }
}
