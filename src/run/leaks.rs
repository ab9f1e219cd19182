//! Guards against data leakage: records what a run trained on, and stops a run that continues from it from
//! evaluating on that.

use std::path::Path;

use crate::data::{Overlap, Split};
use crate::error::{Error, Result};
use crate::graph::{Input, Plan};
use crate::recipe::{Overrides, Recipe};
use crate::results::{Lock, SplitRecord, TrainedStream};
use crate::train::checkpoint;

fn hashes(input: &Input) -> Vec<String> {
    input.files.iter().map(|file| file.hash.clone()).collect()
}

/// What the run in `folder` has trained on. A run with no stored split held out the end of its data.
fn record_of(folder: &Path, plan: &Plan) -> Result<SplitRecord> {
    let lock = match (SplitRecord::read(folder)?, Lock::read(folder)?) {
        (None, Some(lock)) => lock,
        (record, _) => return Ok(record.unwrap_or_default()),
    };
    let files = Vec::from_iter(lock.data.get("data").into_iter().flatten().map(|file| file.hash.clone()));
    if files != hashes(&plan.training[0]) {
        return Ok(SplitRecord::of_stream(TrainedStream { files, end: usize::MAX }));
    }
    let data = Recipe::of_run(folder, &Overrides::default())?.0.data;
    let all = plan.split.all[0].get()?.first(data.limit);
    let end = data.holdout.map_or(Ok(all.extent()), |holdout| holdout.start_in(&all))?;
    Ok(match all.contents(&plan.environment.store.monitor)? {
        Some(contents) => SplitRecord::of_samples(contents[..end].into()),
        None => SplitRecord::of_stream(TrainedStream { files, end }),
    })
}

/// Describes the held-out data that an earlier run has trained on, if there is any.
fn seen(earlier: &SplitRecord, plan: &Plan, splits: &[Split]) -> Option<String> {
    plan.training.iter().zip(splits).find_map(|(input, split)| seen_of(earlier, plan, input, split))
}

fn seen_of(earlier: &SplitRecord, plan: &Plan, input: &Input, split: &Split) -> Option<String> {
    let held_out = split.held_out.as_ref()?;
    if let count @ 1.. = split.count_among(&earlier.trained) {
        return Some(format!("{count} of the {} held-out samples", held_out.len()));
    }
    let own = hashes(input);
    let is_stream = split.held_out_contents.is_empty();
    let overlaps = |stream: &TrainedStream| match &plan.held_out {
        Some(separate) => separate.files.iter().any(|file| stream.files.contains(&file.hash)),
        None if stream.files == own => stream.end > split.training.extent(),
        None => own
            .iter()
            .rev()
            .take(if is_stream { 1 } else { own.len() })
            .any(|file| stream.files.contains(file)),
    };
    earlier.streams.iter().any(overlaps).then(|| "data that is held out here".into())
}

/// Checks that the `train.from` checkpoint was not trained on this run's held-out data, and returns this
/// run's split record.
pub fn check(plan: &Plan, splits: &[Split]) -> Result<SplitRecord> {
    check_tasks(plan)?;
    let parent = plan.from.as_ref().and_then(|from| from.run());
    let mut record = parent.map(|run| record_of(run, plan)).transpose()?.unwrap_or_default();
    if plan.recipe.eval.overlap != Some(Overlap::Allow)
        && let Some((run, seen)) = parent.zip(seen(&record, plan, splits))
    {
        return Err(Error::input(format!("{} has trained on {seen}", run.display()))
            .hint(
                "keep its `holdout` and `holdout_from`, or name new data in `eval.path`; or, to evaluate on data that \
                 was trained on, set `eval.overlap = \"allow\"`",
            )
            .key("train.from"));
    }
    warn_if_initial_weights_leak(plan, splits)?;
    record.training_samples = splits.iter().map(|split| split.training.len()).sum();
    record.left_out = splits.iter().map(|split| split.left_out).sum();
    // Every source has all of `eval.path` as its held-out samples.
    let distinct = splits.iter().take(if plan.held_out.is_some() { 1 } else { splits.len() });
    record.held_out =
        distinct.flat_map(|split| split.held_out_contents.iter().map(|own| split.key(own))).collect();
    let data = &plan.recipe.data;
    for (index, (split, kind)) in splits.iter().zip(data.kinds()).enumerate() {
        if plan.recipe.train.steps == Some(0) || data.weight(index) == 0.0 {
            continue;
        }
        record.trained.extend(&split.trained_contents);
        if kind.windows().is_some() {
            record
                .streams
                .push(TrainedStream { files: hashes(&plan.training[index]), end: split.training.extent() });
        }
    }
    Ok(record)
}

/// Warns if the initial weights were trained on the held-out data. That is known only for a model that is
/// still in its run's folder.
fn warn_if_initial_weights_leak(plan: &Plan, splits: &[Split]) -> Result<()> {
    let model = &plan.models.model;
    let is_random_init = model.spec.seed().is_some();
    let named = [
        ("init", model.warm.as_ref().map(|warm| &warm.source)),
        ("source", (!is_random_init).then(|| &model.spec.files().source)),
    ];
    for (key, source) in named
        .into_iter()
        .filter_map(|(key, source)| Some((key, source?)))
        .filter(|_| plan.split.held_out.is_some())
    {
        for folder in
            Path::new(&source.name).ancestors().skip(1).take(2).filter(|folder| folder.is_absolute())
        {
            if let Some(seen) = SplitRecord::read(folder)?.and_then(|record| seen(&record, plan, splits)) {
                plan.environment
                    .store
                    .monitor
                    .warn(format!("the weights of `{key}` have been trained on {seen}"));
            }
        }
    }
    Ok(())
}

/// Writes the split record. A resumed run must have the same samples that it began with.
pub fn write(record: SplitRecord, folder: &Path) -> Result<()> {
    match SplitRecord::read(folder)?.filter(|_| !checkpoint::steps(folder).is_empty()) {
        Some(then)
            if then.training_samples == record.training_samples && then.held_out == record.held_out =>
        {
            Ok(())
        }
        Some(then) => Err(Error::input(format!(
            "{} began with {} training and {} held-out samples, and now has a different split, of {} and {}",
            folder.display(),
            then.training_samples,
            then.held_out.len(),
            record.training_samples,
            record.held_out.len()
        ))
        .hint(
            "a data file was unreadable then or is unreadable now; fix it, or start again with another --out",
        )),
        None => record.write(folder),
    }
}

/// Refuses a task whose file is training data too. A task's rows are not samples, so the split cannot exclude
/// them.
fn check_tasks(plan: &Plan) -> Result<()> {
    if plan.recipe.train.steps == Some(0) || plan.recipe.eval.overlap == Some(Overlap::Allow) {
        return Ok(());
    }
    let trained = Vec::from_iter(plan.training.iter().flat_map(hashes));
    for (table, files) in &plan.evaluations.tasks.files {
        if let Some(file) = files.rows.iter().find(|file| trained.contains(&file.hash)) {
            return Err(Error::input(format!(
                "{} is training data too, so the task would measure what the model remembers",
                file.name
            ))
            .hint(Overlap::HINT)
            .key(format!("{table}.path")));
        }
    }
    Ok(())
}
