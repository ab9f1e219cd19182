//! Fixtures for unit tests.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::data::{Batch, Rows};
use crate::io::{Source, Store};
use crate::loss::{LossConfig, Losses, Normalisers};
use crate::models::{BaseModel, BuildContext, BuildOptions, Head, Model, ModelConfig, Pass, Predictions};
use crate::nn::RecurrentState;
use crate::ops::{Backend, Tape};
use crate::random::Key;

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

/// The model in a fixture's folder. They are too small to use the cache.
pub fn open(folder: &str) -> Arc<BaseModel> {
    BaseModel::open(Source::folder(&Store::temporary().0, &fixture(folder)).unwrap()).unwrap()
}

/// The tiny model of a family.
pub fn base_model(family: &str) -> Arc<BaseModel> {
    open(&format!("models/{family}"))
}

pub fn pruned(family: &str, layers: &[usize]) -> Box<dyn Model> {
    let base = base_model(family);
    let plan =
        ModelConfig::default().plan(&BuildContext::new(&base.files.source.store, Some(&base))).unwrap();
    plan.spec.build(&BuildOptions::frozen(&Backend::CPU, layers)).unwrap()
}

/// Finds the gradients of cross-entropy on the next tokens and of the terms in `more`, and returns that loss.
pub fn cross_entropy(head: &Head, tape: Tape, batch: &Batch, predictions: &Predictions, more: &str) -> f64 {
    let terms = toml::from_str::<LossConfig>(&format!("cross_entropy = {{}}\n{more}")).unwrap().parts();
    let rows = Rows::next_token(batch);
    let pass = Pass {
        draws: None,
        batch,
        rows: &rows,
        features: None,
        guesses: &[],
        state: &RecurrentState::default(),
    };
    let step = Normalisers::of(&terms, &rows);
    let (scores, seeds) =
        Losses::new(&terms, Key::new(0)).score(head, predictions, &pass, None, Some(&step)).unwrap();
    tape.backward(seeds, &[]).unwrap();
    let tally = scores.read(&head.backend).unwrap();
    terms.iter().map(|(name, term)| term.weight() * tally.loss(name)).sum()
}
