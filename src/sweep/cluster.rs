//! A round of a sweep on Slurm.

use std::collections::BTreeSet;
use std::path::Path;

use super::course::Course;
use super::trials::Sweep;
use crate::error::{FileContext, Result};
use crate::launch::Orders;
use crate::launch::slurm::{Queue, Task};
use crate::recipe::launch::Slurm;
use crate::results::{self, State};

impl Sweep {
    /// Of the trials that lack the same stages, the first prepares them.
    fn tasks(&self, folder: &Path, trials: &[usize], pause: Option<u64>) -> Result<Vec<(&Slurm, Task)>> {
        let mut stages = BTreeSet::new();
        let each = trials.iter().map(|&number| {
            let trial = &self.trials[number];
            let task = Task {
                id: trial.id.clone(),
                folder: std::path::absolute(self.folder_for(folder, number, pause)).reading(folder)?,
                orders: Orders { trials: Some(self.trials.len()), ..Orders::for_job(&trial.recipe, pause)? },
                prepares: trial.pending_stages.as_ref().is_some_and(|key| stages.insert(key)),
            };
            Ok((trial.recipe.launch.slurm().expect("the plan has one kind of launch"), task))
        });
        each.collect()
    }

    /// The scripts of its first submission.
    pub fn dry_run(&self, folder: &Path) -> Result<String> {
        let (all, pause) =
            (Vec::from_iter(0..self.trials.len()), self.config.halving.map(|halving| halving.min_steps));
        Queue::peek(folder)?.show(&self.tasks(folder, &all, pause)?, self.config.parallel)
    }
}

impl Course<'_> {
    /// Submits those trials that have neither a result nor a job. Says whether the round is over.
    pub(super) fn round_on_slurm(&mut self, trials: &[usize], pause: Option<u64>) -> Result<bool> {
        let (sweep, monitor) = (self.sweep, &self.sweep.environment.store.monitor);
        let (queue, mut open, mut first) = (Queue::open(self.folder, monitor)?, trials.to_vec(), true);
        loop {
            let (jobs, mut idle) = (queue.jobs()?, Vec::new());
            for trial in std::mem::take(&mut open) {
                let (job, collected) = (jobs.get(&sweep.trials[trial].id), self.collect(trial, pause)?);
                // A paused trial counts once its job has gone, or has given way to the next round's.
                let waits =
                    |job: &&crate::launch::slurm::Job| !collected || (pause.is_some() && job.pause == pause);
                if let Some((runs, state)) = job.filter(waits).and_then(|job| job.queued.clone()) {
                    let entry = &mut self.standings.trials[trial];
                    (entry.status, entry.reason) =
                        (if runs { State::Running } else { State::Pending }, Some(state));
                    entry.steps = results::steps_taken(&sweep.folder(self.folder, trial));
                    open.push(trial);
                    continue;
                } else if !first || (!collected && job.is_some_and(|job| job.pause == pause)) {
                    self.conclude(trial, pause, job.map(|job| job.failure()))?;
                }
                idle.extend((first && !collected).then_some(trial));
            }
            queue.submit(&sweep.tasks(self.folder, &idle, pause)?, sweep.config.parallel, monitor)?;
            for &trial in &idle {
                let entry = &mut self.standings.trials[trial];
                (entry.status, entry.reason) = (State::Pending, Some("submitted".into()));
            }
            open.extend(idle);
            if open.is_empty() || !self.wait {
                return Ok(open.is_empty());
            }
            self.publish()?;
            queue.rest(monitor)?;
            first = false;
        }
    }
}
