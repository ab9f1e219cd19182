//! From a recipe's `path` and `sha256` to files.

use std::collections::HashMap;
use std::path::Path;

use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DataFile;
use super::search::Search;
use crate::error::{Error, Result};
use crate::io::{DatasetUrl, Repo, RepoKind, Store, hash};
use crate::redact;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(extend("format" = "path", "x-outside-id" = true))]
pub enum DataPath {
    One(String),
    Many(#[schemars(length(min = 1))] Vec<String>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
#[schemars(extend("x-outside-id" = true))]
pub enum Sha256s {
    One(String),
    Many(Vec<String>),
}

impl DataPath {
    pub fn entries_mut(&mut self) -> &mut [String] {
        match self {
            Self::One(entry) => std::slice::from_mut(entry),
            Self::Many(entries) => entries,
        }
    }

    /// The files that it names, in a fixed order.
    pub fn resolve(&self, store: &Store, sha256: Option<&Sha256s>, search: &Search) -> Result<Vec<DataFile>> {
        let limit = search.limit;
        let entries = match self {
            Self::One(entry) => std::slice::from_ref(entry),
            Self::Many(entries) => entries,
        };
        let pinned: Option<Vec<String>> = sha256.map(|hashes| match hashes {
            Sha256s::One(hash) => vec![hash.to_lowercase()],
            Sha256s::Many(hashes) => hashes.iter().map(|hash| hash.to_lowercase()).collect(),
        });
        if let Some(bad) = pinned.iter().flatten().find(|hash| !hash::is_sha256(hash)) {
            return Err(Error::input(format!("`{bad}` is not a SHA-256"))
                .hint("`sha256sum FILE` prints its 64 digits"));
        }
        let mut files = Vec::new();
        let mut repos = HashMap::new();
        for entry in entries {
            if entry.starts_with("hf://") {
                let url = DatasetUrl::parse(entry)?;
                let repo = repos
                    .entry((url.id.clone(), url.revision.clone()))
                    .or_insert_with(|| Repo::connect(RepoKind::Dataset, &url.id, url.revision.as_deref()));
                files.extend(search.on_hub(store, repo, &url)?);
            } else if let Some(name) = entry.strip_prefix("shipped://") {
                files.push(DataFile::shipped(name)?);
            } else if entry.contains("://") {
                let hash = pinned.as_ref().and_then(|pinned| pinned.get(files.len())).ok_or_else(|| {
                    Error::input(format!("{} has no `sha256`", redact::url(entry)))
                        .hint("add `sha256` beside `path`; `sha256sum FILE` prints it")
                })?;
                files.push(DataFile::at_url(store, entry, hash));
            } else {
                let paths = search.local(store, Path::new(entry))?;
                let hashed = paths.par_iter().take(limit.saturating_sub(files.len())).map(|path| {
                    store.monitor.check_stop()?;
                    Ok(DataFile::local(path, store.pin(path)?))
                });
                files.extend(hashed.collect::<Result<Vec<_>>>()?);
            }
        }
        files.truncate(limit);
        pinned.map_or(Ok(()), |pinned| check_pins(store, &files, &pinned[..limit.min(pinned.len())]))?;
        Ok(files)
    }
}

fn check_pins(store: &Store, files: &[DataFile], pinned: &[String]) -> Result<()> {
    let hint = "if you meant to use other data, change `sha256` or drop it with `--unset`";
    if files.len() != pinned.len() {
        return Err(Error::input(format!("`sha256` has {} hashes for {} files", pinned.len(), files.len()))
            .hint(hint));
    }
    for (file, pinned) in files.iter().zip(pinned) {
        let found = file.sha256(store, pinned)?;
        if found != *pinned {
            return Err(
                Error::input(format!("{} has the SHA-256 {found}, not {pinned}", file.name)).hint(hint)
            );
        }
    }
    Ok(())
}
