//! A round of a sweep on this machine, with a process for each trial.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::Instant;

use super::progress::SweepRun;
use crate::error::Result;
use crate::launch::local::{LaunchRequest, POLL, Process, ProcessEvent};
use crate::monitor::Unit;
use crate::results::State;

impl SweepRun<'_> {
    /// Runs the trials that have no result yet, `sweep.parallel` at a time.
    pub(super) fn round_locally(&mut self, trials: &[usize], pause: Option<u64>) -> Result<()> {
        let sweep = self.sweep;
        let monitor = &sweep.environment.store.monitor;
        let mut waiting = Vec::new();
        for &trial in trials {
            if !self.collect(trial, pause)? {
                waiting.push(trial);
            }
        }
        let name =
            pause.map_or("running the trials".into(), |step| format!("running the trials to step {step}"));
        let mut done = (trials.len() - waiting.len()) as u64;
        let task = monitor.task(name, Unit::Items, done, trials.len() as u64);
        let parallel = sweep.at_once().min(waiting.len()).max(1);
        let threads = (std::thread::available_parallelism().map_or(1, usize::from) / parallel).max(1);
        let (sender, receiver) = mpsc::channel();
        let mut waiting = waiting.into_iter();
        // For each running trial, its local rank and its process.
        let mut running: BTreeMap<usize, (usize, Process)> = BTreeMap::new();
        loop {
            if self.is_stale && Instant::now() >= self.next_write {
                self.publish()?;
            }
            let check_stop = monitor.check_stop();
            if check_stop.is_ok()
                && running.len() < parallel
                && let Some(trial) = waiting.next()
            {
                let local_rank = (0..parallel)
                    .find(|&local_rank| running.values().all(|(taken, _)| *taken != local_rank))
                    .unwrap_or(0);
                let orders = LaunchRequest {
                    recipe: sweep.trials[trial].recipe.text()?,
                    id: Some(sweep.trials[trial].id.clone()),
                    pause,
                    threads: Some(threads),
                    local_rank,
                    trials: Some(sweep.trials.len()),
                };
                let folder = sweep.folder_for(self.folder, trial, pause);
                running.insert(trial, (local_rank, Process::start(&orders, &folder, trial, sender.clone())?));
                self.standings.trials[trial].status = State::Running;
                self.is_stale = true;
                continue;
            }
            if running.is_empty() {
                return check_stop;
            }
            if check_stop.is_err() {
                running.values_mut().for_each(|(_, process)| process.stop());
            }
            match receiver.recv_timeout(POLL) {
                Ok((trial, ProcessEvent::StderrLine(line))) => {
                    task.report(done, format!("{}: {line}", sweep.trials[trial].id), false)
                }
                Ok((trial, ProcessEvent::Ended(failure))) => {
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
