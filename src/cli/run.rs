//! `runner RECIPE`

use std::path::{Path, PathBuf};

use clap::Args;
use comfy_table::presets;

use super::next::next_steps;
use super::output::{Output, judge};
use super::sweep;
use super::threads::set_threads;
use crate::chain::{Outcome, Parents, Work};
use crate::error::{Error, Result};
use crate::graph::{self, Environment, Plan};
use crate::io::shipped;
use crate::launch::single;
use crate::recipe::{Computed, Layered, Origins, Overrides};
use crate::results::{self, ADAPTER, MODEL, REPORT};
use crate::run::{self, FinishedRuns};

#[derive(Args)]
pub struct Edits {
    /// Override a recipe key, such as train.steps=100. In a sweep, this fixes that key's axis
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Remove a recipe key, such as eval.path. Applied before any --set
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
    /// Continue from another run or checkpoint: its weights, optimizer state and data position
    #[arg(long, value_name = "CHECKPOINT")]
    from: Option<String>,
    /// Start even if the run is estimated not to fit in memory
    #[arg(long)]
    force: bool,
}

#[derive(Args, Clone, Copy)]
pub struct JobArguments {
    /// On Slurm, wait until the jobs have ended
    #[arg(long)]
    wait: bool,
    /// On Slurm, print the job scripts and submit nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
}

pub fn warn_if_unevaluated(plan: &Plan) {
    if !plan.evaluates() {
        let warning =
            "there is no held-out data, so there is no evaluation; set `data.holdout` or `eval.path`";
        plan.environment.store.monitor.warn(warning);
    }
}

/// The folder's path must be UTF-8, since a run's records store paths as text.
pub fn check_utf8_path(folder: &Path) -> Result<()> {
    match std::path::absolute(folder).ok().filter(|full| full.to_str().is_none()) {
        Some(full) => {
            Err(Error::input(format!("the name of {} is not UTF-8", full.display()))
                .hint("choose another --out"))
        }
        None => Ok(()),
    }
}

/// The recipe that the command line names, with all its layers.
pub struct Request {
    layered: Layered,
    pub environment: Environment,
}

pub struct Planned {
    pub work: Work,
    pub folder: PathBuf,
    pub computed: Vec<Computed>,
}

impl Request {
    pub fn origins(&self) -> &Origins {
        &self.layered.origins
    }

    pub fn plan(&self, parents: &mut Parents) -> Result<Planned> {
        let (work, computed) = parents.plan(&self.layered, &self.environment)?;
        if let Work::Run(plan) = &work {
            warn_if_unevaluated(plan);
        }
        Ok(Planned {
            folder: self.environment.out.clone().unwrap_or_else(|| work.default_folder()),
            work,
            computed,
        })
    }
}

impl RunArguments {
    pub fn load(self, environment: &Environment) -> Result<Request> {
        self.out.as_deref().map_or(Ok(()), check_utf8_path)?;
        let path = self.recipe.unwrap_or_default();
        if !path.exists() && shipped::has(&path) {
            return Err(Error::input(format!("{} does not exist", path.display()))
                .hint("`runner new --shipped` writes the recipes that come with runner"));
        }
        let from = self.from.map(|from| {
            let run = results::best_run(&results::find_by_id_prefix(from.as_ref())?.unwrap_or(from.into()))?;
            Ok::<_, Error>(format!("train.from={}", toml::Value::from(run.to_string_lossy().as_ref())))
        });
        let set = self.edits.set.into_iter().chain(from.transpose()?).collect();
        let layered = Layered::load(&path, &Overrides { environment: true, unset: self.edits.unset, set })?;
        if layered.sweep.is_some() && environment.ranks.world_size > 1 {
            return Err(Error::input("a sweep cannot be launched as several ranks")
                .hint("start it once; with `launch.kind = \"slurm\"` each trial can have several"));
        }
        let threads = if layered.sweep.is_some() { None } else { layered.evaluate()?.0.train.threads };
        set_threads(threads, &environment.ranks);
        // A chain is planned again after each parent.
        let store = environment.store.with_monitor(environment.store.monitor.without_repeats());
        let environment =
            Environment { store, out: self.out, checks_memory: !self.force, ..environment.clone() };
        Ok(Request { layered, environment })
    }

    pub fn execute(self, jobs: JobArguments, environment: &Environment) -> Result<Output> {
        let request = self.load(environment)?;
        let environment = &request.environment;
        let locate = |error| request.origins().locate(error);
        // The first launch check can save a download. The second is more exact, since it knows the samples'
        // lengths.
        let check = |plan: &Plan, copies| {
            check_launch(plan, copies)?;
            if jobs.dry_run {
                Ok(())
            } else {
                graph::check_inputs(plan).and_then(|()| check_launch(plan, copies))
            }
        };
        if jobs.dry_run {
            let mut parents = Parents::new(environment, &check);
            let planned = request.plan(&mut parents)?;
            return dry_run(&planned, &parents).map(Output::from).map_err(locate);
        }
        let outcome = Parents::complete(environment, &check, jobs.wait, |parents| {
            let planned = request.plan(parents)?;
            // Check the run now, so that it does not fail only after its parents have trained.
            if let (Work::Run(plan), None) = (&planned.work, planned.work.id()) {
                check(plan, environment.ranks.local_world_size).map_err(locate)?;
            }
            Ok(planned)
        });
        match outcome? {
            Outcome::Queued(progress) => Ok(progress.into()),
            Outcome::Ready((Planned { work: Work::Run(plan), folder, .. }, finished)) => {
                run_one(&plan, &folder, jobs.wait, &finished).map_err(locate)
            }
            Outcome::Ready((Planned { work: Work::Sweep(planned), folder, .. }, finished)) => {
                sweep::run(&planned, &folder, jobs.wait, &finished, &environment.store)
            }
        }
    }
}

/// Fails if the run cannot start: its Slurm settings are invalid, or `copies` of it do not fit in memory.
fn check_launch(plan: &Plan, copies: usize) -> Result<()> {
    match plan.recipe.launch.slurm() {
        Some(_) if plan.environment.ranks.world_size > 1 => {
            Err(Error::input("this recipe submits a job, and was itself launched as several ranks")
                .hint("start it once, or add `--set launch.kind=local`")
                .key("launch.kind"))
        }
        Some(slurm) => slurm.check(),
        None if plan.environment.checks_memory => graph::check_memory(plan, copies),
        None => Ok(()),
    }
}

/// The job scripts that would be submitted now: the recipe's own, or those of the parents that it waits for.
fn dry_run(Planned { work, folder, .. }: &Planned, parents: &Parents) -> Result<String> {
    if work.id().is_none() {
        let scripts = parents.next()?.into_iter().map(|link| {
            Ok(link
                .dry_run()?
                .unwrap_or_else(|| format!("# The parent {:?} runs here first.\n", link.work.name())))
        });
        return Ok(
            scripts.collect::<Result<String>>()? + &format!("# {:?} waits for its parents.\n", work.name())
        );
    }
    match work {
        Work::Run(plan) if let Some(slurm) = plan.recipe.launch.slurm() => {
            run::finished(plan, folder)?;
            check_launch(plan, 1).and_then(|()| single::dry_run(plan, slurm, folder))
        }
        Work::Sweep(sweep) if sweep.is_on_slurm() => sweep.dry_run(folder),
        _ => Err(Error::input("--dry-run prints job scripts, and this recipe runs locally")
            .hint("use `runner plan` to check it, or set `launch.kind = \"slurm\"`")),
    }
}

fn run_one(plan: &Plan, folder: &Path, wait: bool, finished: &FinishedRuns) -> Result<Output> {
    let Environment { store, ranks, .. } = &plan.environment;
    if ranks.is_main() {
        finished.reuse(plan, folder)?;
    }
    ranks.barrier()?;
    if run::finished(plan, folder)?.is_none() {
        check_launch(plan, ranks.local_world_size)?;
    }
    store.monitor.note(format!("{} runs in {}", plan.recipe.name(), folder.display()));
    if let Some(slurm) = plan.recipe.launch.slurm()
        && let Some(progress) = single::submit_or_poll(plan, slurm, folder, wait)?
    {
        return Ok(progress.into());
    }
    let summary = run::run(plan, folder, None)?;
    if !ranks.is_main() {
        return Ok(String::new().into());
    }
    let (mut table, judged) = (summary.table(), judge(plan, &summary, folder)?);
    let mut text = format!("{}\n{}\n", summary.headline(), table.load_style(presets::UTF8_FULL_CONDENSED));
    text.extend(summary.remarks().into_iter().map(|remark| remark + "\n"));
    text += &format!("{}results: {}\n", judged.text, folder.display());
    for (label, name) in [("report:", REPORT), ("model:", MODEL), ("adapter:", ADAPTER)] {
        let path = folder.join(name);
        if path.exists() {
            text += &format!("{label:<8} {}\n", path.display());
        }
    }
    text.extend(next_steps(plan, &summary, folder));
    Ok(Output { text, ..judged })
}
