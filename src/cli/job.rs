//! Runs that another process ordered, and one run's way through Slurm.

use std::path::Path;

use signal_hook::consts::SIGUSR1;

use super::Output;
use super::run::judge;
use crate::error::{Error, FileContext, Kind, Result};
use crate::graph::Graph;
use crate::recipe::Recipe;
use crate::recipe::launch::Slurm;
use crate::results::{self, RunFolder, Status};
use crate::store::Store;
use crate::store::atomic::FolderLock;
use crate::sweep::Orders;
use crate::sweep::slurm::{self, Queue, Task};
use crate::{ops, ranks};

fn graph(orders: &Orders, store: &Store) -> Result<Graph> {
    let recipe = Recipe::from_text(&orders.recipe)?;
    ops::set_local_rank(orders.seat);
    super::set_threads(recipe.train.threads.or(orders.threads));
    Graph::new(recipe, store)
}

fn obey(graph: &Graph, folder: &Path, pause: Option<u64>) -> Result<()> {
    let leads = ranks::world().leads();
    // The process that had the folder may take a moment to go.
    leads.then(|| FolderLock::take_soon(folder)).transpose()?;
    let summary = graph.run_until(folder, pause)?;
    (leads && summary.status == Status::Finished)
        .then(|| judge(graph, &summary, folder))
        .transpose()
        .map(drop)
}

/// What a local sweep starts for each of its trials.
pub fn trial(folder: &Path, store: &Store) -> Result<()> {
    let orders = Orders::receive(&store.monitor)?;
    obey(&graph(&orders, store)?, folder, orders.pause)
}

/// What a job script runs: one of a submission's tasks, or their stages.
pub fn job(submission: &Path, which: &str, store: &Store) -> Result<()> {
    let tasks = slurm::tasks(submission)?;
    let planned = |task: &Task| match graph(&task.orders, store)? {
        graph if graph.id == task.id => Ok(graph),
        _ => {
            Err(Error::input("the run's inputs have changed since it was submitted").hint("submit it again"))
        }
    };
    let outcome = match which.parse().ok().and_then(|index: usize| tasks.get(index)) {
        Some(task) => planned(task).and_then(|graph| obey(&graph, &task.folder, task.orders.pause)),
        None if which == slurm::STAGES => {
            tasks.iter().filter(|task| task.prepares).try_for_each(|task| planned(task)?.run_stages())
        }
        None => Err(Error::input(format!("{} has no task `{which}`", submission.display()))),
    };
    outcome.or_else(|error| {
        if error.0.kind == Kind::Stopped(SIGUSR1 as u8) && ranks::world().leads() {
            store.monitor.note("saved before the time limit; the job goes back to the queue");
            slurm::requeue()?;
        }
        Err(error)
    })
}

fn task(graph: &Graph, folder: &Path) -> Result<Task> {
    let orders = Orders::for_job(&graph.recipe, None)?;
    Ok(Task {
        id: graph.id.clone(),
        folder: std::path::absolute(folder).reading(folder)?,
        orders,
        prepares: false,
    })
}

pub fn dry_run(graph: &Graph, config: &Slurm, folder: &Path) -> Result<Output> {
    Ok(Queue::peek(folder)?.show(&[(config, task(graph, folder)?)], None)?.into())
}

/// Submits the run unless it has a job or has finished. Gives its progress, or nothing once it has finished.
pub fn attend(
    graph: &Graph,
    config: &Slurm,
    folder: &Path,
    wait: bool,
    store: &Store,
) -> Result<Option<Output>> {
    if RunFolder::finished(folder, &graph.id)?.is_some() {
        return Ok(None);
    }
    let (monitor, mut said) = (&store.monitor, None);
    let queue = Queue::open(folder, monitor)?;
    loop {
        let mut jobs = queue.jobs()?;
        let job = jobs.remove(&graph.id);
        if RunFolder::finished(folder, &graph.id)?.is_some() {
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
                graph.check_inputs()?;
                queue.submit(&[(config, task(graph, folder)?)], None, monitor)?;
                "its job is submitted".into()
            }
        };
        let progress =
            format!("{}: {state}, after {} steps", graph.recipe.name(), results::steps_taken(folder));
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
