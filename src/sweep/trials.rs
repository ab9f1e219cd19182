//! Planning a sweep: a trial for each point and seed, and the metric that ranks them.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::json;
use toml::Value;

use super::space::{self, Point};
use crate::error::{Error, Result, suggest};
use crate::eval::loss;
use crate::graph::{self, Environment, Estimate, Plan};
use crate::io::{Store, hash};
use crate::metric::Better;
use crate::monitor::Unit;
use crate::recipe::sweep::SweepConfig;
use crate::recipe::{Layered, Recipe};
use crate::results::{self, Goal};
use crate::train::trainer::SMOOTHED_LOSS;

pub struct Sweep {
    pub name: String,
    /// A hash of the recipe, and of its axes' names but not their values.
    pub id: String,
    pub config: SweepConfig,
    pub goal: Goal,
    pub trials: Vec<Trial>,
    pub(super) store: Store,
}

pub struct Trial {
    /// Its run's id.
    pub id: String,
    pub point: Point,
    /// Trials that differ only in their seeds share it.
    pub group: usize,
    pub estimate: Estimate,
    pub(super) pending_stages: Option<String>,
    pub recipe: Recipe,
}

/// A value for people: text without its quotes, and a path as it would be typed here.
pub fn label(value: &Value) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), String::from);
    let here = std::env::current_dir().ok().filter(|here| here.parent().is_some());
    here.map_or(text.clone(), |here| text.replace(&format!("{}/", here.display()), ""))
}

pub(super) fn describe(point: &Point) -> String {
    Vec::from_iter(point.iter().map(|(axis, value)| format!("{axis} = {}", label(value)))).join(", ")
}

impl Sweep {
    /// Builds every trial's graph, and gives each to `check`, with how many will run at once.
    pub fn plan(
        base: &Layered,
        config: SweepConfig,
        environment: &Environment,
        check: &dyn Fn(&Plan, usize) -> Result<()>,
    ) -> Result<Self> {
        let points = space::points(&config, base.seed()).map_err(|error| base.origins.locate(error))?;
        let seeds = space::seeds(&config, base.seed());
        let seeds = seeds.map_or(vec![None], |seeds| seeds.into_iter().map(Some).collect());
        let store =
            Store { monitor: environment.store.monitor.without_repeats(), ..environment.store.clone() };
        let environment = Environment { store: store.clone(), ..environment.clone() };
        let task =
            store.monitor.task("check the trials", Unit::Items, 0, (points.len() * seeds.len()) as u64);
        let (mut trials, mut goal) = (Vec::<Trial>::new(), None);
        for ((group, point), seed) in
            points.iter().enumerate().flat_map(|point| seeds.iter().map(move |seed| (point, seed)))
        {
            store.monitor.proceed()?;
            let seed = seed.map(|seed| ("seed".to_owned(), Value::from(seed as i64)));
            let layered = base.with(point.iter().chain(&seed))?;
            let trial = layered.recipe().and_then(|recipe| {
                let plan = graph::plan(recipe, &environment)?;
                check_goal(goal.get_or_insert_with(|| Self::goal(&config, &plan)), &config, &plan)?;
                check(&plan, config.parallel.unwrap_or(1).min(points.len() * seeds.len()))?;
                Ok(Trial {
                    id: plan.id.clone(),
                    point: point.clone(),
                    group,
                    estimate: graph::estimate(&plan)?,
                    pending_stages: plan.pending_stages(),
                    recipe: plan.recipe,
                })
            });
            let whose =
                || format!("in the trial with {}", describe(&point.iter().chain(&seed).cloned().collect()));
            let trial = trial.map_err(|error| layered.origins.locate(error).within(whose()))?;
            if trials.iter().any(|earlier| earlier.id == trial.id) {
                store.monitor.warn("some trials differ only in what changes no result, and share one run");
            }
            trials.push(trial);
            task.advance(trials.len() as u64);
        }
        if trials
            .iter()
            .any(|trial| trial.recipe.launch.slurm().is_some() != trials[0].recipe.launch.slurm().is_some())
        {
            return Err(base.origins.locate(
                Error::input("some trials would run here, and some on Slurm")
                    .hint("give all the same `launch.kind`")
                    .key("sweep"),
            ));
        }
        let goal = goal.expect("there is a trial");
        if trials
            .iter()
            .any(|trial| scale(&goal.metric, &trial.recipe) != scale(&goal.metric, &trials[0].recipe))
        {
            store.monitor.warn(format!(
                "the axes change what `{}` measures, so its ranking may mislead; name another in `sweep.minimize` or `sweep.maximize`",
                goal.metric
            ));
        }
        let asked = if goal.maximize { Better::Higher } else { Better::Lower };
        if let Some(warning) = results::metric(&goal.metric).warn_of_direction(&goal.metric, asked) {
            store.monitor.warn(warning);
        }
        let axes = Vec::from_iter(points[0].iter().map(|(axis, _)| axis.as_str()));
        let identity = json!({ "recipe": base.identity(&axes), "axes": axes, "halving": config.halving });
        let (name, id) = (trials[0].recipe.name().into(), hash::of_json(&identity)[..12].into());
        Ok(Self { name, id, goal, config, trials, store })
    }

    fn goal(config: &SweepConfig, plan: &Plan) -> Goal {
        let usual = if plan.evaluates() { loss::LOSS } else { SMOOTHED_LOSS };
        match (&config.minimize, &config.maximize) {
            (None, None) => {
                Goal { metric: usual.name.into(), maximize: usual.better == Some(Better::Higher) }
            }
            (Some(metric), _) | (_, Some(metric)) => {
                Goal { metric: metric.clone(), maximize: config.maximize.is_some() }
            }
        }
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

    pub fn axes(&self) -> Vec<String> {
        self.trials[0].point.iter().map(|(axis, _)| axis.clone()).collect()
    }

    pub(super) fn folder(&self, sweep: &Path, trial: usize) -> std::path::PathBuf {
        sweep.join(results::TRIALS).join(&self.trials[trial].id)
    }
}

/// The settings that two values of a metric must share to be compared.
fn scale(metric: &str, recipe: &Recipe) -> Vec<serde_json::Value> {
    let values = json!(recipe);
    let value = |key: &&str| key.split('.').fold(&values, |table, name| &table[name]).clone();
    results::metric(metric).depends_on.iter().map(value).collect()
}

fn check_goal(Goal { metric, maximize }: &Goal, config: &SweepConfig, plan: &Plan) -> Result<()> {
    let (known, key) = (plan.metrics(), if *maximize { "sweep.maximize" } else { "sweep.minimize" });
    if !known.contains(metric) {
        return Err(Error::input(format!("there is no `{metric}` to rank by"))
            .hint(suggest(metric, known))
            .key(key));
    } else if config.halving.is_some() && results::metric(metric).is_timing {
        return Err(Error::input(format!(
            "`{metric}` is measured only at a run's end, so halving cannot rank by it"
        ))
        .hint("rank by another, such as `eval.acceptance_length`")
        .key(key));
    }
    Ok(())
}
