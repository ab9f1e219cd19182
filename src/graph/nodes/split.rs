//! The node that decides what is held out, and keeps it out of training.

use std::collections::HashSet;
use std::rc::Rc;

use serde_json::{Value, json};

use super::data::{Files, Input};
use crate::data::{DataKind, Dataset, Holdout, HoldoutFrom, Overlap, Split, text};
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::graph::wiring::{Graph, Output, Phase, Port, once};
use crate::monitor::Monitor;
use crate::recipe::Recipe;

pub struct SplitOutputs {
    /// The samples before the split.
    pub all: Output<Dataset>,
    pub split: Rc<dyn Fn() -> Result<Rc<Split>>>,
    pub samples: Output<Dataset>,
    pub held_out: Option<Output<Dataset>>,
    /// What the training samples depend on besides the data and `holdout`, if anything.
    key: Option<Value>,
}

/// Writes out the keys that decide the recipe's split, so that they enter its id. It also takes the held-out
/// files out of the training ones.
pub fn settle(
    recipe: &mut Recipe,
    training: &mut Files,
    held_out: Option<&Files>,
    monitor: &Monitor,
) -> Result<()> {
    let Recipe { data, eval, train, .. } = recipe;
    let is_stream = data.kind.windows().is_some() || data.kind.is_endless();
    if is_stream && data.holdout_from == Some(HoldoutFrom::Hash) {
        return Err(Error::input("a token stream has no rows to hash, so its holdout is always its end")
            .hint("remove this key")
            .key("data.holdout_from"));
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
        (Some(first), true) if (is_stream || eval.limit.is_none()) && train.steps != Some(0) => {
            return Err(Error::input(format!(
                "{} is held out, which leaves nothing to train on",
                first.name
            ))
            .hint(Overlap::HINT)
            .key("eval.path"));
        }
        _ => {}
    }
    if has_documents(training) && has_documents(held_out) && train.steps != Some(0) {
        training.held_out = held_out.files.clone();
    }
    if !is_stream || !training.held_out.is_empty() {
        eval.overlap = Some(Overlap::Exclude);
    }
    Ok(())
}

fn describe(recipe: &Recipe) -> String {
    let mut detail = match (recipe.data.holdout, recipe.data.holdout_from) {
        (None, _) => "holds out separate data".into(),
        (Some(holdout), from) => {
            let size = match holdout {
                Holdout::Count(count) => count.to_string(),
                Holdout::Share(share) => format!("a share of {share}"),
            };
            format!(
                "holds out {size} {}",
                if from == Some(HoldoutFrom::Hash) { "by hash" } else { "at the end" }
            )
        }
    };
    if recipe.eval.overlap == Some(Overlap::Exclude) {
        detail += ", and leaves what repeats it out of training";
    }
    detail
}

impl SplitOutputs {
    /// `separate` is the data of `eval.path`. Without any held-out data there is no node.
    pub fn add_to(
        graph: &mut Graph,
        recipe: &Recipe,
        all: Output<Dataset>,
        separate: Option<(&Input, Output<Dataset>)>,
        monitor: &Monitor,
    ) -> Self {
        let holdout =
            recipe.data.holdout.map(|size| (size, recipe.data.holdout_from.unwrap_or(HoldoutFrom::End)));
        let excludes = recipe.eval.overlap == Some(Overlap::Exclude);
        let is_hashed = holdout.is_some_and(|(_, from)| from == HoldoutFrom::Hash);
        let key = (excludes || is_hashed)
            .then(|| json!([is_hashed, separate.as_ref().map(|(input, _)| input.key())]));
        let separate = separate.map(|(_, samples)| samples);
        let split = {
            let (all, separate, monitor) = (all.clone(), separate.clone(), monitor.clone());
            let trains = recipe.train.steps != Some(0);
            once(move || {
                let mut split = Split::new(all.get()?, &monitor)?;
                if let Some((size, from)) = holdout {
                    split = split.hold_out(size, from)?;
                } else if let Some(separate) = &separate {
                    split = split.with_held_out(separate.get()?, &monitor)?;
                }
                if excludes && trains {
                    split = exclude(&split, &monitor)?;
                }
                Ok(Rc::new(split))
            })
        };
        if holdout.is_none() && separate.is_none() {
            return Self { samples: all.clone(), all, split, held_out: None, key };
        }
        let node = graph.add("data split", Phase::Stage, describe(recipe));
        for input in [Some(&all), separate.as_ref()].into_iter().flatten() {
            node.reads(input);
        }
        let (for_training, for_evaluation) = (split.clone(), split.clone());
        let limit = recipe.eval.limit.filter(|_| holdout.is_some());
        let held_out =
            move || Ok(for_evaluation()?.held_out.clone().expect("something is held out").first(limit));
        Self {
            samples: node.gives(all.port, Rc::new(move || Ok(for_training()?.training.clone()))),
            held_out: Some(node.gives(Port { flow: Flow::HeldOutSamples, ..all.port }, Rc::new(held_out))),
            all,
            split,
            key,
        }
    }

    /// Adds to what identifies the training samples in a stage's key.
    pub fn identify(&self, data: Value) -> Value {
        self.key.as_ref().map_or(data.clone(), |key| json!([data, key]))
    }
}

fn exclude(split: &Split, monitor: &Monitor) -> Result<Split> {
    let total = split.training.len();
    let kept = split.without_overlap().ok_or_else(|| {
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
