//! The command line, and handing each command to its code.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use super::output::{Output, check_stdout};
use super::{
    bundle, cache, clean, compare, data, doctor, eval, export, generate, job, list, names, new, plan,
    reproduce, run, selftest, table, terminal,
};
use crate::distributed::Ranks;
use crate::error::{Error, Result, suggest};
use crate::graph::Environment;
use crate::io::Store;
use crate::results::{self, REPORT, Standings, State, TRIALS};
use crate::{ops, recipe, redact};

const EXAMPLES: &str = "\
Examples:
  runner new draft.toml                    Write a starter recipe
  runner plan draft.toml                   Check it, and estimate its memory and time
  runner draft.toml                        Train, evaluate and export to results/draft/ID
  runner draft.toml --set train.epochs=4   The same, with one key changed

Wherever a command takes a run or a sweep, the start of its id works too.
Use `runner COMMAND --help` for a command's options.";

const GENERATE_EXAMPLES: &str = "\
Examples:
  runner generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'Write a haiku'
  runner generate MODEL --draft results/NAME/ID --prompts prompts.txt --json";

const EVAL_EXAMPLES: &str = "\
Examples:
  runner eval MODEL --draft results/NAME/ID --draft ngram --prompts prompts.txt --draft-tokens 2,4
  runner eval --server http://127.0.0.1:8080 --baseline http://127.0.0.1:8081 --prompts prompts.txt";

const EXPORT_EXAMPLES: &str = "\
Examples:
  runner export results/NAME/ID --step 200 --dtype bf16 --out my-model
  runner export results/NAME/ID --format gguf --dtype q8_0 --out my-model.gguf";

const LIST_EXAMPLES: &str = "\
Examples:
  runner list --sort eval.loss
  runner list --where status=finished --where 'optimizer.adamw.lr>=1e-3'";

/// Train and evaluate speculative-decoding drafts and small language models from a TOML recipe.
///
/// `runner RECIPE` starts a run or a sweep. Repeat the command to resume an interrupted run, or to print
/// the summary of a finished one.
#[derive(Parser)]
#[command(name = "runner", version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(arg_required_else_help = true, after_help = EXAMPLES)]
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
    /// Write a commented starter recipe, or the example recipes
    New(new::NewArguments),
    /// Check a recipe, show what it will do, and estimate its memory, disk and time. Downloads no weights
    Plan(plan::PlanArguments),
    /// Prepare a recipe's training data, and show samples with the tokens that count in the loss marked
    Data(data::DataArguments),
    /// Generate text with a model, optionally with a draft for speculative decoding
    #[command(after_help = GENERATE_EXAMPLES)]
    Generate(generate::GenerateArguments),
    /// Measure drafts' acceptance length and speed-up, locally or in a running server. Needs no recipe
    #[command(after_help = EVAL_EXAMPLES)]
    Eval(eval::EvalArguments),
    /// Train a run again, and check its metrics against the recorded or expected ones
    Reproduce(reproduce::ReproduceArguments),
    /// Export a checkpoint as a Hugging Face folder, a GGUF file for llama.cpp, or a PEFT adapter
    #[command(after_help = EXPORT_EXAMPLES)]
    Export(export::ExportArguments),
    /// Average the weights of runs that began from the same initial weights
    Merge {
        /// Runs, sweeps (for their best trial), recipes or model folders
        #[arg(value_name = "RUN", required = true)]
        runs: Vec<PathBuf>,
        /// The folder to write the merged model to. It must be new or empty
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Compare runs side by side: the settings that differ, and their metrics
    Compare(compare::CompareArguments),
    /// Print a table of metrics averaged over seeds, as text, Markdown, CSV, LaTeX or JSON
    Table(table::TableArguments),
    /// Regenerate the HTML report of a run or a sweep, even one in progress
    Report {
        /// A run or a sweep: its folder, the start of its id, or its recipe
        #[arg(value_name = "RUN_OR_SWEEP")]
        source: PathBuf,
    },
    /// List, filter and sort the runs and sweeps in a folder
    #[command(after_help = LIST_EXAMPLES)]
    List(list::ListArguments),
    /// List the checkpoints and cached stages that are no longer needed; delete them with --yes
    Clean(clean::CleanArguments),
    /// Pack a run's records and local inputs into one folder, to `reproduce` it on another machine
    Bundle(bundle::BundleArguments),
    /// Show or clear the cached stages: tokenized data, the target's answers and hidden states, etc.
    Cache(cache::CacheArguments),
    /// Show the devices and the cache, and check every kernel against its reference implementation
    Doctor(doctor::DoctorArguments),
    /// Test and benchmark a device, from kernels to whole runs, and write a report. Needs no network
    Selftest(selftest::SelftestArguments),
    /// Internal: run one trial of a sweep, whose settings come on stdin
    #[command(hide = true)]
    Trial { folder: PathBuf },
    /// Internal: run one job of a Slurm submission
    #[command(hide = true)]
    Job { submission: PathBuf, task: String },
    /// Print the JSON Schema of recipes, which describes every key
    Schema,
    /// Print a shell's completion script
    Completions {
        /// The shell [default: from $SHELL, or bash]
        shell: Option<clap_complete::Shell>,
    },
}

/// An error if the first argument is neither a command nor a file, and looks like a misspelt command.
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
    let joined = ops::check_simd_variable().and_then(|()| terminal::monitor()).and_then(join);
    let ranks = joined.as_ref().map_or_else(|_| Ranks::single(), |(ranks, _)| ranks.clone());
    let outcome = joined.and_then(|(ranks, monitor)| {
        dispatch(cli, &Environment::new(Store::from_env(monitor), ranks, commit))
    });
    let outcome = outcome
        .map(|own| if is_verbatim { own } else { Output { text: redact::printable(&own.text), ..own } });
    let printed = outcome.and_then(|Output { text, ending }| {
        check_stdout(std::io::stdout().write_all(text.as_bytes()))?;
        Ok(ending)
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

fn merge(runs: &[PathBuf], out: &Path, environment: &Environment) -> Result<String> {
    ops::set_threads(None);
    let folder = |name: &PathBuf| {
        if name.is_file() {
            names::model(&name.to_string_lossy(), environment).map(|(folder, _)| folder.into())
        } else {
            results::best_run(&names::stored(name, environment)?)
        }
    };
    let runs: Vec<PathBuf> = runs.iter().map(folder).collect::<Result<_>>()?;
    crate::run::merge(&environment.store, &runs, out)?;
    Ok(format!("wrote the mean of {} models to {}\n", runs.len(), out.display()))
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
        Some(Command::Merge { runs, out }) => merge(&runs, &out, environment),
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
            let shell = shell.or_else(clap_complete::Shell::from_env).unwrap_or(clap_complete::Shell::Bash);
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "runner", &mut script);
            Ok(String::from_utf8_lossy(&script).into())
        }
    };
    text.map(Output::from)
}
