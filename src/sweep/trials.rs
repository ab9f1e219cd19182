//! Planning a sweep: a trial for each point and seed.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde_json::json;
use toml::Value;

use super::identity::Identity;
use super::space::{self, Point};
use super::trial::{Trial, describe};
use super::{goal, rungs};
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::graph::{self, Environment, Estimate, Plan};
use crate::io::Store;
use crate::monitor::Unit;
use crate::recipe::Layered;
use crate::recipe::sweep::SweepConfig;
use crate::results::{self, Goal, Lock, Standings, Summary};
use crate::run;
use crate::train::checkpoint;

/// Inside a trial's folder, where it runs again as far as a pause that it once went past.
const REPLAY: &str = "replay";

pub struct Sweep {
    pub name: String,
    pub(super) identity: Identity,
    pub config: SweepConfig,
    pub goal: Goal,
    pub axes: Vec<String>,
    pub trials: Vec<Trial>,
    pub(super) store: Store,
}

/// Gives the trials of each different run once, and any one's lock.
fn plan_trials(
    base: &Layered,
    points: Vec<Point>,
    seeds: &[Option<u64>],
    environment: &Environment,
    check: &dyn Fn(&Plan) -> Result<()>,
) -> Result<(Vec<Trial>, Lock)> {
    let monitor = &environment.store.monitor;
    let task = monitor.task("check the trials", Unit::Items, 0, points.len() as u64);
    let mut groups: Vec<Vec<Trial>> = Vec::new();
    let mut by_id = HashMap::new();
    let mut planned = BTreeSet::new();
    let mut any_lock = None;
    for (done, mut point) in (1..).zip(points) {
        let whose = |point: &Point| format!("in the trial with {}", describe(point));
        let unseeded = base.with(&mut point).map_err(|error| error.within(whose(&point)))?;
        if !planned.insert(format!("{point:?}")) {
            continue;
        }
        let mut group = Vec::new();
        for seed in seeds {
            monitor.proceed()?;
            let mut seed = Vec::from_iter(seed.map(|seed| ("seed".to_owned(), Value::from(seed as i64))));
            let layered = unseeded.with(&mut seed)?;
            let trial = layered.recipe().and_then(|recipe| {
                let plan = graph::plan(recipe, environment)?;
                check(&plan)?;
                let lock = any_lock.insert(run::lock(&plan, Path::new("/")));
                Trial::new(plan, lock, point.clone())
            });
            group.push(trial.map_err(|error| {
                layered.origins.locate(error).within(whose(&[&point[..], &seed].concat()))
            })?);
        }
        let place = *by_id.entry(group[0].id.clone()).or_insert(groups.len());
        if let Some(twin) = groups.get_mut(place) {
            monitor.warn("some trials differ only in what changes no result, and are one run and one row");
            // Which of them names the row must not depend on the order of a list.
            if group[0].describe() < twin[0].describe() {
                *twin = group;
            }
        } else {
            groups.push(group);
        }
        task.advance(done);
    }
    let numbered = groups
        .into_iter()
        .enumerate()
        .flat_map(|(group, own)| own.into_iter().map(move |trial| Trial { group, ..trial }));
    Ok((numbered.collect(), any_lock.expect("there is a trial")))
}

impl Sweep {
    /// Builds every trial's graph, and gives each to `check`, with how many will run at once.
    pub fn plan(
        base: &Layered,
        config: SweepConfig,
        environment: &Environment,
        check: &dyn Fn(&Plan, usize) -> Result<()>,
    ) -> Result<Self> {
        let store =
            Store { monitor: environment.store.monitor.without_repeats(), ..environment.store.clone() };
        let environment = Environment { store: store.clone(), ..environment.clone() };
        let locate = |error| base.origins.locate(error);
        let points = space::points(&config, base.seed(), &store.monitor).map_err(locate)?;
        let axes = Vec::from_iter(points[0].iter().map(|(axis, _)| axis.clone()));
        let seeds = space::seeds(&config, base.seed());
        let seeds = seeds.map_or(vec![None], |seeds| seeds.into_iter().map(Some).collect());
        let at_once = config.parallel.unwrap_or(1).min(points.len() * seeds.len());
        let (trials, lock) = plan_trials(base, points, &seeds, &environment, &|plan| check(plan, at_once))?;

        let first = &trials[0].recipe;
        if trials.iter().any(|trial| trial.recipe.launch.slurm().is_some() != first.launch.slurm().is_some())
        {
            let error = Error::input("some trials would run here, and some on Slurm")
                .hint("give all the same `launch.kind`");
            return Err(locate(error.key("sweep")));
        }
        config.halving.map_or(Ok(()), |halving| rungs::check(&trials, halving)).map_err(locate)?;
        let goal = goal::choose(&config, &trials, &store.monitor).map_err(locate)?;
        let names = Vec::from_iter(axes.iter().map(String::as_str));
        let settings = json!({ "recipe": base.identity(&names), "axes": axes, "halving": config.halving });
        let identity = Identity::new(&settings, &axes, first.data.needs(Flow::AudioInput), &lock);
        Ok(Self { name: first.name().into(), identity, goal, config, axes, trials, store })
    }

    pub fn id(&self) -> &str {
        &self.identity.id
    }

    /// `results/NAME/ID`; or the folder that it began in before its inputs were part of its id.
    pub fn default_folder(&self) -> PathBuf {
        let [earlier, own] = [&self.identity.settings, &self.identity.id]
            .map(|id| PathBuf::from_iter(["results", &self.name, id]));
        let stored = Standings::read(&earlier).ok().flatten();
        if stored.is_some_and(|stored| self.identity.matches(&stored, &earlier)) { earlier } else { own }
    }

    /// Of all the trials. They share the cores, and each stage and download happens once.
    pub fn estimate(&self) -> Estimate {
        let each = || self.trials.iter().map(|trial| &trial.estimate);
        let mut seen = BTreeSet::new();
        let repeated =
            Vec::from_iter(each().flat_map(|own| &own.shared).filter(|(key, ..)| !seen.insert(key)));
        let seconds: Option<f64> = each().map(|own| own.seconds).sum();
        let disk = each().try_fold(0, |total: u64, own| Some(total.saturating_add(own.disk_bytes?)));
        Estimate {
            steps: each().map(|own| own.steps).sum(),
            memory_bytes: each()
                .map(|own| own.memory_bytes)
                .max()
                .unwrap_or(0)
                .saturating_mul(self.at_once() as u64),
            disk_bytes: disk
                .map(|disk| repeated.iter().fold(disk, |left, (.., bytes)| left.saturating_sub(*bytes))),
            seconds: seconds
                .map(|seconds| seconds - repeated.iter().map(|(_, seconds, _)| seconds).sum::<f64>()),
            memory_bound_bytes: each()
                .filter_map(|own| own.memory_bound_bytes)
                .max()
                .map(|bytes| bytes.saturating_mul(self.at_once() as u64)),
            shared: Vec::new(),
            data_known: each().all(|own| own.data_known),
        }
    }

    pub fn is_on_slurm(&self) -> bool {
        self.trials[0].recipe.launch.slurm().is_some()
    }

    /// How many trials share a machine.
    pub fn at_once(&self) -> usize {
        self.config.parallel.filter(|_| !self.is_on_slurm()).unwrap_or(1).min(self.trials.len())
    }

    pub(super) fn folder(&self, sweep: &Path, trial: usize) -> PathBuf {
        sweep.join(results::TRIALS).join(&self.trials[trial].id)
    }

    /// Where a trial runs to `pause`. Only equal steps compare, so one that went past it unmeasured runs that far again.
    pub(super) fn folder_for(&self, sweep: &Path, trial: usize, pause: Option<u64>) -> PathBuf {
        let folder = self.folder(sweep, trial);
        let Some(pause) = pause.filter(|&step| !Summary::pause_folder(&folder, step).exists()) else {
            return folder;
        };
        let finished =
            Summary::read(&folder).ok().flatten().and_then(|own| own.exported_step.map(|_| own.steps));
        let reached = checkpoint::steps(&folder).first().copied().max(finished);
        if reached > Some(pause) { folder.join(REPLAY) } else { folder }
    }
}
