//! Which weights a run began with.

use std::path::Path;

use serde_json::json;

use crate::error::Result;
use crate::io::hash;
use crate::models::Lineage;
use crate::recipe::{self, Overrides, Recipe};
use crate::results::{Lock, Summary};

/// That of a run or of an export, unless it has none. A run that kept no record of it still has its lock.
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
            let model = json!(recipe.model);
            let files = ["model", "init"].map(|table| lock.models.get(table).map(|own| &own.files));
            let has_init = files[1].is_some();
            let is_whole = model["kind"] == "pretrained" || has_init && model["init_mismatch"] == "error";
            let drawn = (!is_whole).then(|| {
                json!([
                    recipe.seed,
                    model["initializer_range"],
                    model["embedding_std"],
                    model["head_from_target"]
                ])
            });
            hash::of_json(&json!([files, layers, drawn, model["init_key"], model["init_rename"]]))
        }
    };
    Ok(Some(Lineage::new(start, if recipe.prune.is_some() { layers } else { Vec::new() })))
}

/// Gives an export of the run in `folder` its lineage.
pub fn carry(folder: &Path, export: &Path) -> Result<()> {
    of(folder)?.map_or(Ok(()), |lineage| lineage.write(export))
}
