//! Whether runs' metrics are comparable: groups a run's settings and inputs by the `Basis` that each metric
//! depends on.

use serde_json::{Value, json};

use super::config::Recipe;
use crate::data::DataKind;
use crate::eval::TEST;
use crate::flow::Flow;
use crate::io::hash;
use crate::metric::Basis;
use crate::models::ModelSettings;
use crate::results::{self, Lock};

/// The keys that say what is read of a file.
const READER: [&str; 8] = [
    "data.chat_template_kwargs",
    "data.kind",
    "data.prompt_column",
    "data.response_column",
    "data.messages_column",
    "data.text_column",
    "data.audio_column",
    "data.dtype",
];
const SELECTION: [&str; 4] = ["data.limit", "data.sample", "data.holdout", "data.holdout_from"];
const SAMPLING: [&str; 3] = ["data.top_p", "data.top_k", "data.repetition_penalty"];

#[derive(Clone)]
pub struct Meaning {
    recipe: Value,
    resolved: Value,
    revisions: Value,
    is_stream: bool,
    is_answered: bool,
    /// Hashes of its inputs.
    training: Value,
    held_out: Value,
    /// Hashes of the test data and of each task, by table.
    others: Value,
    tokenizer: Value,
    target: Value,
}

impl Meaning {
    pub fn of(recipe: &Recipe, lock: &Lock) -> Self {
        let kinds = || recipe.data.kinds();
        let data = |table: &str| {
            json!(
                lock.data
                    .get(table)
                    .map(|files| hash::of_json(&files.iter().map(|file| json!(file.hash)).collect()))
            )
        };
        let has_ids =
            kinds().all(|kind| matches!(kind, DataKind::Tokenized | DataKind::Tokens(_) | DataKind::Random));
        let tokenizer = ["tokenizer", "target", "model"].iter().find_map(|table| {
            let files = &lock.models.get(*table)?.files;
            files.get("tokenizer.json").or(files.get("tekken.json"))
        });
        Self {
            recipe: json!(recipe),
            resolved: json!(lock.resolved),
            revisions: json!(lock.revisions),
            is_stream: kinds().all(|kind| kind.windows().is_some() || kind.is_endless()),
            is_answered: recipe.data.needs(Flow::TargetDecoding),
            training: data("data"),
            held_out: data("eval"),
            others: lock
                .data
                .keys()
                .filter(|table| table.starts_with("eval."))
                .map(|table| (table, data(table)))
                .collect(),
            tokenizer: json!(tokenizer.filter(|_| !has_ids)),
            target: json!(lock.models.get("target").map(|target| &target.files)),
        }
    }

    fn written(&self, key: &str) -> &Value {
        key.split('.').fold(&self.recipe, |table, name| &table[name])
    }

    /// A key's value as the recipe sets it, or else as the run derived it.
    fn get(&self, key: &str) -> &Value {
        if self.written(key).is_null() { &self.resolved[key] } else { self.written(key) }
    }

    /// The values of a key of `[data]` in each source of a mixture.
    fn mixed(&self, key: &str) -> Vec<&Value> {
        let sources = self.recipe["data"]["mix"].as_array().into_iter().flatten();
        sources.filter_map(|source| Some(&source[key.strip_prefix("data.")?])).collect()
    }

    fn all(&self, keys: &[&str]) -> Value {
        let own = keys.iter().map(|key| self.get(key));
        own.chain(keys.iter().flat_map(|key| self.mixed(key))).cloned().collect()
    }

    fn selection(&self) -> Value {
        let mut selection = self.all(&SELECTION);
        // A stream's holdout is always its end.
        if self.is_stream || self.get("data.holdout").is_null() {
            selection[3] = Value::Null;
        }
        json!([self.training, self.all(&READER), selection])
    }

    fn held_out_samples(&self) -> Value {
        let is_own = self.held_out.is_null();
        let batches = self.get("eval.batches").as_u64();
        let batch_size = self.get("eval.batch_size").as_u64().or(self.get("train.batch_size").as_u64());
        let read = batches
            .map(|batches| json!([batches.saturating_mul(batch_size.unwrap_or(1)), self.get("eval.order")]));
        let is_random = self.get("data.kind") == "random";
        // For a token stream, a count of samples covers more text when `seq_len` is longer.
        let counts = read.is_some()
            || is_random
            || self.get("eval.limit").is_u64()
            || self.get("data.holdout").is_u64()
            || self.mixed("data.holdout").iter().any(|holdout| holdout.is_u64());
        let is_hashed = self.get("data.holdout_from") == "hash"
            || self.mixed("data.holdout_from").contains(&&json!("hash"));
        json!([
            if is_own { self.selection() } else { json!([self.held_out, self.all(&READER)]) },
            self.get("eval.limit"),
            read,
            (self.is_stream && counts).then(|| self.all(&["data.seq_len"])),
            is_random.then(|| self.get("model.vocab_size")),
            // A holdout by hash depends on the tokens, and so on the tokenizer.
            (is_own && is_hashed).then_some(&self.tokenizer),
        ])
    }

    fn model(&self) -> ModelSettings<impl Fn(&str) -> Value> {
        ModelSettings(|key: &str| self.get(&format!("model.{key}")).clone())
    }

    fn predictions(&self) -> Value {
        let model = self.model();
        let Some(predictions) = model.predictions() else { return Value::Null };
        // The first revision of the held-out loss applied the draft positions' loss weights.
        let is_evaluated = !self.held_out.is_null() || !self.get("data.holdout").is_null();
        let was_weighted =
            model.has_decaying_slot_weights() && is_evaluated && self.revisions["eval"].is_null();
        json!([predictions, was_weighted])
    }

    /// The task that a metric belongs to, without the keys that only say where its files are.
    fn task(&self, metric: &str) -> Option<Value> {
        let name = metric.strip_prefix("eval.")?.trim_start_matches("ema.").split_once('.')?.0;
        let mut task = self.recipe["eval"]["tasks"][name].as_object()?.clone();
        task.retain(|key, _| !key.ends_with("path") && !key.ends_with("sha256"));
        Some(json!([task, self.others[format!("eval.tasks.{name}")]]))
    }

    fn value(&self, basis: Basis, metric: &str) -> Value {
        match basis {
            Basis::Task => json!(self.task(metric)),
            Basis::HeldOutSamples if metric.starts_with(TEST) => {
                let window = (self.is_stream && self.get("eval.test.limit").is_u64())
                    .then(|| self.all(&["data.seq_len"]));
                json!([self.others["eval.test"], self.all(&READER), self.get("eval.test.limit"), window])
            }
            Basis::HeldOutSamples => self.held_out_samples(),
            Basis::TrainingSamples => json!([self.selection(), self.mixed("data.weight")]),
            Basis::Labels => {
                let writing = ["data.max_new_tokens", "data.temperature", "data.language"];
                let server =
                    [self.get("target.server.model").clone(), self.get("target.server").is_object().into()];
                let answers = self.is_answered.then(|| {
                    json!([
                        self.value(Basis::Target, metric),
                        server,
                        self.all(&writing),
                        self.all(&SAMPLING)
                    ])
                });
                json!([
                    (!self.is_stream).then(|| (self.written("data.seq_len"), self.mixed("data.seq_len"))),
                    answers
                ])
            }
            Basis::Tokenizer => self.tokenizer.clone(),
            Basis::DraftVocabulary => {
                json!(self.get("model.draft_vocab_size").as_u64().map(|size| (size, self.selection())))
            }
            Basis::Predictions => self.predictions(),
            Basis::Causality => json!(self.model().is_causal()),
            Basis::Objective => self.get("loss").clone(),
            Basis::OwnTerm => {
                let mut term = self.get(metric).clone();
                if let Some(settings) = term.as_object_mut() {
                    settings.shift_remove("weight");
                }
                term
            }
            Basis::SlotWeights => {
                let mixing = self.get("train.scheduled_sampling");
                json!([self.model().slot_weights(), (mixing["mode"] == "replace").then_some(mixing)])
            }
            Basis::Target => json!([self.target, self.get("target.precision") == "int8"]),
            Basis::Decoding => json!([
                self.all(&["eval.speculative.max_new_tokens", "eval.speculative.temperature"]),
                self.all(&SAMPLING),
                self.revisions["eval.speculative"],
            ]),
            Basis::DraftTokens => self.get("eval.speculative.draft_tokens").clone(),
        }
    }

    /// Why these runs' values of a metric are not comparable, or `None` if they are.
    pub fn difference(metric: &str, runs: &[&Self]) -> Option<Basis> {
        let (first, others) = runs.split_first()?;
        let is_of_task = runs.iter().any(|run| run.task(metric).is_some());
        let bases = if is_of_task { &[Basis::Task] } else { results::metric(metric).depends_on };
        bases.iter().copied().find(|&basis| {
            let value = first.value(basis, metric);
            others.iter().any(|other| other.value(basis, metric) != value)
        })
    }
}
