//! Running the trials: in one round, or with halving in several, and keeping the tables current.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::launch::{News, Orders, Process};
use super::{Sweep, describe, label};
use crate::error::{FileContext, Result};
use crate::monitor::Unit;
use crate::results::{BEST_RECIPE, Entry, Standings, State, Status, Summary, Verdict, figure};
use crate::store::atomic;

const POLL: Duration = Duration::from_millis(100);
/// The tables are rewritten once this many times as long has passed as they last took.
const WRITING_PAUSE: u32 = 20;

pub(super) struct Course<'a> {
    pub sweep: &'a Sweep,
    pub folder: &'a Path,
    pub standings: Standings,
    /// Whether to stay until Slurm's jobs have ended.
    pub wait: bool,

    /// Whether the tables on disk are behind, and from when they may be written again.
    stale: bool,
    next_writing: Instant,
}

impl Sweep {
    /// Runs what is left of it in `folder`. A trial's failure is its entry's, not an error.
    pub fn run(&self, folder: &Path, wait: bool) -> Result<Standings> {
        let _lock = Standings::claim(folder, &self.id)?;
        let entries = self.trials.iter().map(|trial| {
            let values = trial.point.iter().map(|(axis, value)| (axis.clone(), serde_json::json!(value)));
            let labels = trial.point.iter().map(|(_, value)| label(value)).collect();
            Entry::pending(&trial.id, trial.group, trial.recipe.seed, values.collect(), labels)
        });
        let standings =
            Standings::new(&self.name, &self.id, self.goal.clone(), self.axes(), entries.collect());
        let mut course =
            Course { sweep: self, folder, standings, wait, stale: true, next_writing: Instant::now() };
        let outcome = course.rounds();
        let written = course.publish();
        outcome.and(written).map(|()| course.standings)
    }
}

impl Course<'_> {
    fn rounds(&mut self) -> Result<()> {
        let halving = self.sweep.config.halving;
        let (mut going, mut pause) =
            (Vec::from_iter(0..self.sweep.trials.len()), halving.map(|halving| halving.min_steps));
        loop {
            let groups = BTreeSet::from_iter(going.iter().map(|&trial| self.sweep.trials[trial].group));
            let Some((step, halving)) = pause.zip(halving).filter(|_| groups.len() > 1) else {
                return self.round(&going, None).map(drop);
            };
            if !self.round(&going, Some(step))? {
                // Those that an earlier command took to their end keep their final figures meanwhile.
                return going.iter().try_for_each(|&trial| self.collect(trial, None).map(drop));
            }
            let mut ranked = self.standings.groups_among(&going);
            ranked.retain(|group| group.score.is_some());
            ranked.sort_by(|a, b| self.standings.goal.order(a.mean(), b.mean()));
            let kept = BTreeSet::from_iter(
                ranked.iter().take(groups.len().div_ceil(halving.factor as usize)).map(|group| group.number),
            );
            for entry in self
                .standings
                .trials
                .iter_mut()
                .filter(|entry| entry.status == State::Paused && !kept.contains(&entry.group))
            {
                entry.status = State::Stopped;
            }
            going.retain(|&trial| self.standings.trials[trial].status == State::Paused);
            pause = Some(step.saturating_mul(halving.factor));
        }
    }

    /// Takes a trial's figures from its folder, if it has come as far as `pause` or to its end.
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

    /// Says whether the round is over.
    fn round(&mut self, trials: &[usize], pause: Option<u64>) -> Result<bool> {
        if self.sweep.is_on_slurm() {
            self.round_on_slurm(trials, pause)
        } else {
            self.round_here(trials, pause).map(|()| true)
        }
    }

    fn round_here(&mut self, trials: &[usize], pause: Option<u64>) -> Result<()> {
        let Sweep { store, trials: all, .. } = self.sweep;
        let (mut waiting, mut ids) = (Vec::new(), BTreeSet::new());
        for &trial in trials {
            if !self.collect(trial, pause)? && ids.insert(&all[trial].id) {
                waiting.push(trial);
            }
        }
        let name = pause.map_or("trials".into(), |step| format!("trials to step {step}"));
        let (mut done, parallel) =
            ((trials.len() - waiting.len()) as u64, self.sweep.at_once().min(waiting.len()).max(1));
        let task = store.monitor.task(name, Unit::Items, done, trials.len() as u64);
        let threads = (std::thread::available_parallelism().map_or(1, usize::from) / parallel).max(1);
        let ((sender, news), mut waiting) = (mpsc::channel(), waiting.into_iter());
        // By trial, with its seat.
        let mut running: BTreeMap<usize, (usize, Process)> = BTreeMap::new();
        loop {
            if self.stale && Instant::now() >= self.next_writing {
                self.publish()?;
            }
            let going = store.monitor.proceed();
            if let Some(trial) = (going.is_ok() && running.len() < parallel).then(|| waiting.next()).flatten()
            {
                let seat = (0..parallel)
                    .find(|&seat| running.values().all(|(taken, _)| *taken != seat))
                    .unwrap_or(0);
                let orders =
                    Orders { recipe: all[trial].recipe.text()?, pause, threads: Some(threads), seat };
                let process =
                    Process::start(&orders, &self.sweep.folder(self.folder, trial), trial, sender.clone())?;
                running.insert(trial, (seat, process));
                (self.standings.trials[trial].status, self.stale) = (State::Running, true);
                continue;
            } else if running.is_empty() {
                return going;
            }
            running.values_mut().filter(|_| going.is_err()).for_each(|(_, process)| process.stop());
            match news.recv_timeout(POLL) {
                Ok((trial, News::Said(line))) => {
                    task.report(done, format!("{}: {line}", all[trial].id), false)
                }
                Ok((trial, News::Ended(failure))) => {
                    running.remove(&trial);
                    for &twin in trials.iter().filter(|&&other| all[other].id == all[trial].id) {
                        self.conclude(twin, pause, failure.clone())?;
                    }
                    done += 1;
                    task.advance(done);
                }
                Err(_) => {}
            }
        }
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
            let score = entry.metrics.get(metric).map_or("is missing".into(), |&value| figure(metric, value));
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
