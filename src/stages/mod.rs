//! Stages: preparation that is a pure function of its settings and inputs, cached under their hash,
//! and shared by every run.

mod answer;
mod rank;
mod shelf;
mod tokenize;

use std::path::PathBuf;

pub use answer::Answer;
pub use rank::Rank;
pub use shelf::Counts;
pub use tokenize::Tokenize;

use crate::store::{Store, hash};

/// Part of every stage's key. Raise it when a stage's output would change for the same inputs.
const REVISION: u32 = 1;

/// Where a stage keeps its output.
#[derive(Clone)]
pub struct Entry {
    pub key: String,
    pub folder: PathBuf,
    store: Store,
}

impl Entry {
    /// `identity` holds everything that the output depends on.
    fn new(store: &Store, stage: &str, identity: serde_json::Value) -> Self {
        let key = format!("{stage}-{}", &hash::of_json(&serde_json::json!([REVISION, identity]))[..24]);
        Self { folder: store.cache.join("stages").join(&key), key, store: store.clone() }
    }
}
