//! Which runs use which stages. One cache serves many projects, so the records are kept in the cache.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::io::{Store, folder, hash, text};

/// A run that uses a stage.
#[derive(Serialize, Deserialize)]
pub struct User {
    pub id: String,
    pub folder: PathBuf,
    /// A run gets its folder only once its stages are done.
    pub has_folder: bool,
}

fn folder_of(store: &Store, stage: &str) -> PathBuf {
    store.cache.join("users-v1").join(stage)
}

impl User {
    /// Records that a run uses the stages that this process has planned. Write errors are ignored, since a read-only
    /// cache is never cleaned.
    pub fn register(store: &Store, id: &str, folder: &Path, has_folder: bool) {
        let user =
            Self { id: id.into(), folder: std::path::absolute(folder).unwrap_or_default(), has_folder };
        let name = hash::of_json(&user.folder.to_string_lossy().into());
        for records in store.planned_stages().iter().map(|stage| folder_of(store, stage)) {
            _ = fs::create_dir_all(&records).and_then(|()| {
                fs::write(records.join(&name[..24]), serde_json::to_vec(&user).unwrap_or_default())
            });
        }
    }

    pub fn of(store: &Store, stage: &str) -> Vec<Self> {
        folder::entries(&folder_of(store, stage))
            .iter()
            .filter_map(|file| text::read_json(file).ok())
            .collect()
    }

    /// Removes the records of a stage that has been deleted.
    pub fn forget(store: &Store, stage: &str) {
        _ = fs::remove_dir_all(folder_of(store, stage));
    }
}
