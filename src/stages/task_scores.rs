//! The target's scores on a task, which every run with that target and task shares.

use serde_json::json;

use super::entry::Entry;
use crate::data::tokenizer::Tokenizer;
use crate::distributed::Ranks;
use crate::error::Result;
use crate::eval::tasks::{Task, TaskScorer, metric_names, of_target};
use crate::generate::Engine;
use crate::io::Store;
use crate::io::atomic::FolderLock;
use crate::metric::Metrics;
use crate::models::{BaseModel, LogitsSettings};
use crate::ops::Backend;

const REVISION: u32 = 1;

pub struct TargetScores<'a> {
    pub target: &'a BaseModel,
    pub tokenizer: &'a dyn Tokenizer,
    pub stop_tokens: &'a [u32],
    pub logits: &'a LogitsSettings,
    pub backend: &'a Backend,
    pub ranks: &'a Ranks,
    pub store: &'a Store,
}

impl TargetScores<'_> {
    pub fn run(&self, task: &Task) -> Result<Metrics> {
        let &Self { target, tokenizer, stop_tokens, logits, backend, ranks, store } = self;
        let identity = json!([
            target.output_identity(),
            target.revision(),
            task.identity(),
            task.kind.writes().then_some((stop_tokens, logits)),
            backend.arithmetic()
        ]);
        let entry = Entry::new(store, "scores", REVISION, identity);
        let names = metric_names(&task.name, &task.kind);
        // Trials that start together wait for the first one. The main rank decides whether the scores are cached.
        let is_cached = || entry.cached_numbers::<f64>().is_some();
        let _lock = (ranks.is_main() && !is_cached())
            .then(|| FolderLock::wait(&entry.folder, &store.monitor))
            .transpose()?;
        let values = match ranks.broadcast(entry.cached_numbers::<f64>())? {
            Some(values) => values,
            None => {
                let engine =
                    &Engine::new(std::rc::Rc::new(target.load(backend)?), stop_tokens, logits.clone());
                let (metrics, _) =
                    TaskScorer { engine, is_recurrent: false, tokenizer, ranks, monitor: &store.monitor }
                        .run(task)?;
                let values = Vec::from_iter(names.iter().map(|name| metrics[name]));
                if ranks.is_main() { entry.numbers(|| Ok(values))? } else { values }
            }
        };
        Ok(names.iter().zip(values).filter_map(|(name, value)| Some((of_target(name)?, value))).collect())
    }
}
