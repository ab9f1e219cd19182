//! Running a planned sweep in its folder.

use std::path::Path;
use std::time::Instant;

use super::plan::Sweep;
use super::progress::SweepRun;
use crate::error::{FileContext, Result};
use crate::graph;
use crate::recipe::relative;
use crate::results::{Location, Standings};
use crate::run::{FinishedRuns, Progress};

impl Sweep {
    /// Runs the remaining trials in `folder`. A failed trial is recorded in its row, and is not an error.
    pub fn run(&self, folder: &Path, wait: bool, finished: &FinishedRuns) -> Result<Standings> {
        let _lock = Standings::claim(folder, self.id(), |stored| self.identity.matches(stored, folder))?;
        let entries = self.trials.iter().map(|trial| trial.entry(&self.axes)).collect();
        let standings = Standings::new(&self.name, self.id(), self.goal.clone(), self.axes.clone(), entries);
        let mut run =
            SweepRun { sweep: self, folder, standings, wait, is_stale: true, next_write: Instant::now() };
        if let Some(earlier) = Standings::read(folder)? {
            run.keep_others(earlier);
        }
        let outcome =
            run.publish().and_then(|()| self.begin(folder, finished)).and_then(|()| run.run_rounds());
        run.note_better_stopped();
        let written = run.publish();
        outcome.and(written).map(|()| run.standings)
    }

    /// Stores the sweep's recipe, and reuses the trials that have already finished in other folders.
    fn begin(&self, folder: &Path, finished: &FinishedRuns) -> Result<()> {
        let here = folder.canonicalize().writing(folder)?;
        self.recipe
            .write(folder, &|path| relative(self.models.get(path).map_or(path, String::as_str), &here))?;
        Location::write(&here)?;
        for (number, trial) in self.trials.iter().enumerate() {
            self.environment.store.monitor.check_stop()?;
            if let Progress::Elsewhere { .. } = self.progress(number, folder, finished) {
                let plan = graph::plan(trial.recipe.clone(), &self.environment)?;
                // If its inputs have changed since planning, its own process reports that.
                if plan.id == trial.id {
                    finished.reuse(&plan, &self.folder(folder, number))?;
                }
            }
        }
        Ok(())
    }
}
