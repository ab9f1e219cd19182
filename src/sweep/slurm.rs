//! A round of a sweep on Slurm.

use std::collections::BTreeSet;
use std::path::Path;

use super::plan::Sweep;
use super::progress::SweepRun;
use crate::error::{FileContext, Result};
use crate::launch::LaunchRequest;
use crate::launch::slurm::{Job, Queue, Task};
use crate::recipe::launch::Slurm;
use crate::results::{self, State};

impl Sweep {
    /// A Slurm task for each trial. Where several need the same uncached stages, the first one prepares them.
    fn tasks(&self, folder: &Path, trials: &[usize], pause: Option<u64>) -> Result<Vec<(&Slurm, Task)>> {
        let mut stages = BTreeSet::new();
        let each = trials.iter().map(|&number| {
            let trial = &self.trials[number];
            let task = Task {
                id: trial.id.clone(),
                folder: std::path::absolute(self.folder_for(folder, number, pause)).reading(folder)?,
                orders: LaunchRequest {
                    trials: Some(self.trials.len()),
                    ..LaunchRequest::for_job(&trial.recipe, pause)?
                },
                prepares: trial.pending_stages.as_ref().is_some_and(|key| stages.insert(key)),
            };
            Ok((trial.recipe.launch.slurm().expect("the plan has one kind of launch"), task))
        });
        each.collect()
    }

    /// The job scripts that the first round would submit.
    pub fn dry_run(&self, folder: &Path) -> Result<String> {
        let all = Vec::from_iter(0..self.trials.len());
        let pause = self.config.halving.map(|halving| halving.min_steps);
        Queue::peek(folder)?.show(&self.tasks(folder, &all, pause)?, self.config.parallel)
    }
}

impl SweepRun<'_> {
    /// Submits the trials that have neither a result nor a job. Returns whether the round is over.
    pub(super) fn round_on_slurm(&mut self, trials: &[usize], pause: Option<u64>) -> Result<bool> {
        let sweep = self.sweep;
        let monitor = &sweep.environment.store.monitor;
        let queue = Queue::open(self.folder, monitor)?;
        let mut unfinished = trials.to_vec();
        let mut is_first_poll = true;
        loop {
            let jobs = queue.jobs()?;
            let mut to_submit = Vec::new();
            for trial in std::mem::take(&mut unfinished) {
                let job = jobs.get(&sweep.trials[trial].id);
                let has_result = self.collect(trial, pause)?;
                // A paused trial is done with this round once its job has left the queue, or is the next round's.
                let must_wait = |job: &&Job| !has_result || (pause.is_some() && job.pause == pause);
                if let Some((is_running, state)) = job.filter(must_wait).and_then(|job| job.queued.clone()) {
                    let entry = &mut self.standings.trials[trial];
                    entry.status = if is_running { State::Running } else { State::Pending };
                    entry.reason = Some(state);
                    entry.steps = results::steps_taken(&sweep.folder(self.folder, trial));
                    unfinished.push(trial);
                    continue;
                }
                if !is_first_poll || (!has_result && job.is_some_and(|job| job.pause == pause)) {
                    self.conclude(trial, pause, job.map(|job| job.failure()))?;
                }
                if is_first_poll && !has_result {
                    to_submit.push(trial);
                }
            }
            queue.submit(&sweep.tasks(self.folder, &to_submit, pause)?, sweep.config.parallel, monitor)?;
            for &trial in &to_submit {
                let entry = &mut self.standings.trials[trial];
                entry.status = State::Pending;
                entry.reason = Some("submitted".into());
            }
            unfinished.extend(to_submit);
            if unfinished.is_empty() || !self.wait {
                return Ok(unfinished.is_empty());
            }
            self.publish()?;
            queue.rest(monitor)?;
            is_first_poll = false;
        }
    }
}
