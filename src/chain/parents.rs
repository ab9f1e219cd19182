//! Resolving the recipes, runs and sweeps that a recipe names as models into model folders.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::link::{Link, Work};
use crate::distributed::Ranks;
use crate::error::{Error, FileContext, Result};
use crate::export::huggingface;
use crate::graph::{self, Environment, Plan};
use crate::recipe::{Computed, Layered, Overrides, Recipe};
use crate::results::{self, MODEL};
use crate::run::{FinishedRuns, Progress};
use crate::sweep::{Check, Sweep};

const MAX_DEPTH: usize = 32;

/// The parent recipes of a run or a sweep, and their progress. A parent that has not run yet gets a stand-in
/// model (a config and a tokenizer, with no weights), so that its children can be checked and estimated.
pub struct Parents<'a> {
    /// In dependency order: each comes after its own parents.
    pub links: Vec<Link>,
    pub finished: FinishedRuns,
    environment: &'a Environment,
    check: Check<'a>,
    /// The model folder or hub id that each name resolved to.
    models: HashMap<String, String>,
    /// The stack of recipes being planned, to detect cycles.
    open: Vec<PathBuf>,
}

pub enum Outcome<T> {
    Ready(T),
    /// A progress message about the parents that are still on Slurm.
    Queued(String),
}

impl<'a> Parents<'a> {
    pub fn new(environment: &'a Environment, check: Check<'a>) -> Self {
        Self {
            links: Vec::new(),
            finished: FinishedRuns::find(),
            environment,
            check,
            models: HashMap::new(),
            open: Vec::new(),
        }
    }

    /// Calls `plan`, runs the parents that it refers to, and repeats until all have finished. Returns the
    /// last result.
    pub fn complete<T>(
        environment: &'a Environment,
        check: Check<'a>,
        wait: bool,
        mut plan: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Outcome<(T, FinishedRuns)>> {
        let mut have_run = HashSet::new();
        loop {
            let mut parents = Self::new(environment, check);
            let planned = plan(&mut parents)?;
            let next = parents.next()?;
            if next.is_empty() {
                return Ok(Outcome::Ready((planned, parents.finished)));
            }
            let mut queued = String::new();
            for link in next {
                let whose = format!("the parent {}", link.file.display());
                if !have_run.insert(link.folder.clone()) {
                    return Err(Error::failed(format!(
                        "{whose} has run, and left no model in {}",
                        link.folder.display()
                    )));
                }
                environment.store.monitor.note(format!("{whose} runs in {}", link.folder.display()));
                queued.extend(link.run(wait, &parents.finished).map_err(|error| blame(error, &link.file))?);
            }
            if !queued.is_empty() {
                return Ok(Outcome::Queued(
                    queued
                        + "Run the same command again once the parent has finished, to start what builds on it.\n",
                ));
            }
        }
    }

    /// The links that can start. Those that need only be copied come first, so that the others read the copies.
    pub fn next(&self) -> Result<Vec<&Link>> {
        let open = self
            .links
            .iter()
            .filter(|link| !matches!(link.progress, Progress::Finished) && link.work.id().is_some());
        let (copied, trained): (Vec<_>, Vec<_>) =
            open.unique_by(|link| &link.folder).partition(|link| link.progress.is_finished());
        if self.environment.ranks.world_size == 1 {
            return Ok(if copied.is_empty() { trained } else { copied });
        }
        trained.first().map_or(Ok(Vec::new()), |link| {
            Err(Error::input(format!(
                "the parent {} has not run, and several ranks cannot run it",
                link.file.display()
            ))
            .hint("run it first as one process; or run it as several ranks, and name its folder"))
        })
    }

    /// Plans a recipe's run or sweep. For a single run, also returns the values of its `${...}` expressions.
    pub fn plan(&mut self, layered: &Layered, environment: &Environment) -> Result<(Work, Vec<Computed>)> {
        if layered.sweep.is_some() {
            let sweep = Sweep::plan(layered, environment, self.check, &mut |recipe| self.resolve(recipe))?;
            return Ok((Work::Sweep(sweep.into()), Vec::new()));
        }
        let (mut recipe, computed) = layered.evaluate()?;
        let plan = self.resolve(&mut recipe).and_then(|()| graph::plan(recipe, environment));
        Ok((Work::Run(plan.map_err(|error| layered.origins.locate(error))?.into()), computed))
    }

    pub fn resolve(&mut self, recipe: &mut Recipe) -> Result<()> {
        for (key, name) in recipe.models_mut() {
            *name = self.model(name).map_err(|error| error.key(key))?;
        }
        Ok(())
    }

    /// The folder or hub id that `name` stands for. A recipe that has yet to run keeps its own name.
    pub fn model(&mut self, name: &str) -> Result<String> {
        if let Some(known) = self.models.get(name) {
            return Ok(known.clone());
        }
        let path = Path::new(name);
        let model = match path.extension().is_some_and(|end| end == "toml") && !path.is_dir() {
            true => self.model_of_recipe(path)?,
            false => results::model_of(path)?,
        };
        let model = model.map_or(name.into(), |folder| folder.to_string_lossy().into_owned());
        self.models.insert(name.into(), model.clone());
        Ok(model)
    }

    /// The model folder of a parent recipe, or `None` if it has not run yet and has a stand-in.
    fn model_of_recipe(&mut self, file: &Path) -> Result<Option<PathBuf>> {
        let full = file.canonicalize().reading(file)?;
        if let Some(start) = self.open.iter().position(|other| *other == full) {
            let way = self.open[start..]
                .iter()
                .chain([&full])
                .map(|other| other.display())
                .join(", which builds on ");
            return Err(Error::input(format!("the recipes form a cycle: {way}"))
                .hint("give one of them another model; `extends` passes `source` and `init` on too"));
        } else if self.open.len() >= MAX_DEPTH {
            return Err(Error::input(format!("the chain has more than the limit of {MAX_DEPTH} recipes")));
        }
        self.open.push(full);
        let model = self.add_links(file);
        self.open.pop();
        model.map_err(|error| if error.0.place.is_some() { error } else { blame(error, file) })
    }

    fn add_links(&mut self, file: &Path) -> Result<Option<PathBuf>> {
        let environment = Environment { ranks: Ranks::single(), out: None, ..self.environment.clone() };
        let layered = Layered::load(file, &Overrides::default())?;
        let locate = |error| layered.origins.locate(error);
        let work = self.plan(&layered, &environment)?.0;
        let folder = work.default_folder();
        let (mut plan, folder) = match work {
            Work::Run(plan) => (*plan, folder),
            Work::Sweep(sweep) if !sweep.goal.ranks => {
                let error =
                    Error::input("this sweep does not rank its trials, so it has no winner to build on")
                        .hint("set `sweep.rank = true`, or name one of its trials");
                return Err(locate(error.key("sweep.rank")));
            }
            Work::Sweep(sweep) => {
                let best = sweep.ended_in(&folder).and_then(|standings| standings.best());
                // Until it has ended, its first trial stands in for the best.
                let plan = graph::plan(sweep.trials[best.unwrap_or(0)].recipe.clone(), &environment)
                    .map_err(locate)?;
                let Some(best) = best else {
                    self.links.push(Link {
                        file: file.into(),
                        work: Work::Sweep(sweep),
                        folder,
                        progress: Progress::Steps(0),
                    });
                    return add_stand_in(&plan, file).map(|()| None);
                };
                (plan, sweep.folder(&folder, best))
            }
        };
        plan.recipe.export.model = true;
        let progress = match self.finished.progress(&plan.id, &plan.recipe, &folder, &environment.store) {
            Progress::Finished if !folder.join(MODEL).exists() => Progress::Steps(0),
            progress => progress,
        };
        let run = match &progress {
            Progress::Finished => Some(&folder),
            Progress::Elsewhere { folder, needs_export: false } => Some(folder),
            _ => None,
        };
        let model = run.map(|run| run.join(MODEL).canonicalize().reading(run)).transpose()?;
        if model.is_none() {
            (self.check)(&plan, 1).map_err(locate)?;
            add_stand_in(&plan, file)?;
        }
        self.links.push(Link { file: file.into(), work: Work::Run(plan.into()), folder, progress });
        Ok(model)
    }
}

/// Attributes an error to a parent. Its key is dropped, so that it is not underlined in the child's recipe.
fn blame(mut error: Error, parent: &Path) -> Error {
    error.0.key = None;
    if error.is_stop() { error } else { error.within(format!("the parent {}", parent.display())) }
}

fn add_stand_in(plan: &Plan, file: &Path) -> Result<()> {
    let store = &plan.environment.store;
    let folder = tempfile::tempdir().writing(&std::env::temp_dir())?;
    huggingface::write_stand_in(&plan.models.model, folder.path())?;
    plan.models.trained_format(&plan.recipe)?.apply(
        store,
        folder.path(),
        &plan.models.model.spec.config(),
    )?;
    store.add_stand_in(&file.to_string_lossy(), folder);
    Ok(())
}
