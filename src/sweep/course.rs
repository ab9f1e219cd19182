//! A sweep under way: what has become of each trial, and keeping the tables current.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use super::trials::{Sweep, describe};
use crate::error::{FileContext, Result};
use crate::io::atomic;
use crate::results::{BEST_RECIPE, Standings, State, Status, Summary, Verdict, report, show};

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
    /// Takes a trial's metrics from its folder, if it has come as far as `pause` or to its end.
    pub(super) fn collect(&mut self, trial: usize, pause: Option<u64>) -> Result<bool> {
        let folder = self.sweep.folder(self.folder, trial);
        atomic::refresh(&Summary::pause_folder(&folder, pause.unwrap_or(0)));
        let paused =
            pause.map(|step| Summary::read(&Summary::pause_folder(&folder, step))).transpose()?.flatten();
        let Some(summary) =
            paused.or(Summary::read(&folder)?.filter(|summary| summary.status == Status::Finished))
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
        self.stale = true;
        Ok(true)
    }

    pub(super) fn conclude(
        &mut self,
        trial: usize,
        pause: Option<u64>,
        failure: Option<String>,
    ) -> Result<()> {
        let (monitor, collected) = (&self.sweep.store.monitor, self.collect(trial, pause)?);
        let (entry, metric) = (&mut self.standings.trials[trial], &self.standings.goal.metric);
        let whose = format!("trial {} ({})", entry.id, describe(&self.sweep.trials[trial].point));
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
            (entry.status, entry.reason, entry.metrics) = (State::Failed, Some(reason), Default::default());
        }
        Ok(())
    }

    pub(super) fn publish(&mut self) -> Result<()> {
        let start = Instant::now();
        self.standings.write(self.folder)?;
        report::write_sweep(self.folder, &self.standings)?;
        let path = self.folder.join(BEST_RECIPE);
        match self.standings.best() {
            Some(best) => atomic::write(
                &path,
                self.sweep.trials[best].recipe.stored_in(self.folder, &BTreeMap::new())?,
            )?,
            None if path.exists() => std::fs::remove_file(&path).writing(&path)?,
            None => {}
        }
        (self.stale, self.next_writing) = (false, Instant::now() + start.elapsed() * WRITING_PAUSE);
        Ok(())
    }
}
