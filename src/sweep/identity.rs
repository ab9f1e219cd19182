//! A sweep's id: a hash of its settings, the names of its axes, and the inputs that all its trials share.

use std::path::Path;

use serde_json::{Value, json};

use crate::io::hash;
use crate::results::{Lock, Standings, TRIALS};

/// Each input of a lock, and the keys that choose it.
const INPUTS: [(&str, &[&str]); 7] = [
    ("data", &["data.path", "data.kind", "data.mix", "data.chat_template", "eval.path", "eval.overlap"]),
    ("eval", &["eval.path", "data.kind", "data.chat_template"]),
    ("target", &["target.source", "target.revision"]),
    ("model", &["model.source", "model.revision", "model.kind", "target.source", "target.revision"]),
    ("init", &["model.init", "model.init_revision", "model.source"]),
    (
        "tokenizer",
        &[
            "data.tokenizer",
            "data.revision",
            "data.path",
            "data.text_column",
            "data.kind",
            "data.mix",
            "data.tokenizer_size",
            "data.holdout",
            "eval.path",
        ],
    ),
    ("from", &["train.from"]),
];
/// Where each file is one sample, as with audio clips, these keys also decide which files are read.
const SELECTIONS: [(&str, &str); 3] =
    [("data", "data.limit"), ("data", "data.sample"), ("eval", "eval.limit")];

pub struct Identity {
    /// A hash of the settings alone. The first release used it as a sweep's id.
    pub settings: String,
    pub id: String,
    /// The lock's inputs that enter the id.
    tables: Vec<String>,
}

impl Identity {
    /// `axes` are all the keys that may differ between the trials, and `lock` is any trial's.
    pub fn new(settings: &Value, axes: &[String], reads_clips: bool, lock: &Lock) -> Self {
        // `data.mix.NAME.KEY` counts as `data.KEY`, and `data.mix.NAME` as `data.mix`.
        let swept_keys = Vec::from_iter(axes.iter().map(|axis| match axis.strip_prefix("data.mix.") {
            Some(rest) => format!("data.{}", rest.split_once('.').map_or("mix", |(_, key)| key)),
            None => axis.clone(),
        }));
        let is_swept =
            |key: &str| swept_keys.iter().any(|axis| key == axis || key.starts_with(&format!("{axis}.")));
        let selects =
            |table: &str| reads_clips && SELECTIONS.iter().any(|(own, key)| *own == table && is_swept(key));
        let fixed =
            INPUTS.iter().filter(|(table, keys)| !keys.iter().any(|key| is_swept(key)) && !selects(table));
        let settings = hash::of_json(settings)[..12].into();
        let is_fixed = |table: &&String| {
            !is_swept(table) && swept_keys.iter().all(|axis| !axis.starts_with(&format!("{table}.")))
        };
        let eval_tables =
            lock.data.keys().filter(|table| table.starts_with("eval.")).filter(is_fixed).cloned();
        let tables = fixed.map(|(table, _)| table.to_string()).chain(eval_tables).collect();
        let mut identity = Self { settings, id: String::new(), tables };
        identity.id = identity.with_inputs(lock);
        identity
    }

    fn with_inputs(&self, lock: &Lock) -> String {
        let inputs = self.tables.iter().map(|table| match table.as_str() {
            "from" => json!(lock.from.as_ref().map(|from| &from.hash)),
            _ if table == "data" || table.starts_with("eval") => {
                lock.data.get(table).into_iter().flatten().map(|file| json!(file.hash)).collect()
            }
            _ => json!(lock.models.get(table).map(|model| &model.files)),
        });
        hash::of_json(&json!([self.settings, Value::from_iter(inputs)]))[..12].into()
    }

    /// Whether the sweep that is stored in `folder` is this one.
    pub fn matches(&self, stored: &Standings, folder: &Path) -> bool {
        let mut locks =
            stored.trials.iter().filter_map(|entry| Lock::read(&folder.join(TRIALS).join(&entry.id)).ok()?);
        stored.id == self.id
            || stored.id == self.settings && locks.all(|lock| self.with_inputs(&lock) == self.id)
    }
}
