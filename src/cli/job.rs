//! The hidden commands `trial` and `job`, which run what a sweep, a chain or a Slurm submission hands them.

use std::path::Path;

use signal_hook::consts::SIGUSR1;

use super::output::judge;
use super::threads::set_threads;
use crate::error::{Error, Kind, Result};
use crate::graph::{self, Environment, Plan};
use crate::io::atomic::FolderLock;
use crate::launch::slurm::{self, Task};
use crate::launch::{LaunchRequest, STAGES};
use crate::recipe::Recipe;
use crate::results::Status;
use crate::{ops, run};

/// Plans the run again in this process. Fails if its inputs have changed, so that it no longer has the
/// expected `id`.
fn plan_of(
    orders: &LaunchRequest,
    id: Option<&str>,
    folder: &Path,
    environment: &Environment,
) -> Result<Plan> {
    let recipe = Recipe::from_text(&orders.recipe)?;
    ops::set_local_rank(orders.local_rank);
    set_threads(recipe.train.threads.or(orders.threads), &environment.ranks);
    let sharing_runs = orders.trials.unwrap_or(1);
    let plan =
        graph::plan(recipe, &Environment { out: Some(folder.into()), sharing_runs, ..environment.clone() })?;
    if id.is_some_and(|id| id != plan.id) {
        return Err(Error::input("the run's inputs have changed since it was planned")
            .hint("restore the inputs, or start a new run with the changed ones"));
    }
    Ok(plan)
}

fn run_and_check(plan: &Plan, folder: &Path, pause: Option<u64>) -> Result<()> {
    let is_main = plan.environment.ranks.is_main();
    // The previous process may still hold the folder's lock for a moment while it exits.
    if is_main {
        FolderLock::take_soon(folder)?;
    }
    let summary = run::run(plan, folder, pause)?;
    if is_main && summary.status == Status::Finished {
        judge(plan, &summary, folder)?;
    }
    Ok(())
}

/// What a local sweep starts for each of its trials.
pub fn trial(folder: &Path, environment: &Environment) -> Result<()> {
    let orders = LaunchRequest::receive(&environment.store.monitor)?;
    run_and_check(&plan_of(&orders, orders.id.as_deref(), folder, environment)?, folder, orders.pause)
}

/// What a job script runs: one task of a submission, or the stages that its tasks share.
pub fn job(submission: &Path, which: &str, environment: &Environment) -> Result<()> {
    let Environment { store, ranks, .. } = environment;
    let tasks = slurm::tasks(submission)?;
    let planned = |task: &Task| plan_of(&task.orders, Some(&task.id), &task.folder, environment);
    let outcome = match which.parse().ok().and_then(|index: usize| tasks.get(index)) {
        Some(task) => planned(task).and_then(|plan| run_and_check(&plan, &task.folder, task.orders.pause)),
        None if which == STAGES => tasks
            .iter()
            .filter(|task| task.prepares)
            .try_for_each(|task| run::run_stages(&planned(task)?, &task.folder)),
        None => Err(Error::input(format!("{} has no task `{which}`", submission.display()))),
    };
    outcome.or_else(|error| {
        if error.0.kind == Kind::Stopped(SIGUSR1 as u8) && ranks.is_main() {
            store.monitor.note("saved before the time limit; the job goes back to the queue");
            slurm::requeue()?;
        }
        Err(error)
    })
}
