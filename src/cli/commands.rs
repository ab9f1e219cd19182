//! The command line, and handing each command to its code.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use super::output::Output;
use super::{
    bundle, cache, clean, compare, data, doctor, eval, export, generate, job, list, names, new, plan,
    reproduce, run, selftest, table, terminal,
};
use crate::distributed::Ranks;
use crate::error::{Error, FileContext, Result, suggest};
use crate::graph::Environment;
use crate::io::Store;
use crate::results::{self, REPORT, Standings, State, TRIALS};
use crate::{ops, recipe, redact};

/// Runs a TOML recipe: trains a speculative-decoding draft or a small language model, and measures it.
///
/// The same command resumes an interrupted run, and prints the summary of a finished one.
#[derive(Parser)]
#[command(name = "runner", version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: run::RunArguments,
    #[command(flatten)]
    jobs: run::JobArguments,
}

#[derive(Subcommand)]
enum Command {
    /// Check a recipe, and show its graph and costs. Downloads no weights
    Plan(plan::PlanArguments),
    /// Prepare the training data, and show its samples with the trained tokens marked
    Data(data::DataArguments),
    /// Decode with a model, and with a draft if one is given
    Generate(generate::GenerateArguments),
    /// Measure what drafts gain, here or in a running server, with no recipe
    Eval(eval::EvalArguments),
    /// Run again from a record or a recipe, and give a verdict on each figure
    Reproduce(reproduce::ReproduceArguments),
    /// Write a kept checkpoint as a model folder, or a model or a draft as a GGUF file for llama.cpp
    Export(export::ExportArguments),
    /// Average the weights of runs that started from the same ones into a model folder
    Merge {
        /// Runs, sweeps, recipes or model folders
        #[arg(value_name = "RUN", required = true)]
        runs: Vec<PathBuf>,
        /// A new or empty folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Show the keys in which runs differ, and their metrics, side by side
    Compare(compare::CompareArguments),
    /// Give the metrics of sweeps and runs over their seeds, as text, Markdown, CSV, LaTeX or JSON
    Table(table::TableArguments),
    /// Write the report of a run or a sweep again, also while it is going
    Report {
        #[arg(value_name = "RUN_OR_SWEEP")]
        source: PathBuf,
    },
    /// List the runs and sweeps in a folder
    List(list::ListArguments),
    /// Show the checkpoints and the cached stages that nothing needs, or remove them
    Clean(clean::CleanArguments),
    /// Put a record, its parents' and their local inputs in one folder, which `reproduce` takes anywhere
    Bundle(bundle::BundleArguments),
    /// Show the cached stages, or clear them
    Cache(cache::CacheArguments),
    /// Show the devices and the cache, and check every kernel against its reference
    Doctor(doctor::DoctorArguments),
    /// Check a device from its kernels to whole runs, time it, and write a report. Needs no network
    Selftest(selftest::SelftestArguments),
    /// Be one trial of a sweep, whose orders come on the standard input
    #[command(hide = true)]
    Trial { folder: PathBuf },
    /// Be one job of a submission to Slurm
    #[command(hide = true)]
    Job { submission: PathBuf, task: String },
    /// Print the JSON Schema of recipes
    Schema,
    /// Print a commented starter recipe
    New(new::NewArguments),
    /// Print a shell's completion script
    Completions {
        /// [default: from $SHELL, or bash]
        shell: Option<clap_complete::Shell>,
    },
}

/// A first word that is no file, and more likely one of the commands.
fn misspelt_command() -> Option<Error> {
    let word = PathBuf::from(std::env::args_os().nth(1)?);
    let name = word.to_string_lossy();
    let cli = Cli::command();
    let is_known = name.starts_with('-') || name == "help" || cli.find_subcommand(&word).is_some();
    (!is_known && !word.exists() && word.extension().is_none()).then(|| {
        let commands =
            cli.get_subcommands().filter(|command| !command.is_hide_set()).map(clap::Command::get_name);
        Error::input(format!("`{name}` is neither a command nor a recipe file"))
            .hint(suggest(&name, commands))
    })
}

/// Runs the command line of this process, and returns its exit code. `commit` is the one that it was built from.
pub fn main(commit: Option<&'static str>) -> ExitCode {
    if let Some(error) = misspelt_command() {
        terminal::report(&error);
        return ExitCode::from(error.0.kind.exit_code());
    }
    let cli = Cli::parse();
    // A model's own text is passed on as it is.
    let is_verbatim = matches!(cli.command, Some(Command::Generate(_)));
    let trains = matches!(cli.command, None | Some(Command::Reproduce(_) | Command::Job { .. }));
    let join = |monitor| if trains { Ranks::join(monitor) } else { Ok((Ranks::single(), monitor)) };
    let joined = terminal::monitor().and_then(join);
    let ranks = joined.as_ref().map_or_else(|_| Ranks::single(), |(ranks, _)| ranks.clone());
    let outcome = joined.and_then(|(ranks, monitor)| {
        dispatch(cli, &Environment::new(Store::from_env(monitor), ranks, commit))
    });
    let outcome = outcome
        .map(|own| if is_verbatim { own } else { Output { text: redact::printable(&own.text), ..own } });
    let printed =
        outcome.and_then(|Output { text, ending }| match std::io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
                Err(error).writing("the standard output".as_ref())
            }
            _ => Ok(ending),
        });
    ranks.leave(printed.as_ref().err(), terminal::report);
    ExitCode::from(printed.map_or_else(|error| error.0.kind.exit_code(), |ending| ending as u8))
}

fn report(folder: &Path, environment: &Environment) -> Result<String> {
    match Standings::read(folder)? {
        Some(mut sweep) => {
            for entry in sweep.trials.iter_mut().filter(|entry| entry.status == State::Running) {
                entry.steps = results::steps_taken(&folder.join(TRIALS).join(&entry.id));
            }
            results::report::write_sweep(folder, &sweep)?;
        }
        None => crate::run::report_again(folder, environment)?,
    }
    Ok(format!("report: {}\n", folder.join(REPORT).display()))
}

fn dispatch(cli: Cli, environment: &Environment) -> Result<Output> {
    let store = &environment.store;
    let text = match cli.command {
        None => return cli.run.execute(cli.jobs, environment),
        Some(Command::Reproduce(arguments)) => return arguments.execute(environment),
        Some(Command::Plan(arguments)) => arguments.execute(environment),
        Some(Command::Data(arguments)) => arguments.execute(environment),
        Some(Command::Generate(arguments)) => arguments.execute(environment),
        Some(Command::Eval(arguments)) => arguments.execute(environment),
        Some(Command::Export(arguments)) => arguments.execute(environment),
        Some(Command::Merge { runs, out }) => {
            ops::set_threads(None);
            let folder = |name: &PathBuf| match name.is_file() {
                true => names::model(&name.to_string_lossy(), environment).map(|(folder, _)| folder.into()),
                false => results::best_run(&names::stored(name, environment)?),
            };
            let runs: Vec<PathBuf> = runs.iter().map(folder).collect::<Result<_>>()?;
            crate::run::merge(store, &runs, &out)
                .map(|()| format!("wrote the mean of {} models to {}\n", runs.len(), out.display()))
        }
        Some(Command::Compare(arguments)) => arguments.execute(environment),
        Some(Command::Table(arguments)) => arguments.execute(environment),
        Some(Command::Report { source }) => report(&names::stored(&source, environment)?, environment),
        Some(Command::List(arguments)) => arguments.execute(store),
        Some(Command::Clean(arguments)) => arguments.execute(environment),
        Some(Command::Bundle(arguments)) => arguments.execute(environment),
        Some(Command::Cache(arguments)) => arguments.execute(store),
        Some(Command::Doctor(arguments)) => return arguments.execute(store, environment.commit),
        Some(Command::Selftest(arguments)) => return arguments.execute(store, environment.commit),
        Some(Command::Trial { folder }) => job::trial(&folder, environment).map(|()| String::new()),
        Some(Command::Job { submission, task }) => {
            job::job(&submission, &task, environment).map(|()| String::new())
        }
        Some(Command::Schema) => Ok(recipe::json_schema()),
        Some(Command::New(arguments)) => arguments.execute(),
        Some(Command::Completions { shell }) => {
            let (shell, mut script) = (
                shell.or_else(clap_complete::Shell::from_env).unwrap_or(clap_complete::Shell::Bash),
                Vec::new(),
            );
            clap_complete::generate(shell, &mut Cli::command(), "runner", &mut script);
            Ok(String::from_utf8_lossy(&script).into())
        }
    };
    text.map(Output::from)
}
