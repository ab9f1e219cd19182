//! Where a stage keeps its output.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::io::{Store, hash};

#[derive(Clone)]
pub struct Entry {
    pub key: String,
    pub folder: PathBuf,
    pub store: Store,
}

impl Entry {
    /// `identity` holds the resolved value of everything that the output depends on. A setting added after the stage's
    /// release is included only when it is enabled, so that existing caches stay valid. A stage raises its `revision`
    /// when the same inputs start to give a different output.
    pub fn new(store: &Store, stage: &str, revision: u32, identity: Value) -> Self {
        let key = format!("{stage}-{}", &hash::of_json(&json!([revision, identity]))[..24]);
        store.note_stage(&key);
        Self { folder: store.stages().join(&key), key, store: store.clone() }
    }

    /// Whether `name` has the form of a stage's folder, as opposed to something that a user put in the cache.
    pub fn is_key(name: &str) -> bool {
        name.split_once('-').is_some_and(|(stage, hash)| {
            stage.bytes().all(|byte| byte.is_ascii_lowercase())
                && hash.len() == 24
                && hex::decode(hash).is_ok()
        })
    }
}
