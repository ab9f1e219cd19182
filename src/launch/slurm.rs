//! Runs as Slurm jobs.
//!
//! Each submission is a folder `slurm/N/` with its `orders.json`, scripts and logs. Its jobs have N in their
//! names, and `orders.json` is written before `sbatch` runs. So `squeue` always tells which runs have a job,
//! even if the submitting process was killed.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::local::{LaunchRequest, reason};
use super::script::{STAGES, Work};
use crate::error::{Error, FileContext, Result};
use crate::io::atomic::{self, FolderLock};
use crate::io::{hash, text};
use crate::monitor::Monitor;
use crate::recipe::launch::Slurm;

const FORMAT: u32 = 1;
const ORDERS: &str = "orders.json";
/// Slurm's usual `MaxArraySize` is 1001.
const LARGEST_ARRAY: usize = 1000;

/// A run to submit.
#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub id: String,
    /// Absolute.
    pub folder: PathBuf,
    pub orders: LaunchRequest,
    /// Whether the job that prepares the shared stages should run this task's stages.
    pub prepares: bool,
}

#[derive(Serialize, Deserialize)]
struct Submission {
    format: u32,
    tasks: Vec<Task>,
}

/// The tasks of the submission in `folder`.
pub fn tasks(folder: &Path) -> Result<Vec<Task>> {
    Ok(text::read_stored::<Submission>(&folder.join(ORDERS), FORMAT)??.tasks)
}

/// A run's latest job.
pub struct Job {
    pub pause: Option<u64>,
    /// While it is in the queue: whether it is running, and a description of its state.
    pub queued: Option<(bool, String)>,
    log: PathBuf,
}

impl Job {
    /// Why it left the queue without its result.
    pub fn failure(&self) -> String {
        let logs = [self.log.clone(), self.log.with_file_name(format!("{STAGES}.log"))];
        let said = logs.iter().find_map(|log| Some((log, fs::read_to_string(log).ok()?)));
        said.map_or("its job never started".into(), |(log, text)| {
            let why = text.lines().rev().find_map(reason).unwrap_or("its job was cancelled or killed");
            format!(
                "{why} (see {})",
                log.strip_prefix(std::env::current_dir().unwrap_or_default()).unwrap_or(log).display()
            )
        })
    }
}

fn remove_env_vars(command: &mut Command, is_unwanted: impl Fn(&str) -> bool) {
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_unwanted(&name.to_string_lossy())) {
        command.env_remove(name);
    }
}

/// A job inherits the variables of whoever submits it. Inside an allocation, those would bind its `srun` to the cores and
/// the memory of that other job, or make it that job's rank. Only those that lead to the cluster are passed on.
fn describes_allocation(name: &str) -> bool {
    const OF_CLUSTER: [&str; 4] = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"];
    ["SLURM_", "PMI_", "PMIX_"].iter().any(|start| name.starts_with(start)) && !OF_CLUSTER.contains(&name)
}

/// Runs a Slurm command and returns its stdout.
fn run_command(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.output().map_err(|error| {
        Error::input(format!("cannot run `{name}`: {error}"))
            .hint("run this on the cluster's login node, or with `--set launch.kind=local`")
            .key("launch.kind")
    })?;
    if !output.status.success() {
        return Err(Error::failed(format!(
            "`{name}` failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        ))
        .hint("run the same command again to continue; nothing is submitted twice"));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Called inside a job that has saved a checkpoint, to put it back in the queue.
pub fn requeue() -> Result<()> {
    let variable = |name: &str| std::env::var(format!("SLURM_{name}_ID")).ok();
    // One task of an array has the whole array's id as its own.
    let task =
        variable("ARRAY_JOB").zip(variable("ARRAY_TASK")).map(|(array, task)| format!("{array}_{task}"));
    run_command(Command::new("scontrol").arg("requeue").args(task.or(variable("JOB")))).map(drop)
}

/// The submissions of one run or sweep. Only one process at a time has them.
pub struct Queue {
    folder: PathBuf,
    opened: Instant,
    _lock: Option<FolderLock>,
}

impl Queue {
    /// For a dry run: it writes nothing.
    pub fn peek(owner: &Path) -> Result<Self> {
        let folder =
            owner.canonicalize().or_else(|_| std::path::absolute(owner)).reading(owner)?.join("slurm");
        Ok(Self { folder, opened: Instant::now(), _lock: None })
    }

    pub fn open(owner: &Path, monitor: &Monitor) -> Result<Self> {
        let lock = FolderLock::wait(&owner.join("slurm"), monitor)?;
        Ok(Self { _lock: Some(lock), ..Self::peek(owner)? })
    }

    fn numbers(&self) -> Vec<usize> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut numbers =
            Vec::from_iter(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()));
        numbers.sort_unstable();
        numbers
    }

    /// The job name of a submission. It is the same if the folder is reached by another path.
    fn name(number: usize, tasks: &[Task]) -> String {
        format!(
            "runner-{}-{number}",
            &hash::of_json(&serde_json::json!(tasks[0].folder.to_string_lossy()))[..10]
        )
    }

    /// The latest job of each run, by run id. Call this before reading the run folders, so that a job that
    /// ends in between is not missed.
    pub fn jobs(&self) -> Result<BTreeMap<String, Job>> {
        let submitted = self
            .numbers()
            .into_iter()
            .map(|number| Ok((number, tasks(&self.folder.join(number.to_string()))?)));
        let submitted: Vec<(usize, Vec<Task>)> = submitted.collect::<Result<_>>()?;
        let names = Vec::from_iter(submitted.iter().map(|(number, tasks)| Self::name(*number, tasks)));
        let mut squeue = Command::new("squeue");
        squeue.args([
            "--all",
            "--array",
            "--noheader",
            "--format=%j|%K|%i|%T|%r",
            "--name",
            &names.join(","),
        ]);
        // A user's own filters would hide jobs.
        remove_env_vars(&mut squeue, |name| name.starts_with("SQUEUE_"));
        let listed = if names.is_empty() { String::new() } else { run_command(&mut squeue)? };
        let queued = listed.lines().filter_map(|line| {
            let [name, task, job, state, why] = Vec::from_iter(line.splitn(5, '|')).try_into().ok()?;
            let why = if why == "None" { String::new() } else { format!(" ({why})") };
            Some((
                (name, task.parse().unwrap_or(0)),
                (state != "PENDING", format!("job {job} is {}{why}", state.to_lowercase())),
            ))
        });
        let (mut queued, mut jobs) = (BTreeMap::from_iter(queued), BTreeMap::new());
        for ((number, tasks), name) in submitted.into_iter().zip(&names) {
            for (index, Task { id, orders, .. }) in tasks.into_iter().enumerate() {
                let log = self.folder.join(format!("{number}/{index}.log"));
                let job = Job { pause: orders.pause, queued: queued.remove(&(name.as_str(), index)), log };
                // An earlier job that was requeued by hand still counts.
                if job.queued.is_some() || jobs.get(&id).is_none_or(|earlier: &Job| earlier.queued.is_none())
                {
                    jobs.insert(id, job);
                }
            }
        }
        Ok(jobs)
    }

    /// Each submission's number, tasks, and scripts by their files' names. `at_once` limits an array.
    fn plan(&self, runs: &[(&Slurm, Task)], at_once: Option<usize>) -> Result<Vec<Planned>> {
        let mut kinds: Vec<&Slurm> = Vec::new();
        for (slurm, _) in runs {
            if !kinds.contains(slurm) {
                kinds.push(slurm);
            }
        }
        let (mut all, first) = (Vec::new(), self.numbers().last().map_or(1, |last| last + 1));
        for slurm in kinds {
            let own = Vec::from_iter(
                runs.iter().filter(|(other, _)| *other == slurm).map(|(_, task)| task.clone()),
            );
            for tasks in own.chunks(LARGEST_ARRAY) {
                let number = first + all.len();
                let (name, folder) = (Self::name(number, tasks), self.folder.join(number.to_string()));
                let work = if tasks.len() > 1 { Work::Array(tasks.len(), at_once) } else { Work::Run };
                let shares = tasks.len() > 1 && tasks.iter().any(|task| task.prepares);
                let jobs =
                    shares.then(|| ("stages.sh", format!("{name}-{STAGES}"), Work::Stages)).into_iter();
                let scripts = jobs.chain([("run.sh", name, work)]).map(|(file, name, work)| {
                    slurm.script(&name, &folder, work).map(|(options, text)| Script { file, options, text })
                });
                all.push(Planned { scripts: scripts.collect::<Result<_>>()?, folder, tasks: tasks.into() });
            }
        }
        Ok(all)
    }

    /// The scripts that [`Self::submit`] would submit.
    pub fn show(&self, runs: &[(&Slurm, Task)], at_once: Option<usize>) -> Result<String> {
        let scripts = self.plan(runs, at_once)?.into_iter().flat_map(|planned| planned.scripts);
        Ok(Vec::from_iter(scripts.map(|script| script.text)).join("\n"))
    }

    pub fn submit(&self, runs: &[(&Slurm, Task)], at_once: Option<usize>, monitor: &Monitor) -> Result<()> {
        for Planned { folder, tasks, scripts } in self.plan(runs, at_once)? {
            let count = tasks.len();
            atomic::write_folder(&folder, |new| {
                scripts.iter().try_for_each(|script| atomic::write(&new.join(script.file), &script.text))?;
                atomic::write_json(&new.join(ORDERS), &Submission { format: FORMAT, tasks })
            })?;
            let mut jobs: Vec<String> = Vec::new();
            for Script { file, options, .. } in scripts {
                // If a stage fails, only the runs that need it do.
                let after = jobs.last().map(|job| format!("--dependency=afterany:{job}"));
                // As arguments, the options also win over SBATCH_ variables.
                let mut sbatch = Command::new("sbatch");
                sbatch.arg("--parsable").args(options).args(after).arg(folder.join(file));
                remove_env_vars(&mut sbatch, |name| name == "SBATCH_CLUSTERS" || describes_allocation(name));
                jobs.push(run_command(&mut sbatch)?.trim().split(';').next().unwrap_or_default().into());
            }
            let what = if count == 1 { "1 run".into() } else { format!("{count} runs") };
            let after = (jobs.len() > 1).then(|| format!(", after job {} for their stages", jobs[0]));
            monitor.note(format!(
                "submitted {what} as job {}{}",
                jobs[jobs.len() - 1],
                after.unwrap_or_default()
            ));
        }
        Ok(())
    }

    /// Sleeps before the next `squeue`: from 1 s at first, up to 60 s after a long wait.
    pub fn rest(&self, monitor: &Monitor) -> Result<()> {
        let until = Instant::now()
            + (self.opened.elapsed() / 10).clamp(Duration::from_secs(1), Duration::from_secs(60));
        while Instant::now() < until {
            monitor.check_stop().map_err(|error| {
                error.hint("the jobs keep running; run the same command to check on them")
            })?;
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }
}

struct Planned {
    folder: PathBuf,
    tasks: Vec<Task>,
    /// Each waits for the one before.
    scripts: Vec<Script>,
}

struct Script {
    file: &'static str,
    options: Vec<String>,
    text: String,
}
