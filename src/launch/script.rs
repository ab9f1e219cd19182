//! The text of a job script. Users' text reaches it only inside quotes.

use std::path::Path;

use crate::error::{Error, FileContext, Result};
use crate::ops::Backend;
use crate::recipe::launch::Slurm;

/// The task of the job that fills the cache for the others.
pub const STAGES: &str = "stages";

/// Options that `launch.flags` may not set, since finding and resuming a job depend on them.
const OWN_OPTIONS: [&str; 8] =
    ["job-name", "clusters", "array", "signal", "no-requeue", "nodes", "ntasks", "ntasks-per-node"];

pub enum Work {
    /// The stages that the runs share.
    Stages,
    Run,
    /// A job array: the number of runs, and the most that may run at once.
    Array(usize, Option<usize>),
}

/// Parses a Slurm time limit: `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
fn seconds(time: &str) -> Option<u64> {
    let numbers: Vec<u64> =
        time.split(['-', ':']).map(|part| part.parse::<u32>().ok().map(u64::from)).collect::<Option<_>>()?;
    let units: &[u64] = match (time.rfind('-').map(|dash| time[..dash].contains([':', '-'])), numbers.len()) {
        (None, 1..=2) => &[60, 1],
        (None, 3) => &[3600, 60, 1],
        (Some(false), 2..=4) => &[86_400, 3600, 60, 1],
        _ => return None,
    };
    Some(numbers.iter().zip(units).map(|(number, unit)| number * unit).sum())
}

impl Slurm {
    /// Catches mistakes that `sbatch` would accept, or that would show only after waiting in the queue.
    pub fn check(&self) -> Result<()> {
        let refuse = |key: &str, message: String, hint: &str| {
            Err(Error::input(message).hint(hint).key(format!("launch.{key}")))
        };
        let texts = [("partition", &self.partition), ("account", &self.account), ("memory", &self.memory)];
        let texts = texts.into_iter().filter_map(|(key, text)| Some((key, text.as_ref()?)));
        let mut texts =
            texts.chain([("mpi", &self.mpi)]).chain(self.flags.iter().map(|flag| ("flags", flag)));
        if let Some((key, text)) = texts.find(|(_, text)| text.contains(char::is_control)) {
            return refuse(
                key,
                format!("{text:?} does not fit on one line of a job script"),
                "remove its line break or tab",
            );
        }
        for flag in &self.flags {
            let name = flag.strip_prefix("--").and_then(|flag| flag.split('=').next()).unwrap_or_default();
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
                return refuse(
                    "flags",
                    format!("`{flag}` is not one long option"),
                    "write each as `--name=value`, such as `--qos=high`",
                );
            } else if OWN_OPTIONS.contains(&name) {
                return refuse(
                    "flags",
                    format!("`--{name}` is set by runner, and cannot be overridden"),
                    "remove it; [launch] has keys for nodes and ranks",
                );
            }
        }
        match self.time.as_ref().map(|time| (time, seconds(time))) {
            Some((time, None)) => refuse(
                "time",
                format!("{time:?} is not a Slurm time limit"),
                "write it as `\"4:00:00\"`, or as `\"1-12\"` for a day and a half",
            ),
            // Slurm may send the signal a minute early.
            Some((time, Some(limit))) if (1..=self.save_seconds + 60).contains(&limit) => refuse(
                "time",
                format!("a job of {time} would stop to save as soon as it began"),
                "raise it to over a minute more than `save_seconds`, or lower that",
            ),
            _ if self.ranks() > 1 && !cfg!(feature = "mpi") => refuse(
                if self.nodes > 1 {
                    "nodes"
                } else if self.ranks_per_node.is_some() {
                    "ranks_per_node"
                } else {
                    "gpus"
                },
                format!("this asks for {} ranks, and this build of runner has no MPI support", self.ranks()),
                "install it with `--features mpi`, or `--features nccl` for GPUs",
            ),
            _ if self.gpus > 0 => Backend::choose("cuda", None).map(drop).or_else(|error| {
                refuse("gpus", error.to_string(), "install it with `--features cuda`, or ask for no GPU")
            }),
            _ => Ok(()),
        }
    }

    /// The options of `sbatch`, and the script, for the submission in the absolute `folder`.
    pub(super) fn script(&self, name: &str, folder: &Path, work: Work) -> Result<(Vec<String>, String)> {
        let per_node = self.ranks() / self.nodes;
        let array = match work {
            Work::Array(count, None) => Some(format!("0-{}", count - 1)),
            Work::Array(count, Some(most)) => Some(format!("0-{}%{most}", count - 1)),
            _ => None,
        };
        let own = [
            ("job-name", Some(name.into())),
            ("partition", self.partition.clone()),
            ("account", self.account.clone()),
            ("nodes", Some(self.nodes.to_string())),
            ("ntasks-per-node", Some(per_node.to_string())),
            ("gpus-per-node", (self.gpus > 0).then(|| self.gpus.to_string())),
            ("cpus-per-task", self.cpus.map(|cpus| cpus.to_string())),
            ("mem", self.memory.clone()),
            ("time", self.time.clone()),
            ("array", array),
            ("signal", Some(format!("USR1@{}", self.save_seconds))),
            // The script opens its log itself, since Slurm would expand a `%` in the path.
            ("output", Some("/dev/null".into())),
        ];
        let own = own.into_iter().filter_map(|(option, value)| Some(format!("--{option}={}", value?)));
        let options = Vec::from_iter(own.chain(["--requeue".into()]).chain(self.flags.iter().cloned()));
        let directives =
            String::from_iter(options.iter().map(|option| format!("#SBATCH {}\n", directive(option))));

        let word = |path: &Path| {
            let text = path.to_str().ok_or("its name is not UTF-8").reading(path)?;
            Ok::<_, Error>(shlex::try_quote(text).reading(path)?.into_owned())
        };
        // Linux marks the name of a binary that has been reinstalled.
        let runner = std::env::current_exe().reading("this program".as_ref())?;
        let runner = word(
            runner.to_str().and_then(|name| name.strip_suffix(" (deleted)")).map_or(&runner, Path::new),
        )?;
        let folder = word(folder)?;
        let mpi = shlex::try_quote(if self.ranks() > 1 { &self.mpi } else { "none" }).unwrap_or_default();
        let cpus = self.cpus.map(|cpus| format!(" --cpus-per-task={cpus}")).unwrap_or_default();
        let task = match work {
            Work::Stages => STAGES,
            Work::Run => "0",
            Work::Array(..) => "\"$SLURM_ARRAY_TASK_ID\"",
        };
        let text = format!(
            "#!/bin/sh\n{directives}\nexec >>{folder}/{task}.log 2>&1\n\
             exec srun --mpi={mpi} --kill-on-bad-exit=1{cpus} {runner} job {folder} {task}\n"
        );
        Ok((options, text))
    }
}

/// `sbatch` has quoting of its own, in which a backslash always escapes. To the shell the line is a comment.
fn directive(option: &str) -> String {
    match option.chars().all(|c| c.is_ascii_alphanumeric() || "-_=:,./@%".contains(c)) {
        true => option.into(),
        false => format!("\"{}\"", option.replace('\\', "\\\\").replace('"', "\\\"")),
    }
}

#[cfg(test)]
#[test]
fn time_limits_are_read_as_slurm_reads_them() {
    let read = ["90", "2:30", "1:00:05", "1-2", "1-0:03", "2-0:0:1", "4h", "1:2-3", "1-2-3", ""].map(seconds);
    assert_eq!(read[..6], [5400, 150, 3605, 93_600, 86_580, 172_801].map(Some));
    assert_eq!(read[6..], [None; 4]);
}
