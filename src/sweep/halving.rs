//! The rounds of a sweep: a single one, or with successive halving one for each pause.

use std::collections::BTreeSet;

use super::progress::SweepRun;
use crate::error::Result;
use crate::results::{Group, State};

impl SweepRun<'_> {
    /// Runs all rounds. If every trial that halving promoted fails, it starts over without those, so that the
    /// runners-up get their turn.
    pub(super) fn run_rounds(&mut self) -> Result<()> {
        let mut failed = BTreeSet::new();
        loop {
            let entrants = (0..self.sweep.trials.len())
                .filter(|&trial| !failed.contains(&self.sweep.trials[trial].group));
            if !self.successive_halving(entrants.collect())? || self.standings.best().is_some() {
                return Ok(());
            }
            let failed_before = failed.len();
            let entries = self.standings.trials.iter();
            failed.extend(entries.filter(|entry| entry.status == State::Failed).map(|entry| entry.group));
            if failed.len() == failed_before || self.standings.count(State::Stopped) == 0 {
                return Ok(());
            }
        }
    }

    /// Runs the `active` trials through all rounds. Returns false if Slurm jobs are still pending.
    fn successive_halving(&mut self, mut active: Vec<usize>) -> Result<bool> {
        let halving = self.sweep.config.halving;
        let mut pause = halving.map(|halving| halving.min_steps);
        loop {
            let has_rivals = self.standings.groups_among(&active).len() > 1;
            let Some((step, halving)) = pause.zip(halving).filter(|_| has_rivals) else {
                return self.round(&active, None);
            };
            if !self.round(&active, Some(step))? {
                // Meanwhile, trials that an earlier command ran to the end keep their final metrics.
                active.iter().try_for_each(|&trial| self.collect(trial, None).map(drop))?;
                return Ok(false);
            }
            let promoted = self.promoted(self.standings.groups_among(&active), halving.factor as usize);
            for entry in &mut self.standings.trials {
                if entry.status == State::Paused && !promoted.contains(&entry.group) {
                    entry.status = State::Stopped;
                }
            }
            active.retain(|&trial| self.standings.trials[trial].status == State::Paused);
            pause = Some(step.saturating_mul(halving.factor));
        }
    }

    /// The best 1 / `factor` of the unfinished groups, and any that tie with the last of those.
    fn promoted(&self, mut groups: Vec<Group>, factor: usize) -> BTreeSet<usize> {
        groups.retain(|group| group.status != State::Finished);
        let count = groups.len().div_ceil(factor);
        groups.retain(|group| group.status == State::Paused);
        groups.sort_by(|a, b| self.standings.order(a, b));
        let Some(last) = groups[..count.min(groups.len())].last() else { return BTreeSet::new() };
        groups
            .iter()
            .filter(|group| self.standings.order(group, last).is_le())
            .map(|group| group.number)
            .collect()
    }

    /// Runs the trials to `pause`, or to their end. Returns whether the round is over.
    fn round(&mut self, trials: &[usize], pause: Option<u64>) -> Result<bool> {
        if self.sweep.is_on_slurm() {
            self.round_on_slurm(trials, pause)
        } else {
            self.round_locally(trials, pause).map(|()| true)
        }
    }
}
