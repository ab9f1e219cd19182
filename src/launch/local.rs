//! Running a trial in a subprocess. It reads what to run from stdin, saves and stops at the next line there,
//! and exits when stdin closes, so that it never outlives its sweep.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::mpsc::Sender;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, FileContext, Result};
use crate::monitor::Monitor;
use crate::recipe::Recipe;
use crate::results::TRIAL_LOG;

/// How often a process that waits for its subprocesses checks for a signal.
pub const POLL: Duration = Duration::from_millis(100);

/// What another process needs to start a run.
#[derive(Clone, Serialize, Deserialize)]
pub struct LaunchRequest {
    /// The resolved recipe as TOML, with absolute paths.
    pub recipe: String,
    /// The id that its inputs gave when it was planned.
    #[serde(default)]
    pub id: Option<String>,
    /// The step to pause at.
    pub pause: Option<u64>,
    /// Used unless the recipe sets `train.threads`.
    pub threads: Option<usize>,
    /// No other running trial has this number, which chooses its GPU.
    #[serde(rename = "seat")]
    pub local_rank: usize,
    /// The number of trials in its sweep, if it is part of one.
    #[serde(default)]
    pub trials: Option<usize>,
}

pub enum ProcessEvent {
    /// A line of its stderr.
    StderrLine(String),
    /// It has exited. If it failed, this has the reason.
    Ended(Option<String>),
}

/// The message, if this line of a log begins an error.
pub fn reason(line: &str) -> Option<&str> {
    line.strip_prefix("error: ")
}

/// On Linux this stays the binary that is running, even once another has been installed in its place.
fn own_binary() -> std::io::Result<PathBuf> {
    let running = Path::new("/proc/self/exe");
    if running.exists() { Ok(running.into()) } else { std::env::current_exe() }
}

pub struct Process(ChildStdin);

impl Process {
    /// Starts the subprocess. Its events are sent to `events`, tagged with `number`.
    pub fn start(
        orders: &LaunchRequest,
        folder: &Path,
        number: usize,
        events: Sender<(usize, ProcessEvent)>,
    ) -> Result<Self> {
        fs::create_dir_all(folder).writing(folder)?;
        let mut log =
            File::options().create(true).append(true).open(folder.join(TRIAL_LOG)).writing(folder)?;
        let started = own_binary().and_then(|runner| {
            let mut command = Command::new(runner);
            command.arg0("runner").arg("trial").arg(std::path::absolute(folder)?);
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()
        });
        let mut child = started.map_err(|error| Error::failed(format!("cannot start a trial: {error}")))?;
        let (mut input, output) = child.stdin.take().zip(child.stderr.take()).expect("both are pipes");
        std::thread::spawn(move || {
            let mut reason = None;
            for line in BufReader::new(output).lines().map_while(std::io::Result::ok) {
                // Errors are ignored: the log is optional, and a sweep that no longer listens is ending.
                _ = writeln!(log, "{line}");
                reason = self::reason(&line).map(String::from).or(reason);
                _ = events.send((number, ProcessEvent::StderrLine(line)));
            }
            let failure = match child.wait().map(|status| (status.code(), status.signal())) {
                Ok((Some(0), _)) => None,
                Ok((_, Some(signal))) => {
                    Some(format!("killed by signal {signal}, possibly for running out of memory"))
                }
                Ok((code, _)) => reason.or(Some(format!("exited with code {}", code.unwrap_or(1)))),
                Err(error) => Some(error.to_string()),
            };
            _ = events.send((number, ProcessEvent::Ended(failure)));
        });
        // If it has ended already, its thread says why.
        _ = writeln!(input, "{}", serde_json::json!(orders));
        Ok(Self(input))
    }

    /// Asks it to save and end.
    pub fn stop(&mut self) {
        _ = writeln!(self.0);
    }
}

impl LaunchRequest {
    /// For a Slurm job. This is written to disk, so URLs lose their secrets; the data is already downloaded
    /// by then.
    pub fn for_job(recipe: &Recipe, pause: Option<u64>) -> Result<Self> {
        Ok(Self {
            recipe: recipe.without_secrets().text()?,
            id: None,
            pause,
            threads: recipe.launch.slurm().and_then(|slurm| slurm.cpus),
            local_rank: 0,
            trials: None,
        })
    }

    /// In the subprocess: reads what to run from stdin, and keeps watching stdin for a request to stop.
    pub fn receive(monitor: &Monitor) -> Result<Self> {
        let (mut line, monitor) = (String::new(), monitor.clone());
        std::io::stdin().read_line(&mut line).reading("the trial's settings from stdin".as_ref())?;
        std::thread::spawn(move || {
            std::io::stdin()
                .lines()
                .map_while(std::io::Result::ok)
                .for_each(|_| monitor.stop(signal_hook::consts::SIGTERM));
            std::process::exit(1);
        });
        serde_json::from_str(&line).reading("the trial's settings from stdin".as_ref())
    }
}
