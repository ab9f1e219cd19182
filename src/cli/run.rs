//! `runner RECIPE`

use std::path::{Path, PathBuf};

use clap::Args;
use comfy_table::presets;

use super::output::{Output, judge};
use super::threads::set_threads;
use super::{job, sweep};
use crate::error::{Error, Result};
use crate::graph::{self, Environment, Plan};
use crate::io::shipped;
use crate::recipe::{Layered, Origins, Overrides, Recipe};
use crate::results::{MODEL, REPORT};
use crate::sweep::Sweep;
use crate::{ops, run};

#[derive(Args)]
pub struct Edits {
    /// Set a dotted key to a value of its type, which pins a sweep's axis of that key
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Drop a dotted key, before any --set
    #[arg(long, value_name = "KEY")]
    pub unset: Vec<String>,
}

#[derive(Args)]
pub struct RunArguments {
    /// The recipe, a TOML file
    #[arg(required = true)]
    recipe: Option<PathBuf>,
    #[command(flatten)]
    edits: Edits,
    /// The run's folder [default: results/NAME/ID]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Start from another run's weights, optimizer state and data position
    #[arg(long, value_name = "CHECKPOINT")]
    from: Option<String>,
    /// Start even if the run seems not to fit in memory
    #[arg(long)]
    force: bool,
}

#[derive(Args, Clone, Copy)]
pub struct JobArguments {
    /// On Slurm, stay until the jobs have ended
    #[arg(long)]
    wait: bool,
    /// On Slurm, print the job scripts and submit nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
}

/// Builds the graph and gives it to `then`. Errors of both point into the recipe.
pub fn with_plan<T>(
    recipe: Recipe,
    origins: &Origins,
    environment: &Environment,
    then: impl FnOnce(&Plan) -> Result<T>,
) -> Result<T> {
    let Environment { store, ranks, .. } = environment;
    set_threads(recipe.train.threads, ranks);
    let outcome = graph::plan(recipe, environment).and_then(|plan| {
        if !plan.evaluates() {
            store.monitor.warn("there is no held-out data, so there is no evaluation; `data.holdout` or `eval.path` gives some");
        }
        then(&plan)
    });
    outcome.map_err(|error| origins.locate(error))
}

/// A run's records hold its paths as text.
pub fn check_name(folder: &Path) -> Result<()> {
    match std::path::absolute(folder).ok().filter(|full| full.to_str().is_none()) {
        Some(full) => {
            Err(Error::input(format!("the name of {} is not UTF-8", full.display()))
                .hint("choose another --out"))
        }
        None => Ok(()),
    }
}

pub fn default_folder(plan: &Plan) -> PathBuf {
    ["results", plan.recipe.name(), &plan.id].iter().collect()
}

impl RunArguments {
    /// Gives the recipe's graph and its folder to `one`; or, once `check` has seen each trial's graph and
    /// how many run at once, its sweep to `many`.
    pub fn dispatch<T>(
        self,
        environment: &Environment,
        one: impl FnOnce(&Plan, &Path) -> Result<T>,
        check: impl Fn(&Plan, usize) -> Result<()>,
        many: impl FnOnce(&Sweep, &Path) -> Result<T>,
    ) -> Result<T> {
        let environment =
            &Environment { out: self.out.clone(), checks_memory: !self.force, ..environment.clone() };
        self.out.as_deref().map_or(Ok(()), check_name)?;
        let path = self.recipe.unwrap_or_default();
        if !path.exists() && shipped::has(&path) {
            return Err(Error::input(format!("{} is not here", path.display()))
                .hint("`runner new --shipped` writes the recipes that come with runner"));
        }
        let from = self.from.map(|from| format!("train.from={}", toml::Value::from(from)));
        let set = self.edits.set.into_iter().chain(from).collect();
        let layered = Layered::load(&path, &Overrides { environment: true, unset: self.edits.unset, set })?;
        let Some(config) = layered.sweep.clone() else {
            return with_plan(layered.recipe()?, &layered.origins, environment, |plan| {
                one(plan, &self.out.unwrap_or_else(|| default_folder(plan)))
            });
        };
        if environment.ranks.world_size > 1 {
            return Err(Error::input("a sweep cannot be launched as several ranks")
                .hint("start it once; with `launch.kind = \"slurm\"` each trial can have several"));
        }
        ops::set_threads(None);
        let planned = Sweep::plan(&layered, config, environment, &check)?;
        many(&planned, &self.out.unwrap_or_else(|| planned.default_folder()))
    }

    pub fn execute(
        self,
        JobArguments { wait, dry_run }: JobArguments,
        environment: &Environment,
    ) -> Result<Output> {
        let Environment { store, ranks, .. } = environment;
        let force = self.force;
        let fits = |plan: &Plan, copies| match plan.recipe.launch.slurm() {
            Some(_) if ranks.world_size > 1 => {
                Err(Error::input("this recipe submits a job, and was itself launched as several ranks")
                    .hint("start it once, or add `--set launch.kind=local`")
                    .key("launch.kind"))
            }
            Some(slurm) => slurm.check(),
            None if dry_run => Err(Error::input("--dry-run prints job scripts, and this recipe runs here")
                .hint("`runner plan` checks it; or set `launch.kind = \"slurm\"`")),
            None if force => Ok(()),
            None => graph::check_memory(plan, copies),
        };
        // The first check spares a download, and the second knows the samples' lengths.
        let check = |plan: &Plan, copies| {
            fits(plan, copies)?;
            if dry_run { Ok(()) } else { graph::check_inputs(plan).and_then(|()| fits(plan, copies)) }
        };
        let one = |plan: &Plan, folder: &Path| {
            if run::finished(plan, folder)?.is_none() || dry_run {
                fits(plan, ranks.local_world_size)?;
            }
            store.monitor.note(format!("{} runs in {}", plan.recipe.name(), folder.display()));
            let queued = match plan.recipe.launch.slurm() {
                Some(slurm) if dry_run => Some(job::dry_run(plan, slurm, folder)?),
                Some(slurm) => job::attend(plan, slurm, folder, wait, store)?,
                None => None,
            };
            if let Some(progress) = queued {
                return Ok(progress);
            }
            let summary = run::run(plan, folder, None)?;
            if !ranks.is_main() {
                return Ok(String::new().into());
            }
            let (mut table, judged) = (summary.table(), judge(plan, &summary, folder)?);
            let mut text =
                format!("{}\n{}\n", summary.headline(), table.load_style(presets::UTF8_FULL_CONDENSED));
            text.extend(summary.remarks().into_iter().map(|remark| remark + "\n"));
            text += &format!("{}results: {}\n", judged.text, folder.display());
            text.extend(
                folder.join(REPORT).exists().then(|| format!("report:  {}\n", folder.join(REPORT).display())),
            );
            text.extend(
                folder.join(MODEL).exists().then(|| format!("model:   {}\n", folder.join(MODEL).display())),
            );
            Ok(Output { text, ..judged })
        };
        self.dispatch(environment, one, check, |planned, folder| {
            if dry_run {
                planned.dry_run(folder).map(Output::from)
            } else {
                sweep::run(planned, folder, wait, store)
            }
        })
    }
}
