//! Writing down what a run reads (`lock.json`, `recipe.toml`, and a tokenizer that only the run has), and how it went.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::{FileContext, Result};
use crate::export::huggingface::carry_files;
use crate::graph::{Input, Plan};
use crate::io::{Source, atomic};
use crate::recipe::{Recipe, relative};
use crate::results::report::{self, Part};
use crate::results::{
    Location, Lock, LockedFile, LockedModel, RECIPE, RunFolder, Setup, Summary, TOKENIZER, stored_name,
};

/// Holds the recipe's hub sources to the revisions that a run recorded.
pub fn pin(recipe: &mut Recipe, lock: &Lock) {
    let revision = |table: &str, source: &str| {
        lock.models.get(table).filter(|model| model.source == source).and_then(|model| model.revision.clone())
    };
    if let Some(target) = &mut recipe.target {
        target.revision = revision("target", &target.source.0);
    }
    recipe.model.pin(|source| revision("init", source).or(revision("model", source)));
    recipe.data.kind.pin(|source| revision("tokenizer", source));
    for entry in &mut recipe.data.mix {
        entry.data.kind.pin(|source| revision("tokenizer", source));
    }
}

/// Its paths start at the folder `here`.
pub fn lock(plan: &Plan, here: &Path) -> Lock {
    let file = |name: &str, hash: &str| LockedFile { path: relative(name, here), hash: hash.into() };
    let locked = |source: &Source, files: &BTreeMap<String, String>| LockedModel {
        source: if std::path::absolute(&plan.environment.store.cache)
            .is_ok_and(|cache| Path::new(&source.name).starts_with(cache))
        {
            "the cache".into()
        } else {
            relative(&source.name, here)
        },
        revision: source.commit().map(String::from),
        files: files.clone(),
    };
    let own = Some(plan.models.model.spec.files()).filter(|files| !files.is_from_scratch());
    let sources = [("target", plan.models.target.as_ref().map(|target| &target.files)), ("model", own)];
    let models = sources
        .into_iter()
        .filter_map(|(table, found)| found.map(|found| (table.into(), locked(&found.source, &found.hashes))));
    let tokenizer =
        plan.models.tokenizer.iter().map(|(source, hashes)| ("tokenizer".into(), locked(source, hashes)));
    let warm = plan.models.model.warm.iter().map(|warm| ("init".into(), locked(&warm.source, &warm.hashes)));
    let mut data: BTreeMap<String, Vec<LockedFile>> = BTreeMap::new();
    for Input { table, files, chat_template, .. } in plan.inputs() {
        let own = files.iter().chain(chat_template).map(|own| file(&own.name, &own.hash));
        data.entry(if table == "eval" { "eval" } else { "data" }.into()).or_default().extend(own);
    }
    Lock {
        format: plan.recipe.stored_format().unwrap_or(Lock::FORMAT),
        id: plan.id.clone(),
        setup: Setup {
            version: env!("CARGO_PKG_VERSION").into(),
            commit: plan.environment.commit.map(String::from),
            device: plan.backend.device_kind().into(),
            architecture: std::env::consts::ARCH.into(),
            instructions: Some(crate::ops::instructions()),
            threads: rayon::current_num_threads(),
            batch_size: plan.recipe.train.batch_size,
            ranks: plan.world_size,
        },
        models: models.chain(warm).chain(tokenizer).collect(),
        data,
        revisions: plan.revisions(),
        resolved: plan.resolved(),
        from: plan.from.as_ref().map(|from| file(&from.path.to_string_lossy(), &from.checksum)),
    }
}

/// The summary comes last, since it marks the run as finished.
pub fn publish(plan: &Plan, summary: &Summary, folder: &Path) -> Result<()> {
    let parts = plan.nodes().iter().map(|node| Part {
        phase: stored_name(&node.phase),
        name: node.name.clone(),
        detail: node.detail.clone(),
        reads: node.needs.iter().map(|edge| edge.from.clone()).collect(),
        gives: node.gives.iter().map(ToString::to_string).collect(),
    });
    report::write_run(
        folder,
        summary,
        &Vec::from_iter(parts),
        &plan.recipe.stored_in(folder, Some(&plan.resolved()))?,
    )?;
    summary.write(folder)
}

pub fn write(plan: &Plan, folder: &RunFolder) -> Result<()> {
    let here = folder.path.canonicalize().writing(&folder.path)?;
    let lock = lock(plan, &here);
    let changes = Lock::read(&here)?.map(|earlier| lock.setup.changes(&earlier.setup)).unwrap_or_default();
    if !changes.is_empty() {
        plan.environment.store.monitor.warn(format!(
            "the last bits may differ from an unbroken run's, since {}",
            changes.join(", and ")
        ));
    }
    // The lock comes first, since it marks the folder as this run's.
    lock.write(&here)?;
    atomic::write(&here.join(RECIPE), plan.recipe.stored_in(&here, Some(&lock.resolved))?)?;
    Location::write(&here)?;
    // `runner export` reads no data, which is where a model from scratch gets its tokenizer.
    let files = plan.models.model.spec.files();
    if files.is_from_scratch() && plan.models.tokenizer.is_some() {
        carry_files(&files.source, &here.join(TOKENIZER))?;
    }
    Ok(())
}
