//! Running the trials: in one round, or with halving in several.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::mpsc;
use std::time::Instant;

use super::course::Course;
use super::trials::Sweep;
use crate::error::{FileContext, Result};
use crate::graph;
use crate::launch::local::{News, Orders, POLL, Process};
use crate::monitor::Unit;
use crate::recipe::relative;
use crate::results::{Group, Location, Standings, State};
use crate::run::{FinishedRuns, Progress};

impl Sweep {
    /// Runs what is left of it in `folder`. A trial's failure is its entry's, not an error.
    pub fn run(&self, folder: &Path, wait: bool, finished: &FinishedRuns) -> Result<Standings> {
        let _lock = Standings::claim(folder, self.id(), |stored| self.identity.matches(stored, folder))?;
        let entries = self.trials.iter().map(|trial| trial.entry(&self.axes)).collect();
        let standings = Standings::new(&self.name, self.id(), self.goal.clone(), self.axes.clone(), entries);
        let mut course =
            Course { sweep: self, folder, standings, wait, stale: true, next_writing: Instant::now() };
        if let Some(earlier) = Standings::read(folder)? {
            course.keep_others(earlier);
        }
        let outcome =
            course.publish().and_then(|()| self.begin(folder, finished)).and_then(|()| course.rounds());
        course.note_better_stopped();
        let written = course.publish();
        outcome.and(written).map(|()| course.standings)
    }

    /// Stores its recipe, and takes over the trials that have finished elsewhere.
    fn begin(&self, folder: &Path, finished: &FinishedRuns) -> Result<()> {
        let here = folder.canonicalize().writing(folder)?;
        self.recipe
            .write(folder, &|path| relative(self.models.get(path).map_or(path, String::as_str), &here))?;
        Location::write(&here)?;
        for (number, trial) in self.trials.iter().enumerate() {
            self.environment.store.monitor.proceed()?;
            if let Progress::Elsewhere { .. } = self.progress(number, folder, finished) {
                let plan = graph::plan(trial.recipe.clone(), &self.environment)?;
                // If its inputs have changed since, its own process says so.
                if plan.id == trial.id {
                    finished.reuse(&plan, &self.folder(folder, number))?;
                }
            }
        }
        Ok(())
    }
}

impl Course<'_> {
    /// If all that halving let go on have failed, it is played again without them, so the runners-up go on.
    fn rounds(&mut self) -> Result<()> {
        let mut failed = BTreeSet::new();
        loop {
            let entrants = (0..self.sweep.trials.len())
                .filter(|&trial| !failed.contains(&self.sweep.trials[trial].group));
            if !self.tournament(entrants.collect())? || self.standings.best().is_some() {
                return Ok(());
            }
            let known = failed.len();
            let entries = self.standings.trials.iter();
            failed.extend(entries.filter(|entry| entry.status == State::Failed).map(|entry| entry.group));
            if failed.len() == known || self.standings.count(State::Stopped) == 0 {
                return Ok(());
            }
        }
    }

    /// Says whether it is over.
    fn tournament(&mut self, mut going: Vec<usize>) -> Result<bool> {
        let halving = self.sweep.config.halving;
        let mut pause = halving.map(|halving| halving.min_steps);
        loop {
            let has_rivals = self.standings.groups_among(&going).len() > 1;
            let Some((step, halving)) = pause.zip(halving).filter(|_| has_rivals) else {
                return self.round(&going, None);
            };
            if !self.round(&going, Some(step))? {
                // Those that an earlier command took to their end keep their final metrics meanwhile.
                going.iter().try_for_each(|&trial| self.collect(trial, None).map(drop))?;
                return Ok(false);
            }
            let promoted = self.promoted(self.standings.groups_among(&going), halving.factor as usize);
            for entry in &mut self.standings.trials {
                if entry.status == State::Paused && !promoted.contains(&entry.group) {
                    entry.status = State::Stopped;
                }
            }
            going.retain(|&trial| self.standings.trials[trial].status == State::Paused);
            pause = Some(step.saturating_mul(halving.factor));
        }
    }

    /// The best one in `factor` of the groups that are not at their end, and any that tie with the last of those.
    fn promoted(&self, mut groups: Vec<Group>, factor: usize) -> BTreeSet<usize> {
        groups.retain(|group| group.status != State::Finished);
        let places = groups.len().div_ceil(factor);
        groups.retain(|group| group.status == State::Paused);
        groups.sort_by(|a, b| self.standings.order(a, b));
        let Some(last) = groups[..places.min(groups.len())].last() else { return BTreeSet::new() };
        groups
            .iter()
            .filter(|group| self.standings.order(group, last).is_le())
            .map(|group| group.number)
            .collect()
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
        let (store, all) = (&self.sweep.environment.store, &self.sweep.trials);
        let mut waiting = Vec::new();
        for &trial in trials {
            if !self.collect(trial, pause)? {
                waiting.push(trial);
            }
        }
        let name = pause.map_or("trials".into(), |step| format!("trials to step {step}"));
        let (mut done, parallel) =
            ((trials.len() - waiting.len()) as u64, self.sweep.at_once().min(waiting.len()).max(1));
        let task = store.monitor.task(name, Unit::Items, done, trials.len() as u64);
        let threads = (std::thread::available_parallelism().map_or(1, usize::from) / parallel).max(1);
        let ((sender, news), mut waiting) = (mpsc::channel(), waiting.into_iter());
        // By trial, with its local rank.
        let mut running: BTreeMap<usize, (usize, Process)> = BTreeMap::new();
        loop {
            if self.stale && Instant::now() >= self.next_writing {
                self.publish()?;
            }
            let going = store.monitor.proceed();
            if let Some(trial) = (going.is_ok() && running.len() < parallel).then(|| waiting.next()).flatten()
            {
                let local_rank = (0..parallel)
                    .find(|&local_rank| running.values().all(|(taken, _)| *taken != local_rank))
                    .unwrap_or(0);
                let id = Some(all[trial].id.clone());
                let orders = Orders {
                    recipe: all[trial].recipe.text()?,
                    id,
                    pause,
                    threads: Some(threads),
                    local_rank,
                    trials: Some(all.len()),
                };
                let process = Process::start(
                    &orders,
                    &self.sweep.folder_for(self.folder, trial, pause),
                    trial,
                    sender.clone(),
                )?;
                running.insert(trial, (local_rank, process));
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
                    self.conclude(trial, pause, failure)?;
                    done += 1;
                    task.advance(done);
                }
                Err(_) => {}
            }
        }
    }
}
