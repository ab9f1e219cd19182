//! A run's lineage: which initial weights it began with. Only runs that share them can be merged.

use std::path::Path;

use serde_json::json;

use crate::error::Result;
use crate::io::hash;
use crate::models::Lineage;
use crate::recipe::{self, Overrides, Recipe};
use crate::results::{Lock, Summary};

/// The lineage of a run or an exported model. For a run that did not store one, it is derived from the lock.
pub fn of(folder: &Path) -> Result<Option<Lineage>> {
    let lock = match (Lineage::read(folder)?, Lock::read(folder)?) {
        (None, Some(lock)) => lock,
        (lineage, _) => return Ok(lineage.map(|own| own.with_config(serde_json::Value::Null))),
    };
    let layers = Summary::read(folder)?.map(|summary| summary.layers).unwrap_or_default();
    let recipe = Recipe::of_run(folder, &Overrides::default())?.0;
    let start = match &lock.from {
        Some(from) => {
            let checkpoint = recipe::absolute(&from.path, &folder.canonicalize().unwrap_or_default());
            let run = Path::new(&checkpoint).ancestors().nth(2).filter(|run| *run != folder);
            run.map(of).transpose()?.flatten().map_or(from.hash.clone(), |parent| parent.start)
        }
        None => {
            let files = ["model", "init"].map(|table| lock.models.get(table).map(|own| &own.files));
            let has_init = files[1].is_some();
            let random_init = recipe.model.random_init(recipe.seed, has_init);
            let warm = &recipe.model.warm;
            let renames = (!warm.init_rename.is_empty()).then_some(&warm.init_rename);
            hash::of_json(&json!([files, layers, random_init, warm.init_key, renames]))
        }
    };
    Ok(Some(Lineage::new(start, if recipe.prune.is_some() { layers } else { Vec::new() })))
}

/// Writes the lineage of the run in `folder` into its exported model.
pub fn carry(folder: &Path, export: &Path) -> Result<()> {
    of(folder)?.map_or(Ok(()), |lineage| lineage.write(export))
}
