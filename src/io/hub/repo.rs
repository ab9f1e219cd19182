//! The files of a repository: listed by the hub a folder at a time, or by the cache when the hub cannot be reached.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::file::{HubFile, is_git_hash, listed_from_cache};
use super::remote::{ListedFile, Remote, RepoKind};
use crate::error::{Error, FileContext, Result};
use crate::io::download::env_flag;
use crate::io::{Store, atomic, hash, text};

pub struct Repo {
    remote: Arc<Remote>,
    /// Why the hub is not used, unless `HF_HUB_OFFLINE` is the reason.
    failure: Option<Error>,
    /// The folders listed so far.
    listings: Vec<Listing>,
    files: BTreeMap<String, HubFile>,
}

struct Listing {
    folder: String,
    recursive: bool,
    /// False if it has only the files that happen to be cached.
    complete: bool,
}

impl Repo {
    /// Resolves the revision to a commit, without listing any files.
    pub fn connect(kind: RepoKind, id: &str, revision: Option<&str>) -> Self {
        let cached = Remote::cached(kind, id, revision.unwrap_or("main"));
        let (remote, failure) = match (!env_flag("HF_HUB_OFFLINE")).then(|| cached.connect()) {
            Some(Ok(connected)) => (connected, None),
            Some(Err(failure)) => (cached, Some(failure)),
            None => (cached, None),
        };
        Self { remote: remote.into(), failure, listings: Vec::new(), files: BTreeMap::new() }
    }

    /// Opens a model and lists its files. If only the cache can be used, it must have one of the `marker_files`.
    pub fn open_model(
        store: &Store,
        id: &str,
        revision: Option<&str>,
        marker_files: &[&str],
    ) -> Result<Self> {
        let mut repo = Self::connect(RepoKind::Model, id, revision);
        repo.list(store, "", false)?;
        // transformers saves additional chat templates only together with this file.
        if repo.has("chat_template.jinja") {
            repo.list(store, "additional_chat_templates", false)?;
        }
        if !marker_files.iter().any(|file| repo.has(file))
            && let Some(error) = repo.unreachable(marker_files[0])
        {
            return Err(error);
        }
        repo.warn_of_failure(store);
        Ok(repo)
    }

    /// Adds the files in `folder`, which is empty for the root, unless an earlier listing covers it.
    /// Returns false if they are only those that happen to be cached.
    pub fn list(&mut self, store: &Store, folder: &str, recursive: bool) -> Result<bool> {
        let covers = |earlier: &&Listing| match earlier.recursive {
            true => Path::new(folder).starts_with(&earlier.folder),
            false => !recursive && earlier.folder == folder,
        };
        if let Some(earlier) = self.listings.iter().find(covers) {
            return Ok(earlier.complete);
        }
        let from_hub = self.hub_listing(store, folder, recursive);
        let complete = from_hub.is_some();
        for listed in from_hub.map_or_else(|| self.cached_files(store, folder), Ok)? {
            self.files.insert(listed.path.clone(), HubFile { remote: self.remote.clone(), listed });
        }
        self.listings.push(Listing { folder: folder.into(), recursive, complete });
        Ok(complete)
    }

    /// The hub's listing, fetched now or saved by an earlier command. A commit's files never change. With a saved
    /// listing, a folder names the same files offline, even if only some of them were downloaded.
    fn hub_listing(&mut self, store: &Store, folder: &str, recursive: bool) -> Option<Vec<ListedFile>> {
        let saved = self.saved_listing(store, folder, recursive);
        // The hub may mask a gated repository's hashes, so such a listing is reused only offline.
        let is_reusable = |files: &Vec<ListedFile>| {
            !self.remote.is_connected() || files.iter().all(|file| is_git_hash(&file.oid))
        };
        let files = match saved.as_deref().and_then(|path| text::read_json(path).ok()).filter(is_reusable) {
            Some(files) => files,
            None if !self.remote.is_connected() => return None,
            None => match self.remote.list(folder, recursive) {
                Ok(files) => {
                    if let Some(path) = saved.filter(|_| !files.is_empty()) {
                        // A cache that cannot be written costs only another request.
                        let _ = atomic::write_json(&path, &files);
                    }
                    files
                }
                Err(failure) => {
                    let Remote { kind, id, revision, .. } = &*self.remote;
                    self.remote = Remote::cached(*kind, id, revision).into();
                    self.failure = Some(failure);
                    return self.hub_listing(store, folder, recursive);
                }
            },
        };
        if self.remote.is_connected() {
            self.remote.remember_commit();
        }
        Some(files)
    }

    fn saved_listing(&self, store: &Store, folder: &str, recursive: bool) -> Option<PathBuf> {
        let Remote { kind, id, commit, .. } = &*self.remote;
        let id = if *kind == RepoKind::Model { format!("models/{id}") } else { id.clone() };
        let name = hash::of_json(&json!([id, commit, folder, recursive]));
        is_git_hash(commit).then(|| store.cache.join("listings-v1").join(name))
    }

    fn cached_files(&self, store: &Store, folder: &str) -> Result<Vec<ListedFile>> {
        let root = self.remote.snapshot();
        let pattern = Path::new(&glob::Pattern::escape(&root.join(folder).to_string_lossy())).join("**/*");
        let paths = glob::glob(&pattern.to_string_lossy()).reading(&root)?.flatten();
        let listed = |path: PathBuf| {
            listed_from_cache(
                store,
                &path,
                path.strip_prefix(&root).unwrap_or(&path).to_string_lossy().into(),
            )
        };
        paths.filter(|path| path.is_file()).map(listed).collect()
    }

    /// The error for a missing `name`, if only the cache can be used.
    pub fn unreachable(&self, name: &str) -> Option<Error> {
        let explain = || self.failure.clone().unwrap_or_else(|| self.remote.not_cached(name));
        (!self.remote.is_connected()).then(explain)
    }

    /// Warns that the cache is being used because the hub failed, if so.
    pub fn warn_of_failure(&self, store: &Store) {
        if let Some(failure) = &self.failure {
            store.monitor.warn(format!("{failure}; using the cached copy"));
        }
    }

    pub fn commit(&self) -> &str {
        &self.remote.commit
    }

    /// The paths of the files listed so far.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    pub fn is_cached(&self, name: &str) -> bool {
        self.remote.snapshot().join(name).exists()
    }

    pub fn file(&self, name: &str) -> Result<&HubFile> {
        self.files.get(name).ok_or_else(|| match self.remote.is_connected() {
            true => Error::input(format!("{} has no file {name}", self.remote.id)),
            false => self.remote.not_cached(name),
        })
    }
}
