//! Writing a run's records: `lock.json`, `recipe.toml`, a tokenizer that only the run has, the summary and
//! the report.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::{FileContext, Result};
use crate::export::huggingface::copy_side_files;
use crate::graph::{self, Environment, Input, Plan};
use crate::io::text::read_text;
use crate::io::{Source, atomic};
use crate::models::StatesMode;
use crate::recipe::{Overrides, Recipe, relative};
use crate::results::report::{self, Part};
use crate::results::{
    Location, Lock, LockedFile, LockedModel, LockedParent, RECIPE, RunFolder, Setup, Status, Summary,
    TOKENIZER, exporter_of, lost_export, not_a_run, steps_taken, stored_name,
};
use crate::stages::User;
use crate::train::{checkpoint, log};

/// Pins the recipe's hub sources to the revisions in `locks`, and finds parents that have moved by their ids.
pub fn pin(recipe: &mut Recipe, locks: &[Lock]) {
    let revision = |table: &str, source: &str| {
        let mut recorded = locks.iter().filter_map(|lock| lock.models.get(table));
        recorded.find(|model| model.source == source).and_then(|model| model.revision.clone())
    };
    for (_, name) in recipe.models_mut() {
        if let Some(copy) = lost_export(name.as_ref(), locks) {
            *name = copy.to_string_lossy().into();
        }
    }
    if let Some(target) = &mut recipe.target {
        target.revision = revision("target", &target.source.0);
    }
    recipe.model.pin(|source| revision("init", source).or(revision("model", source)));
    recipe.data.kind.pin(|source| revision("tokenizer", source));
    for entry in &mut recipe.data.mix {
        entry.data.kind.pin(|source| revision("tokenizer", source));
    }
}

/// The lock of a plan, with paths relative to the folder `here`.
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
    let models =
        sources.into_iter().filter_map(|(table, found)| Some((table, &found?.source, &found?.hashes)));
    let tokenizer = plan.models.tokenizer.iter().map(|(source, hashes)| ("tokenizer", source, hashes));
    let warm = plan.models.model.warm.iter().map(|warm| ("init", &warm.source, &warm.hashes));
    let models = Vec::from_iter(models.chain(warm).chain(tokenizer));
    let parents = models.iter().filter_map(|(table, source, _)| {
        let (_, Summary { name, id, .. }) = exporter_of(source.name.as_ref())?;
        Some((table.to_string(), LockedParent { name, id }))
    });
    let mut data: BTreeMap<String, Vec<LockedFile>> = BTreeMap::new();
    for Input { table, files, chat_template, .. } in plan.inputs() {
        let own = files.iter().chain(chat_template).map(|own| file(&own.name, &own.hash));
        data.entry(if table.starts_with("eval") { table } else { "data" }.into()).or_default().extend(own);
    }
    for (table, files) in &plan.evaluations.tasks.files {
        data.insert(table.clone(), files.all().map(|own| file(&own.name, &own.hash)).collect());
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
            states: plan
                .step_teacher()
                .map(|_| if plan.stores_states() { StatesMode::Stored } else { StatesMode::Live }),
        },
        models: models
            .iter()
            .map(|(table, source, hashes)| (table.to_string(), locked(source, hashes)))
            .collect(),
        parents: parents.collect(),
        resumed_with: Vec::new(),
        data,
        revisions: plan.revisions(),
        resolved: plan.resolved(),
        from: plan.from.as_ref().map(|from| file(&from.path.to_string_lossy(), &from.checksum)),
    }
}

fn parts(plan: &Plan) -> Vec<Part> {
    let each = plan.nodes().iter().map(|node| Part {
        phase: stored_name(&node.phase),
        name: node.name.clone(),
        detail: node.detail.clone(),
        reads: node.needs.iter().map(|edge| edge.from.clone()).collect(),
        gives: node.gives.iter().map(ToString::to_string).collect(),
    });
    each.collect()
}

/// Writes the report and the summary. The summary comes last, since it marks the run as finished.
pub fn publish(plan: &Plan, summary: &Summary, folder: &Path) -> Result<()> {
    report::write_run(
        folder,
        summary,
        &parts(plan),
        &plan.recipe.stored_in(folder, Some(&plan.resolved()))?,
    )?;
    summary.write(folder)
}

/// Writes a run's report from what is in its folder now. Only the graph needs its inputs.
pub fn report_again(folder: &Path, environment: &Environment) -> Result<()> {
    let (Some(lock), Some(mut summary)) = (Lock::read(folder)?, Summary::read(folder)?) else {
        return Err(not_a_run(folder, "run that has begun"));
    };
    if summary.status == Status::Running {
        summary.steps = steps_taken(folder);
        let latest = log::lines(folder)?.flat_map(|line| line.as_object().cloned().unwrap_or_default());
        summary.metrics.extend(latest.filter_map(|(name, value)| Some((name, value.as_f64()?))));
        summary.metrics.remove("step");
    }
    let (mut recipe, _) = Recipe::of_run(folder, &Overrides::default())?;
    pin(&mut recipe, &[lock]);
    let graph = graph::plan(recipe, &Environment { out: Some(folder.into()), ..environment.clone() });
    let graph = graph.map(|plan| parts(&plan)).unwrap_or_else(|error| {
        environment.store.monitor.warn(format!("the report has no graph, since {error}"));
        Vec::new()
    });
    report::write_run(folder, &summary, &graph, &read_text(&folder.join(RECIPE), 1 << 26)?)
}

/// Writes the lock and the recipe. A run that is copied from the `donor` keeps the donor's hardware and
/// version.
pub fn write(plan: &Plan, folder: &RunFolder, donor: Option<Lock>) -> Result<()> {
    let here = folder.path.canonicalize().writing(&folder.path)?;
    let mut lock = lock(plan, &here);
    if let Some(Lock { setup, resumed_with, .. }) = donor {
        lock = Lock { setup, resumed_with, ..lock };
    } else if let Some(earlier) = Lock::read(&here)? {
        let changes = lock.setup.changes(&earlier.setup);
        if !changes.is_empty() {
            plan.environment.store.monitor.warn(format!(
                "the last bits may differ from an uninterrupted run's, since {}",
                changes.join(", and ")
            ));
        }
        if !checkpoint::steps(&here).is_empty() {
            lock.resumed_with = [earlier.resumed_with, changes].concat();
        }
    }
    // The lock comes first, since it marks the folder as this run's.
    lock.write(&here)?;
    User::register(&plan.environment.store, &plan.id, &folder.path, true);
    atomic::write(&here.join(RECIPE), plan.recipe.stored_in(&here, Some(&lock.resolved))?)?;
    Location::write(&here)?;
    // `runner export` reads no data, which is where a model from scratch gets its tokenizer.
    let files = plan.models.model.spec.files();
    if files.is_from_scratch() && plan.models.tokenizer.is_some() {
        copy_side_files(&files.source, &here.join(TOKENIZER))?;
    }
    Ok(())
}
