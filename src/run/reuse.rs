//! No run is trained twice: one that has finished anywhere under `results/` is copied to where it is wanted.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use rayon::prelude::*;

use super::pipeline::finished;
use super::record;
use crate::error::{FileContext, Result};
use crate::eval::{tasks, texts};
use crate::export::{Card, peft};
use crate::graph::{Estimate, Plan};
use crate::io::atomic::{self, FolderLock};
use crate::io::folder::{entries, name};
use crate::io::{ADAPTER_CONFIG, Source, Store};
use crate::models::{self, Lineage};
use crate::recipe::Recipe;
use crate::results::{
    self, ADAPTER, AVERAGED_ADAPTER, AVERAGED_MODEL, Lock, MODEL, PAUSES, REPORT, RESULTS, RunFolder,
    SplitRecord, Status, Summary,
};
use crate::train::checkpoint::{self, CHECKPOINTS};
use crate::train::{log, tensorboard};

/// How far a run has come.
pub enum Progress {
    Finished,
    /// Finished in another folder. With `needs_export`, that has only the last checkpoint and no usable
    /// `model/`.
    Elsewhere {
        folder: PathBuf,
        needs_export: bool,
    },
    Steps(u64),
}

impl Progress {
    pub fn is_finished(&self) -> bool {
        matches!(self, Self::Finished | Self::Elsewhere { needs_export: false, .. })
    }

    pub fn left_of(&self, whole: &Estimate) -> Estimate {
        match self {
            _ if self.is_finished() => Estimate::nothing(),
            Self::Steps(done) => whole.after(*done),
            _ => whole.after(u64::MAX),
        }
    }
}

/// The finished runs under `results/`, by id. The default is empty, so that nothing is reused.
#[derive(Default)]
pub struct FinishedRuns(HashMap<String, Vec<(PathBuf, Summary)>>);

fn has_model(run: &Path, summary: &Summary, recipe: &Recipe, store: &Store) -> bool {
    let hash = Source::folder(store, &run.join(MODEL)).and_then(|model| models::weights_hash(&model));
    hash.is_ok_and(|hash| Some(hash) == summary.weights_sha256)
        && (recipe.train.ema.is_none() || run.join(AVERAGED_MODEL).exists())
}

/// Weights are never changed in place, so two runs share them as hard links where the file system has those.
fn copy_inside(from: &Path, to: &Path) -> Result<()> {
    for file in entries(from).iter().filter(|file| !name(file).starts_with('.')) {
        let new = to.join(name(file));
        if file.is_dir() {
            fs::create_dir(&new).writing(&new)?;
            copy_inside(file, &new)?;
        } else if !name(file).ends_with(".safetensors") || fs::hard_link(file, &new).is_err() {
            atomic::copy(file, &new)?;
        }
    }
    Ok(())
}

impl FinishedRuns {
    pub fn find() -> Self {
        let read = results::find_all(RESULTS.as_ref(), true).into_par_iter().filter_map(|folder| {
            let summary = Summary::read(&folder).ok()?.filter(|own| own.status == Status::Finished)?;
            Some((summary.id.clone(), (folder, summary)))
        });
        Self(read.collect::<Vec<_>>().into_iter().into_group_map())
    }

    /// The progress of the run with this id and recipe, whose own folder is `folder`.
    pub fn progress(&self, id: &str, recipe: &Recipe, folder: &Path, store: &Store) -> Progress {
        let own = RunFolder::finished(folder, id);
        if let Ok(Some(summary)) = &own
            && !(summary.without_model && recipe.export.model)
        {
            return Progress::Finished;
        }
        // A folder with only the records of a run, such as a bundle, has no report or TensorBoard events, and
        // cannot be reused.
        let others = self.0.get(id).into_iter().flatten().filter(|(run, _)| {
            [log::FILE, REPORT, tensorboard::FOLDER].iter().all(|name| run.join(name).exists())
                && Lock::read(run).ok().flatten().is_some_and(|lock| lock.id == id)
                && run.canonicalize().ok() != folder.canonicalize().ok()
        });
        let usable = others.filter_map(|(run, summary)| {
            let needs_export = recipe.export.model && !has_model(run, summary, recipe, store);
            (!needs_export || checkpoint::steps(run).first() == Some(&summary.steps))
                .then_some((needs_export, run))
        });
        match usable.min() {
            Some((needs_export, run)) => Progress::Elsewhere { folder: run.clone(), needs_export },
            None => Progress::Steps(
                own.ok().and_then(|_| checkpoint::steps(folder).first().copied()).unwrap_or(0),
            ),
        }
    }

    /// Copies the plan's run into `folder`, if it has finished elsewhere and no process is using `folder`.
    pub fn reuse(&self, plan: &Plan, folder: &Path) -> Result<()> {
        let Plan { id, recipe, models, environment, .. } = plan;
        finished(plan, folder)?;
        let Progress::Elsewhere { folder: donor, needs_export } =
            self.progress(id, recipe, folder, &environment.store)
        else {
            return Ok(());
        };
        let Some(summary) = Summary::read(&donor)?.filter(|_| !FolderLock::is_held(folder)) else {
            return Ok(());
        };
        let claimed = RunFolder::claim(folder)?;
        record::write(plan, &claimed, Lock::read(&donor)?)?;
        let with_model = recipe.export.model && !needs_export;
        // The log is copied before the checkpoints, which refer to its lines.
        let files = [log::FILE, Lineage::FILE].into_iter().chain(SplitRecord::FILES);
        for name in files.filter(|name| donor.join(name).exists()) {
            atomic::copy(&donor.join(name), &folder.join(name))?;
        }
        // Checkpoints that are already here stay, since other runs may have started from them.
        let exports = [MODEL, AVERAGED_MODEL].into_iter().filter(|_| with_model);
        let whole = exports
            .chain([ADAPTER, AVERAGED_ADAPTER, tensorboard::FOLDER, tasks::FOLDER, texts::FOLDER])
            .map(|name| donor.join(name))
            .filter(|own| own.exists());
        for own in whole.chain([CHECKPOINTS, PAUSES].iter().flat_map(|name| entries(&donor.join(name)))) {
            if let Some(inside) =
                own.strip_prefix(&donor).ok().filter(|_| own.is_dir() && !name(&own).starts_with('.'))
            {
                let destination = folder.join(inside);
                atomic::write_folder(&destination, |new| {
                    copy_inside(&own, new)?;
                    match models.model.spec.base().filter(|_| new.join(ADAPTER_CONFIG).exists()) {
                        Some(base) => peft::rename_base(&base.files.source, new, &destination),
                        None => Ok(()),
                    }
                })?;
            }
        }
        let summary = Summary { name: recipe.name().into(), without_model: !with_model, ..summary };
        if with_model {
            let (target, step) = (models.target.as_ref(), summary.exported_step.unwrap_or(0));
            Card { name: recipe.name(), model: &models.model, target, step, summary: Some(&summary) }
                .write(&folder.join(MODEL))?;
        }
        environment
            .store
            .monitor
            .note(format!("reusing {}, where {id} has already finished", donor.display()));
        record::publish(plan, &summary, folder)
    }
}
