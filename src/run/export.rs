//! Model folders from runs: a kept checkpoint, or the mean of several. They need the runs' sources, but not their data.

use std::path::{Path, PathBuf};

use candle_core::DType;

use super::record::pin;
use crate::error::{Error, FileContext, Result};
use crate::export::{self, Card, huggingface};
use crate::graph::Models;
use crate::io::{Source, Store, atomic};
use crate::models::BuildOptions;
use crate::ops::Backend;
use crate::recipe::{Overrides, Recipe};
use crate::results::{Lock, MODEL, Summary, TOKENIZER, code, not_a_run};
use crate::train::checkpoint::{self, BEST, CHECKPOINTS, Checkpoint, Origin};

/// Without `step`, the best checkpoint if the run keeps one, and else the newest. Returns its step.
pub fn export(
    store: &Store,
    run: &Path,
    step: Option<u64>,
    averaged: bool,
    dtype: Option<DType>,
    out: &Path,
) -> Result<u64> {
    let lock = Lock::read(run)?.ok_or_else(|| not_a_run(run, "run folder"))?;
    let out = &vacant(out)?;
    let checkpoint = find(run, step)?;
    let (mut recipe, origins) = Recipe::of_run(run, &Overrides::default())?;
    pin(&mut recipe, &lock);
    let kept = run.join(TOKENIZER).canonicalize().ok();
    let tokenizer =
        kept.map(|folder| Source::tokenizer(store, &folder.to_string_lossy(), None)).transpose()?;
    let models = Models::open(&recipe, store, tokenizer).map_err(|error| origins.locate(error))?;

    let stored = &checkpoint.state.origin;
    checkpoint.check_fit(
        &Origin { source: models.model.frozen_origin(), ..stored.clone() },
        &models.model.trained,
    )?;
    let model = models.model.build(BuildOptions {
        vocabulary: stored.vocabulary.as_ref(),
        ..BuildOptions::frozen(&Backend::CPU, &stored.layers)
    })?;
    checkpoint.restore_weights(&model.params(), averaged)?;
    let step = checkpoint.state.progress.step;
    let measured = Summary::read(run)?
        .filter(|summary| summary.exported_step == Some(step) && !averaged && dtype.is_none());
    atomic::write_folder(out, |folder| {
        huggingface::write(&*model, folder, dtype)?;
        Card {
            name: recipe.name(),
            model: &models.model,
            target: models.target.as_deref(),
            step,
            summary: measured.as_ref(),
        }
        .write(folder)
    })?;
    Ok(step)
}

/// A run stands for its `model/`, or while it has none for the checkpoint that `export` takes.
pub fn merge(store: &Store, runs: &[PathBuf], out: &Path) -> Result<()> {
    atomic::write_folder(&vacant(out)?, |folder| {
        let (scratch, mut models) = (tempfile::tempdir_in(folder).writing(folder)?, Vec::new());
        for (index, run) in runs.iter().enumerate() {
            let mut model = if run.join(MODEL).exists() { run.join(MODEL) } else { run.clone() };
            if !model.join("config.json").exists() {
                model = scratch.path().join(index.to_string());
                let step = export(store, run, None, false, None, &model)?;
                store
                    .monitor
                    .note(format!("{} has not finished, so its step {step} is taken", run.display()));
            }
            models.push((run.display().to_string(), Source::folder(store, &model)?));
        }
        export::merge(&models, folder)?;
        let names: String = models.iter().map(|(name, _)| format!("- {}\n", code(name))).collect();
        atomic::write(
            &folder.join("README.md"),
            format!("# A merged model\n\nThe mean of the weights of:\n\n{names}"),
        )
    })
}

fn vacant(out: &Path) -> Result<PathBuf> {
    if out.is_file() || out.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::input(format!("{} exists and is not an empty folder", out.display()))
            .hint("choose another --out"));
    }
    // An existing folder is replaced, which must not be done to a link to it or to `.`.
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
                .hint(format!("it has the steps {kept:?}")))
        }
    }
}
