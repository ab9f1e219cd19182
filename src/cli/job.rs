//! Runs that another process ordered, and one run's way through Slurm.

use std::path::Path;

use signal_hook::consts::SIGUSR1;

use super::output::{Output, judge};
use super::threads::set_threads;
use crate::error::{Error, FileContext, Kind, Result};
use crate::graph::{self, Environment, Plan};
use crate::io::Store;
use crate::io::atomic::FolderLock;
use crate::launch::slurm::{self, Queue, Task};
use crate::launch::{Orders, STAGES};
use crate::recipe::Recipe;
use crate::recipe::launch::Slurm;
use crate::results::{self, Status};
use crate::{ops, run};

/// No run goes under the id that other inputs gave.
fn plan_of(orders: &Orders, id: Option<&str>, folder: &Path, environment: &Environment) -> Result<Plan> {
    let recipe = Recipe::from_text(&orders.recipe)?;
    ops::set_local_rank(orders.local_rank);
    set_threads(recipe.train.threads.or(orders.threads), &environment.ranks);
    let plan = graph::plan(recipe, &Environment { out: Some(folder.into()), ..environment.clone() })?;
    if id.is_some_and(|id| id != plan.id) {
        return Err(Error::input("the run's inputs have changed since it was planned")
            .hint("put them back, or start it again as another run"));
    }
    Ok(plan)
}

fn obey(plan: &Plan, folder: &Path, pause: Option<u64>) -> Result<()> {
    let is_main = plan.environment.ranks.is_main();
    // The process that had the folder may take a moment to go.
    is_main.then(|| FolderLock::take_soon(folder)).transpose()?;
    let summary = run::run(plan, folder, pause)?;
    (is_main && summary.status == Status::Finished)
        .then(|| judge(plan, &summary, folder))
        .transpose()
        .map(drop)
}

/// What a local sweep starts for each of its trials.
pub fn trial(folder: &Path, environment: &Environment) -> Result<()> {
    let orders = Orders::receive(&environment.store.monitor)?;
    obey(&plan_of(&orders, orders.id.as_deref(), folder, environment)?, folder, orders.pause)
}

/// What a job script runs: one of a submission's tasks, or their stages.
pub fn job(submission: &Path, which: &str, environment: &Environment) -> Result<()> {
    let Environment { store, ranks, .. } = environment;
    let tasks = slurm::tasks(submission)?;
    let planned = |task: &Task| plan_of(&task.orders, Some(&task.id), &task.folder, environment);
    let outcome = match which.parse().ok().and_then(|index: usize| tasks.get(index)) {
        Some(task) => planned(task).and_then(|plan| obey(&plan, &task.folder, task.orders.pause)),
        None if which == STAGES => {
            tasks.iter().filter(|task| task.prepares).try_for_each(|task| run::run_stages(&planned(task)?))
        }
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

fn task(plan: &Plan, folder: &Path) -> Result<Task> {
    let orders = Orders::for_job(&plan.recipe, None)?;
    Ok(Task {
        id: plan.id.clone(),
        folder: std::path::absolute(folder).reading(folder)?,
        orders,
        prepares: false,
    })
}

pub fn dry_run(plan: &Plan, config: &Slurm, folder: &Path) -> Result<Output> {
    Ok(Queue::peek(folder)?.show(&[(config, task(plan, folder)?)], None)?.into())
}

/// Submits the run unless it has a job or has finished. Gives its progress, or nothing once it has finished.
pub fn attend(
    plan: &Plan,
    config: &Slurm,
    folder: &Path,
    wait: bool,
    store: &Store,
) -> Result<Option<Output>> {
    if run::finished(plan, folder)?.is_some() {
        return Ok(None);
    }
    let (monitor, mut said) = (&store.monitor, None);
    let queue = Queue::open(folder, monitor)?;
    loop {
        let mut jobs = queue.jobs()?;
        let job = jobs.remove(&plan.id);
        if run::finished(plan, folder)?.is_some() {
            return Ok(None);
        } else if let Some((_, other)) = jobs.into_values().find_map(|job| job.queued) {
            return Err(Error::input(format!("{} is for a different run, whose {other}", folder.display()))
                .hint("choose another folder with --out"));
        }
        let state = match job.map(|job| job.queued.clone().ok_or_else(|| job.failure())) {
            Some(Ok((_, state))) => state,
            Some(Err(why)) if said.is_some() => {
                return Err(Error::failed(format!("the run did not finish: {why}"))
                    .hint("the same command submits it again"));
            }
            earlier => {
                earlier
                    .into_iter()
                    .filter_map(Result::err)
                    .for_each(|why| monitor.warn(format!("the run did not finish: {why}")));
                graph::check_inputs(plan)?;
                queue.submit(&[(config, task(plan, folder)?)], None, monitor)?;
                "its job is submitted".into()
            }
        };
        let progress =
            format!("{}: {state}, after {} steps", plan.recipe.name(), results::steps_taken(folder));
        if !wait {
            let again =
                "The same command shows its progress, and at the end its summary; --wait waits for that.";
            return Ok(Some(format!("{progress}\n{again}\nresults: {}\n", folder.display()).into()));
        } else if said.replace(progress.clone()).is_none_or(|before| before != progress) {
            monitor.note(progress);
        }
        queue.rest(monitor)?;
    }
}
