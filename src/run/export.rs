//! Exporting a run's checkpoint, or the mean of several runs, as a model folder. This needs the runs' source
//! models, but not their data.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::DType;

use super::lineage;
use super::record::pin;
use crate::error::{Error, FileContext, Result};
use crate::export::{self, Card, Named, huggingface, peft};
use crate::graph::Models;
use crate::io::{Source, Store, atomic};
use crate::models::{BaseModel, BuildOptions};
use crate::ops::Backend;
use crate::recipe::{Overrides, Recipe};
use crate::results::{Lock, MODEL, Summary, TOKENIZER, code, not_a_run};
use crate::train::checkpoint::{self, BEST, CHECKPOINTS, Checkpoint, Origin};

/// A live run may replace its checkpoint while it is being read, and then the newer one is taken.
const MAX_TRIES: usize = 200;

#[derive(Default)]
pub struct ExportOptions {
    /// By default the best checkpoint if the run keeps one, and else the newest.
    pub step: Option<u64>,
    pub averaged: bool,
    /// Whether only its LoRA adapter is written.
    pub adapter: bool,
    pub dtype: Option<DType>,
    /// For sources that have moved.
    pub overrides: Overrides,
}

/// Calls `read` on a checkpoint, and retries if the running process replaced it meanwhile.
fn read_checkpoint<T>(run: &Path, step: Option<u64>, read: impl Fn(&Checkpoint) -> Result<T>) -> Result<T> {
    let best = run.join(CHECKPOINTS).join(BEST);
    let state = || (checkpoint::steps(run), best.metadata().and_then(|best| best.modified()).ok());
    for _ in 1..MAX_TRIES {
        let before = state();
        match find(run, step).map(|found| (read(&found), found.is_current())) {
            Ok((outcome, true)) => return outcome,
            Err(error) if state() == before => return Err(error),
            _ => {}
        }
    }
    Err(Error::failed(format!("{} replaces its checkpoints faster than they can be read", run.display()))
        .hint("export it once it has stopped"))
}

/// Returns the step of the checkpoint that it exported.
pub fn export(store: &Store, run: &Path, options: &ExportOptions, out: &Path) -> Result<u64> {
    let &ExportOptions { step, averaged, dtype, .. } = options;
    let lock = Lock::read(run)?.ok_or_else(|| not_a_run(run, "run folder"))?;
    let out = &vacant(out)?;
    let stored = &read_checkpoint(run, step, |checkpoint| Ok(checkpoint.state.origin.clone()))?;
    let (mut recipe, origins) = Recipe::of_run(run, &options.overrides)?;
    pin(&mut recipe, &[lock]);
    let kept = run.join(TOKENIZER).canonicalize().ok();
    let tokenizer =
        kept.map(|folder| Source::tokenizer(store, &folder.to_string_lossy(), None)).transpose()?;
    let models = Models::open(&recipe, store, tokenizer).map_err(|error| origins.locate(error))?;

    let origin = Origin { source: models.model.frozen_origin(), ..stored.clone() };
    read_checkpoint(run, step, |checkpoint| checkpoint.check_compatible(&origin, &models.model.trained))?;
    let model = models.model.build(BuildOptions {
        vocabulary: stored.vocabulary.as_ref(),
        ..BuildOptions::frozen(&Backend::CPU, &stored.layers)
    })?;
    let step = read_checkpoint(run, step, |checkpoint| {
        checkpoint.restore_weights(&model.params(), averaged).map(|()| checkpoint.state.progress.step)
    })?;
    let measured = Summary::read(run)?
        .filter(|summary| summary.exported_step == Some(step) && !averaged && dtype.is_none());
    let apply_format =
        |folder: &Path| models.trained_format(&recipe)?.apply(store, folder, &models.model.spec.config());
    atomic::write_folder(out, |folder| {
        if options.adapter {
            return peft::write(&*model, folder, out).and_then(|()| apply_format(folder));
        }
        huggingface::write(&*model, folder, dtype)?;
        apply_format(folder)?;
        lineage::carry(run, folder)?;
        Card {
            name: recipe.name(),
            model: &models.model,
            target: models.target.as_ref(),
            step,
            summary: measured.as_ref(),
        }
        .write(folder)
    })?;
    Ok(step)
}

/// The target that a run was trained for, if it has one.
pub fn target_of(store: &Store, run: &Path, overrides: &Overrides) -> Result<Option<Arc<BaseModel>>> {
    let lock = Lock::read(run)?.ok_or_else(|| not_a_run(run, "run folder"))?;
    let (mut recipe, origins) = Recipe::of_run(run, overrides)?;
    pin(&mut recipe, &[lock]);
    let target = recipe.target.map(|target| target.open(store)).transpose();
    target.map_err(|error| origins.locate(error.key("target.source")))
}

/// Averages the runs' `model/` folders. A run that has none contributes the checkpoint that `export` would
/// choose.
pub fn merge(store: &Store, runs: &[PathBuf], out: &Path) -> Result<()> {
    atomic::write_folder(&vacant(out)?, |folder| {
        let (scratch, mut models) = (tempfile::tempdir_in(folder).writing(folder)?, Vec::new());
        for (index, run) in runs.iter().enumerate() {
            let mut model = if run.join(MODEL).exists() { run.join(MODEL) } else { run.clone() };
            if !model.join("config.json").exists() {
                model = scratch.path().join(index.to_string());
                let step = export(store, run, &ExportOptions::default(), &model)?;
                store.monitor.note(format!(
                    "{} has no model/ folder, so its checkpoint at step {step} is used",
                    run.display()
                ));
            }
            let around = model.ends_with(MODEL).then(|| model.join(".."));
            let lineage = lineage::of(&model)?
                .map_or_else(|| around.map_or(Ok(None), |run| lineage::of(&run)), |own| Ok(Some(own)))?;
            models.push(Named {
                name: run.display().to_string(),
                source: Source::folder(store, &model)?,
                lineage,
            });
        }
        export::merge(&models, folder)?;
        let names: String = runs.iter().map(|run| format!("- {}\n", code(&shareable_name(run)))).collect();
        atomic::write(
            &folder.join("README.md"),
            format!("# A merged model\n\nThe mean of the weights of:\n\n{names}"),
        )
    })
}

/// A run's name and id, or else a folder's own name.
fn shareable_name(folder: &Path) -> String {
    let folder = folder.canonicalize().unwrap_or(folder.into());
    let run = if folder.ends_with(MODEL) { folder.parent().unwrap_or(&folder) } else { &folder };
    match Summary::read(run) {
        Ok(Some(summary)) => format!("{} ({})", summary.name, summary.id),
        _ => folder.file_name().unwrap_or_default().to_string_lossy().into(),
    }
}

/// The path to write a new folder at. Fails if it is a file or a folder that is not empty.
pub fn vacant(out: &Path) -> Result<PathBuf> {
    if out.is_file() || out.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::input(format!("{} exists and is not an empty folder", out.display()))
            .hint("choose another --out"));
    }
    // Writing replaces the folder, so symlinks and `.` are resolved first.
    Ok(out.canonicalize().unwrap_or(out.into()))
}

fn find(run: &Path, step: Option<u64>) -> Result<Checkpoint> {
    let (best, mut kept) = (run.join(CHECKPOINTS).join(BEST), checkpoint::steps(run));
    if let Some(step) = step.filter(|step| kept.contains(step)) {
        return Checkpoint::open(&checkpoint::step_folder(run, step));
    }
    let found = Checkpoint::open(if best.exists() { &best } else { run })?;
    match step.filter(|&step| step != found.state.progress.step) {
        None => Ok(found),
        Some(step) => {
            kept.reverse();
            Err(Error::input(format!("{} has no checkpoint of step {step}", run.display()))
                .hint(format!("it has checkpoints of the steps {kept:?}")))
        }
    }
}
