//! Launching a single run: as a Slurm job, or in a subprocess.

use std::path::Path;
use std::sync::mpsc;

use super::local::{LaunchRequest, POLL, Process, ProcessEvent};
use super::slurm::{Queue, Task};
use crate::error::{Error, FileContext, Result};
use crate::graph::{self, Plan};
use crate::io::atomic::FolderLock;
use crate::recipe::launch::Slurm;
use crate::results::{self, TRIAL_LOG};
use crate::run;

/// Runs the plan in a subprocess and relays its progress. First waits for any other process that holds the
/// folder.
pub fn run_in_subprocess(plan: &Plan, folder: &Path) -> Result<()> {
    let (monitor, name) = (&plan.environment.store.monitor, plan.recipe.name());
    drop(FolderLock::wait(folder, monitor)?);
    let orders = LaunchRequest {
        recipe: plan.recipe.text()?,
        id: Some(plan.id.clone()),
        pause: None,
        threads: None,
        local_rank: 0,
        trials: None,
    };
    let (sender, events) = mpsc::channel();
    let mut process = Process::start(&orders, folder, 0, sender)?;
    let failure = loop {
        if monitor.check_stop().is_err() {
            process.stop();
        }
        match events.recv_timeout(POLL) {
            Ok((_, ProcessEvent::StderrLine(line))) => monitor.note(format!("{name}: {line}")),
            Ok((_, ProcessEvent::Ended(failure))) => break failure,
            Err(_) => {}
        }
    };
    monitor.check_stop()?;
    failure.map_or(Ok(()), |why| {
        Err(Error::failed(why).hint(format!("see {}", folder.join(TRIAL_LOG).display())))
    })
}

fn task(plan: &Plan, folder: &Path) -> Result<Task> {
    let orders = LaunchRequest::for_job(&plan.recipe, None)?;
    Ok(Task {
        id: plan.id.clone(),
        folder: std::path::absolute(folder).reading(folder)?,
        orders,
        prepares: false,
    })
}

pub fn dry_run(plan: &Plan, config: &Slurm, folder: &Path) -> Result<String> {
    Queue::peek(folder)?.show(&[(config, task(plan, folder)?)], None)
}

/// Submits the run unless it has a job or has finished. Returns a progress message, or `None` once it has
/// finished.
pub fn submit_or_poll(plan: &Plan, config: &Slurm, folder: &Path, wait: bool) -> Result<Option<String>> {
    if run::finished(plan, folder)?.is_some() {
        return Ok(None);
    }
    let (monitor, mut last_progress) = (&plan.environment.store.monitor, None);
    let queue = Queue::open(folder, monitor)?;
    loop {
        let mut jobs = queue.jobs()?;
        let job = jobs.remove(&plan.id);
        if run::finished(plan, folder)?.is_some() {
            return Ok(None);
        } else if let Some((_, other)) = jobs.into_values().find_map(|job| job.queued) {
            return Err(Error::input(format!(
                "{} is in use by a different run, whose {other}",
                folder.display()
            ))
            .hint("choose another folder with --out"));
        }
        let state = match job.map(|job| job.queued.clone().ok_or_else(|| job.failure())) {
            Some(Ok((_, state))) => state,
            Some(Err(why)) if last_progress.is_some() => {
                return Err(Error::failed(format!("the run did not finish: {why}"))
                    .hint("run the same command to submit it again"));
            }
            earlier => {
                if let Some(Err(why)) = earlier {
                    monitor.warn(format!("the run did not finish: {why}"));
                }
                graph::check_inputs(plan)?;
                queue.submit(&[(config, task(plan, folder)?)], None, monitor)?;
                "its job is submitted".into()
            }
        };
        let progress =
            format!("{}: {state}, after {} steps", plan.recipe.name(), results::steps_taken(folder));
        if !wait {
            let again = "Run the same command again to see its progress or its summary, or add --wait to wait for it.";
            return Ok(Some(format!("{progress}\n{again}\nresults: {}\n", folder.display())));
        } else if last_progress.replace(progress.clone()).is_none_or(|before| before != progress) {
            monitor.note(progress);
        }
        queue.rest(monitor)?;
    }
}
