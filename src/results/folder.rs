//! A run's folder: what is in it, and who may write there.

use std::path::{Path, PathBuf};

use super::lock::Lock;
use super::standings::{REPORT, Standings};
use super::summary::{self, Status, Summary};
use super::{split, verdict};
use crate::error::{Error, Result};
use crate::io::atomic::{self, FolderLock};
use crate::models::Lineage;
use crate::train::checkpoint::CHECKPOINTS;
use crate::train::{log, tensorboard};

pub const RECIPE: &str = "recipe.toml";
pub const MODEL: &str = "model";
pub const AVERAGED_MODEL: &str = "model-ema";
pub const ADAPTER: &str = "adapter";
pub const AVERAGED_ADAPTER: &str = "adapter-ema";
pub const TOKENIZER: &str = "tokenizer";

/// The error for a folder that should hold a run.
pub fn not_a_run(folder: &Path, kind: &str) -> Error {
    let hint = if Standings::is_in(folder) {
        "this is a sweep; name one of its trials, as trials/ID"
    } else if folder.exists() {
        "name a folder with a recipe.toml and a lock.json, such as results/NAME/ID; `runner list` shows them"
    } else {
        "there is no such folder, and no id under results/ starts with that; `runner list` shows all runs"
    };
    Error::input(format!("{} is not a {kind}", folder.display())).hint(hint)
}

/// A run folder that this process alone may write.
pub struct RunFolder {
    pub path: PathBuf,
    _lock: FolderLock,
}

impl RunFolder {
    /// The run's summary, if it has finished here. Fails if the folder holds something else.
    pub fn finished(path: &Path, id: &str) -> Result<Option<Summary>> {
        let elsewhere = "choose another folder with --out, or move this one away";
        atomic::refresh(path);
        match Lock::read(path)? {
            Some(lock) if lock.id == id => {
                Ok(Summary::read(path)?.filter(|summary| summary.status == Status::Finished))
            }
            Some(lock) => Err(Error::input(format!(
                "{} holds a different run: {}, not {id}",
                path.display(),
                lock.id
            ))
            .hint(format!(
                "the recipe or its inputs have changed; {elsewhere}; to continue from its weights, use --from"
            ))),
            None if Standings::is_in(path) => {
                Err(Error::input(format!("{} holds a sweep", path.display())).hint(elsewhere))
            }
            None if path.is_file() => {
                Err(Error::input(format!("{} is a file", path.display())).hint(elsewhere))
            }
            None => {
                let written = [
                    RECIPE,
                    MODEL,
                    AVERAGED_MODEL,
                    TOKENIZER,
                    CHECKPOINTS,
                    log::FILE,
                    summary::JSON,
                    summary::MARKDOWN,
                    REPORT,
                    tensorboard::FOLDER,
                    verdict::FILE,
                    summary::PAUSES,
                    split::JSON,
                    split::TRAINED,
                    Lineage::FILE,
                ];
                written.into_iter().find(|name| path.join(name).exists()).map_or(Ok(None), |name| {
                    Err(Error::input(format!(
                        "{} is not a run folder, and a run would overwrite its {name}",
                        path.display()
                    ))
                    .hint(elsewhere))
                })
            }
        }
    }

    /// Locks the folder, and removes the temporary files of interrupted writes.
    pub fn claim(path: &Path) -> Result<Self> {
        let lock = FolderLock::take(path)?;
        atomic::sweep(path);
        atomic::sweep(&path.join(CHECKPOINTS));
        Ok(Self { path: path.into(), _lock: lock })
    }
}
