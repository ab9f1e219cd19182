//! Planning a sweep: a trial for each point and seed.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::candidates::{Candidate, candidates};
use super::identity::Identity;
use super::trial::Trial;
use super::{goal, rungs};
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::graph::{self, Environment, Estimate, Plan};
use crate::monitor::Unit;
use crate::recipe::sweep::SweepConfig;
use crate::recipe::{Layered, Recipe, SweepRecipe};
use crate::results::{self, Goal, Lock, REPLAY, RESULTS, Standings, State, Summary};
use crate::run::{self, FinishedRuns, Progress};
use crate::train::checkpoint;

/// Checks a trial's plan before anything starts, given how many trials will run at once.
pub type Check<'a> = &'a dyn Fn(&Plan, usize) -> Result<()>;
/// Completes a trial's recipe, such as by replacing the parent recipes that it names with their models.
type Resolve<'a> = &'a mut dyn FnMut(&mut Recipe) -> Result<()>;

pub struct Sweep {
    pub name: String,
    pub(super) identity: Identity,
    pub config: Arc<SweepConfig>,
    pub goal: Goal,
    pub axes: Vec<String>,
    pub trials: Vec<Trial>,
    pub(super) recipe: SweepRecipe,
    /// For each model name in its recipe, the model that it resolved to.
    pub(super) models: HashMap<String, String>,
    pub(super) environment: Environment,
}

/// Plans all candidates. Those with the same run id become one trial.
fn plan_trials(
    all: Vec<Vec<Candidate>>,
    environment: &Environment,
    mut plan: impl FnMut(&Candidate) -> Result<Trial>,
) -> Result<Vec<Trial>> {
    let monitor = &environment.store.monitor;
    let task = monitor.task("checking the trials", Unit::Items, 0, all.len() as u64);
    let mut groups: Vec<Vec<Trial>> = Vec::new();
    let mut by_id = HashMap::new();
    for (done, seeds) in (1..).zip(all) {
        monitor.check_stop()?;
        let group = seeds.iter().map(|candidate| plan(candidate).map_err(|error| candidate.blame(error)));
        let group: Vec<Trial> = group.collect::<Result<_>>()?;
        let place = *by_id.entry(group[0].id.clone()).or_insert(groups.len());
        if let Some(duplicate) = groups.get_mut(place) {
            monitor.warn("some trials differ only in settings that do not affect the result, so they share one run and one row");
            // Which of them labels the row must not depend on the order of an axis's values.
            if group[0].describe() < duplicate[0].describe() {
                *duplicate = group;
            }
        } else {
            groups.push(group);
        }
        task.advance(done);
    }
    let numbered = groups
        .into_iter()
        .enumerate()
        .flat_map(|(group, seeds)| seeds.into_iter().map(move |trial| Trial { group, ..trial }));
    Ok(numbered.collect())
}

impl Sweep {
    /// Builds every trial's graph.
    pub fn plan(base: &Layered, environment: &Environment, check: Check, resolve: Resolve) -> Result<Self> {
        let store = environment.store.with_monitor(environment.store.monitor.without_repeats());
        let locate = |error| base.origins.locate(error);
        let config = base.sweep.clone().expect("only a sweep has trials");
        let (axes, all) = candidates(base, &store.monitor)?;
        let sharing_runs = all.iter().map(Vec::len).sum();
        let environment = Environment { store: store.clone(), sharing_runs, ..environment.clone() };
        let at_once = config.parallel.unwrap_or(1).min(sharing_runs);
        let mut stored = base.sweep_recipe();
        let mut models = HashMap::new();
        let mut any_lock = None;
        let plan = |Candidate { recipe, point, computed, .. }: &Candidate| {
            let names = |recipe: &mut Recipe| {
                Vec::from_iter(recipe.models_mut().into_iter().map(|(_, name)| name.clone()))
            };
            let mut recipe = recipe.clone();
            let written = names(&mut recipe);
            resolve(&mut recipe)?;
            models.extend(written.into_iter().zip(names(&mut recipe)));
            stored.add(computed);
            let plan = graph::plan(recipe, &environment)?;
            check(&plan, at_once)?;
            let lock: &Lock = any_lock.insert(run::lock(&plan, Path::new("/")));
            Trial::new(plan, lock, point.clone(), computed.clone())
        };
        let trials = store.sharing(|| plan_trials(all, &environment, plan))?;

        let first = &trials[0].recipe;
        if trials.iter().any(|trial| trial.recipe.launch.slurm().is_some() != first.launch.slurm().is_some())
        {
            let error = Error::input("some trials would run locally, and some on Slurm")
                .hint("give all trials the same `launch.kind`");
            return Err(locate(error.key("sweep")));
        }
        if let Some(halving) = config.halving {
            rungs::check(&trials, halving).map_err(locate)?;
        }
        let goal = goal::choose(&config, &trials, &store.monitor).map_err(locate)?;
        let settings = json!({ "recipe": base.identity(&axes), "axes": axes, "halving": config.halving });
        let keys = axes.iter().filter(|axis| !config.variants.contains_key(*axis)).cloned();
        let varying = Vec::from_iter(keys.chain(base.varying_keys()));
        let lock = any_lock.expect("there is a trial");
        let identity = Identity::new(&settings, &varying, first.data.needs(Flow::AudioInput), &lock);
        Ok(Self {
            name: first.name().into(),
            identity,
            goal,
            config,
            axes,
            trials,
            recipe: stored,
            models,
            environment,
        })
    }

    pub fn id(&self) -> &str {
        &self.identity.id
    }

    /// `results/NAME/ID`, or the folder where the first release began it, whose id left out the inputs.
    pub fn default_folder(&self) -> PathBuf {
        let [earlier, current] = [&self.identity.settings, &self.identity.id]
            .map(|id| PathBuf::from_iter([RESULTS, &self.name, id]));
        let stored = Standings::read(&earlier).ok().flatten();
        if stored.is_some_and(|stored| self.identity.matches(&stored, &earlier)) { earlier } else { current }
    }

    /// Whether some trial names a recipe that has yet to run.
    pub fn awaits_parent(&self) -> bool {
        self.models.values().any(|name| self.environment.store.stand_in(name).is_some())
    }

    /// Its results in `folder`, if it has ended there with exactly these trials and this goal.
    pub fn ended_in(&self, folder: &Path) -> Option<Standings> {
        let stored = Standings::read(folder).ok()??;
        let has_trials =
            stored.trials.iter().map(|entry| &entry.id).eq(self.trials.iter().map(|trial| &trial.id));
        (has_trials && stored.is_over() && json!(stored.goal) == json!(self.goal)).then_some(stored)
    }

    pub(super) fn progress(&self, trial: usize, folder: &Path, finished: &FinishedRuns) -> Progress {
        let Trial { id, recipe, .. } = &self.trials[trial];
        finished.progress(id, recipe, &self.folder(folder, trial), &self.environment.store)
    }

    /// For each trial, whether it is done, and the estimate of its remaining work.
    pub fn left(&self, folder: &Path, finished: &FinishedRuns) -> Vec<(bool, Estimate)> {
        let ended = self.ended_in(folder);
        let each = self.trials.iter().enumerate().map(|(number, trial)| {
            let is_stopped =
                ended.as_ref().is_some_and(|ended| ended.trials[number].status == State::Stopped);
            let progress =
                if is_stopped { Progress::Finished } else { self.progress(number, folder, finished) };
            (progress.is_finished(), progress.left_of(&trial.estimate))
        });
        each.collect()
    }

    pub fn is_on_slurm(&self) -> bool {
        self.trials[0].recipe.launch.slurm().is_some()
    }

    /// How many trials share a machine.
    pub fn at_once(&self) -> usize {
        self.config.parallel.filter(|_| !self.is_on_slurm()).unwrap_or(1).min(self.trials.len())
    }

    pub fn folder(&self, sweep: &Path, trial: usize) -> PathBuf {
        sweep.join(results::TRIALS).join(&self.trials[trial].id)
    }

    /// The folder in which a trial runs to `pause`. Trials are compared at equal steps, so one that ran past the
    /// pause without an evaluation there reruns to it in a subfolder.
    pub(super) fn folder_for(&self, sweep: &Path, trial: usize, pause: Option<u64>) -> PathBuf {
        let folder = self.folder(sweep, trial);
        let Some(pause) = pause.filter(|&step| !Summary::pause_folder(&folder, step).exists()) else {
            return folder;
        };
        let finished = Summary::read(&folder)
            .ok()
            .flatten()
            .and_then(|summary| summary.exported_step.map(|_| summary.steps));
        let reached = checkpoint::steps(&folder).first().copied().max(finished);
        if reached > Some(pause) { folder.join(REPLAY) } else { folder }
    }
}
