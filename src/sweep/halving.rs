//! Running the trials: in one round, or with halving in several.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::course::Course;
use super::trials::{Sweep, label};
use crate::error::Result;
use crate::launch::local::{News, Orders, Process};
use crate::monitor::Unit;
use crate::results::{Entry, Standings, State};

const POLL: Duration = Duration::from_millis(100);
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
                // Those that an earlier command took to their end keep their final metrics meanwhile.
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
                let orders =
                    Orders { recipe: all[trial].recipe.text()?, pause, threads: Some(threads), local_rank };
                let process =
                    Process::start(&orders, &self.sweep.folder(self.folder, trial), trial, sender.clone())?;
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
}
