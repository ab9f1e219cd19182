//! One recipe of a chain: its run or its sweep, and what is left to do of it.

use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::graph::{self, Estimate, Plan};
use crate::launch::single;
use crate::run::{self, FinishedRuns, Progress};
use crate::sweep::Sweep;

pub enum Work {
    Run(Box<Plan>),
    Sweep(Box<Sweep>),
}

impl Work {
    pub fn name(&self) -> &str {
        match self {
            Self::Run(plan) => plan.recipe.name(),
            Self::Sweep(sweep) => &sweep.name,
        }
    }

    /// Unknown until its parents have run.
    pub fn id(&self) -> Option<&str> {
        match self {
            Self::Run(plan) => (!plan.recipe.awaits_parent(&plan.environment.store)).then_some(&plan.id),
            Self::Sweep(sweep) => (!sweep.awaits_parent()).then(|| sweep.id()),
        }
    }

    pub fn default_folder(&self) -> PathBuf {
        match self {
            Self::Run(plan) => plan.default_folder(),
            Self::Sweep(sweep) => sweep.default_folder(),
        }
    }
}

pub struct Link {
    pub file: PathBuf,
    pub work: Work,
    pub folder: PathBuf,
    pub progress: Progress,
}

impl Link {
    pub fn left(&self, finished: &FinishedRuns) -> Result<Estimate> {
        Ok(match &self.work {
            _ if self.progress.is_finished() => Estimate::nothing(),
            Work::Run(plan) => self.progress.left_of(&graph::estimate(plan)?),
            Work::Sweep(sweep) => {
                let each = sweep.left(&self.folder, finished).into_iter().map(|(_, estimate)| estimate);
                Estimate::total(&Vec::from_iter(each), sweep.at_once())
            }
        })
    }

    /// Its job scripts, if it runs on Slurm.
    pub fn dry_run(&self) -> Result<Option<String>> {
        match &self.work {
            Work::Run(plan) => {
                plan.recipe.launch.slurm().map(|slurm| single::dry_run(plan, slurm, &self.folder)).transpose()
            }
            Work::Sweep(sweep) => sweep.is_on_slurm().then(|| sweep.dry_run(&self.folder)).transpose(),
        }
    }

    /// Runs it to completion. If it is still queued or running on Slurm, returns a progress message.
    pub(super) fn run(&self, wait: bool, finished: &FinishedRuns) -> Result<Option<String>> {
        let folder = &self.folder;
        match &self.work {
            Work::Run(plan) => {
                run::forget_lost_model(plan, folder)?;
                finished.reuse(plan, folder)?;
                match plan.recipe.launch.slurm() {
                    _ if run::finished(plan, folder)?.is_some() => Ok(None),
                    Some(slurm) => single::submit_or_poll(plan, slurm, folder, wait),
                    None => single::run_in_subprocess(plan, folder).map(|()| None),
                }
            }
            Work::Sweep(sweep) => match sweep.run(folder, wait, finished)? {
                standings if !standings.is_over() => Ok(Some(format!(
                    "{}: {}\nresults: {}\n",
                    sweep.name,
                    standings.headline(),
                    folder.display()
                ))),
                standings if standings.best().is_none() => Err(Error::failed(standings.headline())
                    .hint(format!("see {}", folder.join("sweep.md").display()))),
                _ => Ok(None),
            },
        }
    }
}
