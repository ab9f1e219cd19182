//! The training and held-out data of a recipe: their files, and the stages that make samples of them.

use serde_json::{Value, json};

use super::Models;
use super::wiring::{Phase, Port, Wiring};
use crate::data::DataFile;
use crate::error::{Error, Result};
use crate::ops::Backend;
use crate::recipe::Recipe;
use crate::stages::{self, Request, Supply};
use crate::store::Store;
use crate::types::Flow;

/// The held-out samples of data that is made up, unless `[eval]` says how many.
const DRAWN_SAMPLES: usize = 8;

/// The files of `[data]` or of `[eval]`.
pub struct Files {
    table: &'static str,
    pub files: Vec<DataFile>,
    limit: Option<usize>,
    /// What its samples serve as.
    gives: Vec<Flow>,
}

pub struct Input {
    pub table: &'static str,
    pub files: Vec<DataFile>,
    pub supply: Box<dyn Supply>,
}

impl Files {
    /// Those for training, and those of `eval.path`.
    pub fn find(recipe: &Recipe, store: &Store) -> Result<(Self, Option<Self>)> {
        let Recipe { data, eval, .. } = recipe;
        if data.holdout.is_some() && eval.path.is_some() {
            return Err(Error::input("`data.holdout` and `eval.path` both name held-out data")
                .hint("keep one; `unset = [\"eval.path\"]` or `--unset` drops an inherited key")
                .key("data.holdout"));
        }
        let find = |table, path, sha256, limit, gives| {
            let files = data
                .kind
                .files(store, path, sha256, limit)
                .map_err(|error| error.key(format!("{table}.path")))?;
            Ok::<_, Error>(Self { table, files, limit, gives })
        };
        let gives = [Flow::Samples].into_iter().chain(data.holdout.map(|_| Flow::HeldOutSamples)).collect();
        let training = find("data", data.path.as_ref(), data.sha256.as_ref(), data.limit, gives)?;
        let drawn =
            || eval.batches.map_or(DRAWN_SAMPLES, |batches| batches.saturating_mul(recipe.eval_batch_size()));
        let limit = eval.limit.or(data.kind.is_endless().then(drawn));
        let held_out = (eval.path.is_some() || data.kind.is_endless()).then(|| {
            find("eval", eval.path.as_ref(), eval.sha256.as_ref(), limit, vec![Flow::HeldOutSamples])
        });
        Ok((training, held_out.transpose()?))
    }

    pub fn wire(
        self,
        recipe: &Recipe,
        models: &Models,
        store: &Store,
        backend: &Backend,
        wiring: &mut Wiring,
    ) -> Result<Input> {
        let Self { table, files, limit, gives } = self;
        wiring.connect(table, &recipe.data.kind.needs())?;
        let vocab = models.plan.vocab;
        let request = Request {
            table,
            tokenizer: models.tokenizer.as_ref().map(|(source, _)| source.clone()),
            store: store.clone(),
            files: files.clone(),
            limit,
            seq_len: models.seq_len(recipe),
            vocab,
            seed: recipe.seed,
            backend: backend.clone(),
            reader: models.reader().clone(),
            target: models.target.clone(),
        };
        let supply = stages::supply(&recipe.data.kind, request)?;
        for stage in supply.stages() {
            let flows = if stage.gives == Flow::Samples { &gives } else { &vec![stage.gives] };
            let ports: Vec<Port> =
                flows.iter().map(|&flow| Port { vocab: Some(vocab), ..flow.into() }).collect();
            wiring
                .add(&format!("{table} {}", stage.name), Phase::Stage, stage.detail, &stage.needs, &ports)?
                .cached = stage.cached;
        }
        Ok(Input { table, files, supply })
    }
}

impl Input {
    pub fn identity(&self) -> Value {
        json!(Vec::from_iter(self.files.iter().map(|file| &file.hash)))
    }

    /// Calls one of the supply's steps, and blames its path for bad input.
    pub fn blaming<T>(&self, step: impl FnOnce(&dyn Supply) -> Result<T>) -> Result<T> {
        step(&*self.supply).map_err(|error| error.key(format!("{}.path", self.table)))
    }
}
