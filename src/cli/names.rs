//! Resolving the run and model names that are given on the command line.

use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::chain::{Outcome, Parents};
use crate::error::{Error, FileContext, Result};
use crate::graph::{self, Environment, Plan};
use crate::recipe::launch::Slurm;
use crate::recipe::{Layered, Overrides, locate_source};
use crate::results::{self, MODEL, Standings, TRIALS};
use crate::run::{self, ExportOptions};
use crate::train::checkpoint::{self, CHECKPOINTS, Checkpoint};

/// The folder of a run or a sweep, given the folder itself, the start of its id, or its recipe.
pub fn stored(name: &Path, environment: &Environment) -> Result<PathBuf> {
    if !name.is_file() || name.extension().is_none_or(|end| end != "toml") {
        return Ok(results::find_by_id_prefix(name)?.unwrap_or(name.into()));
    }
    let layered = Layered::load(name, &Overrides { environment: true, ..Overrides::default() })?;
    let folder = Parents::new(environment, &|_, _| Ok(())).plan(&layered, environment)?.0.default_folder();
    if !folder.exists() {
        return Err(Error::input(format!(
            "{} has not run with its current settings and inputs",
            name.display()
        ))
        .hint("run it; or, if it ran with --set or --out, name its folder"));
    }
    Ok(folder)
}

/// For a sweep, the folders of the trials that have started, best first. For a run, its own folder.
pub fn runs_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let Some(sweep) = Standings::read(folder)? else { return Ok(vec![folder.into()]) };
    let trials = sweep.ranked_trials().into_iter().map(|entry| folder.join(TRIALS).join(&entry.id));
    Ok(trials.filter(|trial| results::is_run(trial)).collect())
}

/// Runs any parent recipes that `resolve` refers to, and then returns its result.
pub fn with_parents<T>(
    environment: &Environment,
    resolve: impl FnMut(&mut Parents) -> Result<T>,
) -> Result<T> {
    let check = |plan: &Plan, copies| {
        plan.recipe.launch.slurm().map_or_else(|| graph::check_memory(plan, copies), Slurm::check)
    };
    match Parents::complete(environment, &check, true, resolve)? {
        Outcome::Ready((resolved, _)) => Ok(resolved),
        Outcome::Queued(progress) => Err(Error::failed(progress)),
    }
}

/// Resolves a model name to an absolute folder or a hub id. A checkpoint, or a run with no `model/` yet, is
/// exported to a temporary folder, which is deleted when the returned `TempDir` is dropped.
pub fn model(name: &str, environment: &Environment) -> Result<(String, Option<TempDir>)> {
    let name = locate_source(name, &std::env::current_dir().reading(Path::new("the working folder"))?);
    let folder = results::find_by_id_prefix(name.as_ref())?.unwrap_or(name.clone().into());
    let (run, step) = match folder.parent().filter(|parent| parent.ends_with(CHECKPOINTS) && folder.is_dir())
    {
        Some(parent) => (parent.with_file_name(""), Some(Checkpoint::open(&folder)?.state.progress.step)),
        None => (folder, None),
    };
    if step.is_none() && (run.join(MODEL).exists() || checkpoint::steps(&run).is_empty()) {
        return Ok((with_parents(environment, |parents| parents.model(&name))?, None));
    }
    let scratch = tempfile::tempdir().writing(&std::env::temp_dir())?;
    let out = scratch.path().join("checkpoint");
    let step =
        run::export(&environment.store, &run, &ExportOptions { step, ..ExportOptions::default() }, &out)?;
    environment.store.monitor.note(format!("using the checkpoint at step {step} of {}", run.display()));
    Ok((out.to_string_lossy().into(), Some(scratch)))
}
