//! The nodes of `[eval.tasks]`, and the checks for evaluations that need a model which can generate on its
//! own.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;

use super::sources::{Models, Sources};
use crate::data::tokenizer::{self, Conversation};
use crate::error::{Error, Result};
use crate::eval::tasks::{Task, TaskFiles};
use crate::flow::Flow;
use crate::graph::wiring::{Edge, Graph, Output, Phase, missing, once};
use crate::io::Store;
use crate::metric::is_valid_scope;
use crate::recipe::Recipe;

#[derive(Default)]
pub struct Tasks {
    /// By their tables.
    pub files: BTreeMap<String, TaskFiles>,
    pub questions: Vec<Output<Arc<Task>>>,
}

/// A task's errors have keys relative to its table. This adds the table's name.
fn in_table(table: &str) -> impl Fn(Error) -> Error + use<> {
    let table = table.to_owned();
    move |mut error| {
        let key = error.0.key.take().map_or(table.clone(), |key| format!("{table}.{key}"));
        error.key(key)
    }
}

fn check_model(table: &str, models: &Models) -> Result<()> {
    let spec = &models.model.spec;
    let (problem, alternative) = if !spec.drafting().target_layers.is_empty() {
        (
            "a draft that reads its target's hidden states cannot generate on its own",
            "measure it with [eval.speculative]",
        )
    } else if spec.has_cross_attention() {
        ("a Whisper model needs audio, and takes no text prompt", "measure it on held-out clips")
    } else if models.model.vocabulary_size.is_some() {
        ("a model with a draft vocabulary cannot generate every token", "remove `model.draft_vocab_size`")
    } else if !tokenizer::exists(models.tokenizer_source()) {
        return Err(missing(table, Flow::Tokenizer));
    } else {
        return Ok(());
    };
    Err(Error::input(format!("[{table}] does not work here, since {problem}"))
        .hint(format!("remove this table, or {alternative}"))
        .key(table))
}

fn check_name(name: &str, recipe: &Recipe) -> Result<()> {
    if is_valid_scope(name) && recipe.data.mix.iter().all(|entry| entry.name != name) {
        return Ok(());
    }
    Err(Error::input(format!("{name:?} cannot name a task")).hint(
        "use letters, digits, `_` and `-`, and not `ema`, `slot_...` or the name of a source of the mixture",
    ))
}

/// The most tokens that both the model and its target read.
fn context(models: &Models) -> usize {
    let spec = &models.model.spec;
    let own = if spec.is_recurrent() { usize::MAX } else { spec.dimensions().max_positions };
    models.target.as_ref().map_or(own, |target| own.min(target.decoder.max_positions))
}

/// Checks that the model can generate from each prompt of `[eval.samples]`.
pub fn check_samples(recipe: &Recipe, models: &Models) -> Result<()> {
    let Some(config) = &recipe.eval.samples else { return Ok(()) };
    check_model("eval.samples", models)?;
    let tokenizer = models.generation_tokenizer(recipe)?;
    let check = |prompt: &String| match tokenizer.prompt(&Conversation::asking(prompt))? {
        ids if (1..context(models)).contains(&ids.len())
            && ids.iter().all(|&id| (id as usize) < models.model.vocab) =>
        {
            Ok(())
        }
        _ => Err(Error::input(format!(
            "the prompt {prompt:?} is empty, fills the model's context, or has a token that the model lacks"
        ))),
    };
    config.prompts.iter().try_for_each(check).map_err(|error| error.key("eval.samples.prompts"))
}

impl Tasks {
    pub fn add_to(
        graph: &mut Graph,
        recipe: &Recipe,
        models: &Models,
        sources: &Sources,
        store: &Store,
    ) -> Result<Self> {
        let mut tasks = Self::default();
        for (name, config) in &recipe.eval.tasks {
            let table = format!("eval.tasks.{name}");
            check_model(&table, models)?;
            let files = check_name(name, recipe).and_then(|()| {
                store.shared(json!(["task files", config]), || TaskFiles::find(config, store))
            });
            let files = files.map_err(in_table(&table))?;
            let first = files.rows.first().and_then(|file| file.name.rsplit('/').next()).unwrap_or_default();
            let node = graph.add(format!("{table} read"), Phase::Stage, format!("rows of {first}"));
            node.needs.extend(sources.offers.iter().filter(|offer| offer.flow == Flow::Tokenizer).cloned());
            let work = {
                let (name, config, files, store, blame) =
                    (name.clone(), config.clone(), files.clone(), store.clone(), in_table(&table));
                let (source, template) = (
                    models.tokenizer_source().clone(),
                    Models::chat_template(recipe).map(std::path::PathBuf::from),
                );
                let limits = [models.model.vocab, context(models)];
                move || {
                    let read = || {
                        let tokenizer = tokenizer::open_with(&source, template.as_deref())?
                            .expect("the tokenizer exists");
                        Task::read(&name, &config, &files, &*tokenizer, limits, &store).map(Arc::new)
                    };
                    source.shared(json!(["task", name, config, template, limits]), read).map_err(&blame)
                }
            };
            tasks.questions.push(node.gives(Flow::Questions, once(work)));
            tasks.files.insert(table, files);
        }
        if let Some(engine) = sources.engine.as_ref().filter(|_| !tasks.questions.is_empty()) {
            let node =
                graph.add("eval.tasks target", Phase::Stage, "the target's scores, kept in the cache".into());
            node.reads(engine);
            node.needs.extend(tasks.offers());
        }
        Ok(tasks)
    }

    pub fn offers(&self) -> Vec<Edge> {
        self.questions.iter().map(|own| own.edge.clone()).collect()
    }

    pub fn read(&self) -> Result<Vec<Arc<Task>>> {
        self.questions.iter().map(Output::get).collect()
    }
}
