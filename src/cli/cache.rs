//! `runner cache`

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use indicatif::DecimalBytes;

use super::output::{age, table};
use crate::error::{Error, Result, suggest};
use crate::io::Store;
use crate::io::atomic::{self, FolderLock};
use crate::io::folder::{entries, name, size};
use crate::stages::Entry;

#[derive(Args)]
pub struct CacheArguments {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Delete cached stages, except those in use. A run recomputes any that it needs
    Clear {
        /// Delete only the stages whose names start with this, such as `tokenize` [default: all]
        #[arg(value_name = "STAGE")]
        stages: Vec<String>,
    },
}

pub fn stages(store: &Store) -> Vec<PathBuf> {
    let mut stages = entries(&store.stages());
    stages.retain(|stage| stage.is_dir() && Entry::is_key(&name(stage)));
    stages
}

/// Deletes a stage and returns the bytes freed, or `None` if it is in use.
pub fn remove_stage(store: &Store, stage: &Path) -> Result<Option<u64>> {
    let Some(_lease) = store.reclaim(stage) else {
        store.monitor.warn(format!("{} is in use, so it was not removed", name(stage)));
        return Ok(None);
    };
    let Some(_lock) = FolderLock::try_take(stage)? else {
        store.monitor.warn(format!("{} is being written, so it was not removed", name(stage)));
        return Ok(None);
    };
    let bytes = size(stage);
    atomic::remove_folder(stage).map(|()| Some(bytes))
}

impl CacheArguments {
    pub fn execute(self, store: &Store) -> Result<String> {
        let stages = stages(store);
        let Some(Action::Clear { stages: wanted }) = self.action else {
            let rows = stages
                .iter()
                .map(|stage| vec![name(stage), DecimalBytes(size(stage)).to_string(), age(stage)]);
            let (own, all) = (size(&store.stages()), size(&store.cache));
            let listing = if stages.is_empty() {
                String::new()
            } else {
                table(["stage", "size", "changed"].map(String::from), rows)
            };
            let totals = format!(
                "{} stages ({}), and {} of downloads, hashes and kernels",
                stages.len(),
                DecimalBytes(own),
                DecimalBytes(all.saturating_sub(own))
            );
            return Ok(format!("{listing}{}: {totals}\n", store.cache.display()));
        };
        if let Some(idle) =
            wanted.iter().find(|start| !stages.iter().any(|stage| name(stage).starts_with(*start)))
        {
            return Err(Error::input(format!("no stage's name begins with `{idle}`"))
                .hint(suggest(idle, stages.iter().map(|stage| name(stage)))));
        }
        let (mut count, mut freed) = (0, 0);
        for stage in stages
            .iter()
            .filter(|stage| wanted.is_empty() || wanted.iter().any(|start| name(stage).starts_with(start)))
        {
            if let Some(bytes) = remove_stage(store, stage)? {
                (count, freed) = (count + 1, freed + bytes);
            }
        }
        Ok(format!("removed {count} stages ({})\n", DecimalBytes(freed)))
    }
}
