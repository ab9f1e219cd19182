//! Fixtures for unit tests.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::model::Repository;
use crate::store::Store;

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

/// One of the tiny models. They are too small to use the cache.
pub fn repository(name: &str) -> Arc<Repository> {
    Repository::folder(&Store::temporary().0, &fixture("models").join(name)).unwrap()
}
