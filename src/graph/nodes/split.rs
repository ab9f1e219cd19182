//! The node that decides what is held out, and keeps it out of training.

use std::collections::HashSet;
use std::rc::Rc;

use serde_json::{Value, json};

use super::data::Input;
use super::files::Files;
use crate::data::{
    Contents, DataConfig, DataKind, Dataset, Holdout, HoldoutFrom, MixSource, Overlap, Selection, Split,
    interleave, mix, text,
};
use crate::error::{Error, Result};
use crate::eval::EvalConfig;
use crate::flow::Flow;
use crate::graph::wiring::{Graph, Output, Phase, Port, once};
use crate::monitor::Monitor;
use crate::random::Key;
use crate::recipe::Recipe;

pub struct SplitOutputs {
    /// Each source's samples before the split, and its split.
    pub all: Vec<Output<Dataset>>,
    pub splits: Rc<dyn Fn() -> Result<Rc<[Split]>>>,
    pub samples: Output<Dataset>,
    pub held_out: Option<Output<Dataset>>,
    pub test: Option<Output<Dataset>>,
    /// What the training samples depend on besides the data and `holdout`, if anything.
    key: Option<Value>,
}

/// Writes the defaults that decide the split into the recipe, so that they are part of the run's id. Also
/// removes held-out files from the training files.
pub fn resolve_defaults(
    recipe: &mut Recipe,
    training: &mut [Files],
    held_out: [Option<&Files>; 2],
    monitor: &Monitor,
) -> Result<()> {
    let Recipe { data, eval, train, .. } = recipe;
    if data.mix.iter().any(|entry| entry.data.holdout.is_some()) {
        eval.overlap.get_or_insert(Overlap::Exclude);
    }
    let mut sources = data.sources_mut().into_iter().zip(training);
    sources.try_for_each(|(source, files)| {
        held_out.into_iter().try_for_each(|held_out| {
            resolve_source(source, eval, train.steps != Some(0), files, held_out, monitor)
        })
    })
}

fn resolve_source(
    data: &mut DataConfig,
    eval: &mut EvalConfig,
    trains: bool,
    training: &mut Files,
    held_out: Option<&Files>,
    monitor: &Monitor,
) -> Result<()> {
    let is_stream = data.kind.windows().is_some() || data.kind.is_endless();
    if is_stream && data.holdout_from == Some(HoldoutFrom::Hash) {
        return Err(Error::input("a token stream has no rows to hash, so its holdout is always its end")
            .hint("remove this key")
            .key(format!("{}.holdout_from", training.table)));
    } else if !is_stream
        && data.holdout.is_some()
        && *data.holdout_from.get_or_insert(HoldoutFrom::Hash) == HoldoutFrom::End
    {
        eval.overlap.get_or_insert(Overlap::Exclude);
    }
    let Some(held_out) = held_out.filter(|_| eval.overlap != Some(Overlap::Allow) && !data.kind.is_endless())
    else {
        return Ok(());
    };
    let has_documents =
        |own: &Files| matches!(data.kind, DataKind::Text(_)) && own.files.iter().any(text::has_rows);
    let hashes: HashSet<&String> =
        held_out.files.iter().map(|file| &file.hash).filter(|hash| !hash.is_empty()).collect();
    let (shared, own): (Vec<_>, Vec<_>) =
        training.files.iter().cloned().partition(|file| hashes.contains(&file.hash));
    match (shared.first(), own.is_empty()) {
        (Some(first), false) => {
            let more = if shared.len() > 1 {
                format!(" and {} more files are", shared.len() - 1)
            } else {
                " is".into()
            };
            monitor.warn(format!("{}{more} held out, and so left out of training", first.name));
            training.files = own;
        }
        // Some rows of one file may be held out, and the rest train.
        (Some(first), true)
            if (is_stream || !matches!(held_out.selection, Selection::First(_))) && trains =>
        {
            return Err(Error::input(format!(
                "{} is held out, which leaves nothing to train on",
                first.name
            ))
            .hint(Overlap::HINT)
            .key(format!("{}.path", held_out.table)));
        }
        _ => {}
    }
    if has_documents(training) && has_documents(held_out) && trains {
        training.held_out.extend(held_out.files.clone());
    }
    if !is_stream || !training.held_out.is_empty() {
        eval.overlap = Some(Overlap::Exclude);
    }
    Ok(())
}

fn describe(recipe: &Recipe) -> String {
    let mut detail = match (recipe.data.holdout, recipe.data.holdout_from) {
        _ if !recipe.data.mix.is_empty() => {
            let each = recipe.data.mix.iter().map(|entry| format!("{} × {}", entry.weight, entry.name));
            return format!("draws {}", Vec::from_iter(each).join(", "));
        }
        (None, _) => "holds out separate data".into(),
        (Some(holdout), from) => {
            let size = match holdout {
                Holdout::Count(count) => format!("{count} samples"),
                Holdout::Share(share) => format!("a fraction of {share}"),
            };
            format!(
                "holds out {size} {}",
                if from == Some(HoldoutFrom::Hash) { "by hash" } else { "at the end" }
            )
        }
    };
    if recipe.eval.overlap == Some(Overlap::Exclude) {
        detail += ", and removes duplicates of it from training";
    }
    detail
}

impl SplitOutputs {
    /// `separate` is the data of `eval.path` and of `[eval.test]`. With one source and no held-out data there is no node.
    pub fn add_to(
        graph: &mut Graph,
        recipe: &Recipe,
        all: Vec<Output<Dataset>>,
        [separate, test]: [Option<(&Input, Output<Dataset>)>; 2],
        monitor: &Monitor,
    ) -> Self {
        let data = &recipe.data;
        let has_holdout = data.sources().iter().any(|source| source.holdout.is_some());
        let excludes = recipe.eval.overlap == Some(Overlap::Exclude);
        let is_hashed = has_holdout && data.holdout_from == Some(HoldoutFrom::Hash);
        let separate_key =
            separate.iter().chain(&test).map(|(input, _)| input.key()).reduce(|a, b| a + " " + &b);
        let key = match data.mix.is_empty() {
            true => (excludes || is_hashed).then(|| json!([is_hashed, separate_key])),
            false => Some(json!([recipe.identity()["data"], recipe.seed, excludes, separate_key])),
        };
        let [separate, test] = [separate, test].map(|own| own.map(|(_, samples)| samples));
        let splits = {
            let (data, all, separate, monitor) =
                (data.clone(), all.clone(), separate.clone(), monitor.clone());
            let (trains, test) = (recipe.train.steps != Some(0), test.clone());
            once(move || {
                split_each(&data, &all, [separate.as_ref(), test.as_ref()], excludes, trains, &monitor)
            })
        };
        if data.mix.is_empty() && !has_holdout && separate.is_none() && test.is_none() {
            return Self { samples: all[0].clone(), all, splits, held_out: None, test, key };
        }
        let node = graph.add("data split", Phase::Stage, describe(recipe));
        for input in all.iter().chain(&separate).chain(&test) {
            node.reads(input);
        }
        let samples = {
            let (splits, data, key) =
                (splits.clone(), data.clone(), Key::new(recipe.seed).purpose("mixture"));
            move || {
                let splits = splits()?;
                let each = splits.iter().zip(&data.mix).map(|(split, entry)| MixSource {
                    samples: split.training.clone(),
                    weight: entry.weight,
                    order: entry.data.order,
                });
                Ok(if data.mix.is_empty() { splits[0].training.clone() } else { mix(each.collect(), key) })
            }
        };
        let held_out = {
            let (splits, limit) = (splits.clone(), recipe.eval.limit.filter(|_| has_holdout));
            move || {
                let mut each = Vec::from_iter(
                    splits()?.iter().filter_map(|split| Some(split.held_out.clone()?.first(limit))),
                );
                Ok(if has_holdout && each.len() > 1 { interleave(each) } else { each.swap_remove(0) })
            }
        };
        let port = all[0].port;
        Self {
            samples: node.gives(port, Rc::new(samples)),
            held_out: (has_holdout || separate.is_some())
                .then(|| node.gives(Port { flow: Flow::HeldOutSamples, ..port }, Rc::new(held_out))),
            test,
            all,
            splits,
            key,
        }
    }

    /// Adds to what identifies the training samples in a stage's key.
    pub fn identify(&self, data: Value) -> Value {
        self.key.as_ref().map_or(data.clone(), |key| json!([data, key]))
    }
}

/// What one source holds out stays out of all of them.
fn split_each(
    data: &DataConfig,
    all: &[Output<Dataset>],
    [separate, test]: [Option<&Output<Dataset>>; 2],
    excludes: bool,
    trains: bool,
    monitor: &Monitor,
) -> Result<Rc<[Split]>> {
    let tested = test.map(|test| test.get()?.contents(monitor)).transpose()?.flatten().unwrap_or_default();
    let mut splits = Vec::new();
    for (index, (source, samples)) in data.sources().into_iter().zip(all).enumerate() {
        let split = Split::new(samples.get()?, monitor)?;
        splits.push(match (source.holdout, separate) {
            (Some(size), _) => {
                let split =
                    if excludes && !tested.is_empty() { exclude(&split, &tested, monitor)? } else { split };
                split.hold_out(size, source.holdout_from.unwrap_or(HoldoutFrom::End)).map_err(|error| {
                    if let Some(entry) = data.mix.get(index) { error.within(&entry.name) } else { error }
                })?
            }
            (None, Some(separate)) => split.with_held_out(separate.get()?, monitor)?,
            (None, None) => split,
        });
    }
    let mut held_out =
        Vec::from_iter(splits.iter().flat_map(|split| split.held_out_contents.iter().copied()));
    if let count @ 1.. = splits.iter().map(|split| split.count_among(&tested)).max().unwrap_or(0) {
        return Err(Error::input(format!(
            "{count} held-out samples are in the test data too, so the test would not be independent"
        ))
        .hint("remove them from one of the two")
        .key("eval.test.path"));
    }
    held_out.extend(tested);
    splits
        .into_iter()
        .map(|split| if excludes && trains { exclude(&split, &held_out, monitor) } else { Ok(split) })
        .collect()
}

fn exclude(split: &Split, held_out: &[Contents], monitor: &Monitor) -> Result<Split> {
    let total = split.training.len();
    let kept = split.without(held_out).ok_or_else(|| {
        Error::input(format!("all {total} training samples repeat held-out ones or their prompts"))
            .hint(Overlap::HINT)
            .key("eval.path")
    })?;
    if kept.left_out > 0 {
        monitor.warn(format!(
            "{} of {total} training samples repeat held-out ones or their prompts, and are left out of training",
            kept.left_out
        ));
    }
    Ok(kept)
}
