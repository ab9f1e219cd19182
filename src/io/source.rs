//! A model's files, from a folder or from the hub.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::text::{from_json, read_json};
use super::weights::SINGLE;
use super::{HubFile, Repo, Store};
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Source {
    /// The folder or hub id, as the user knows it. Empty for a source that has no files.
    pub name: String,
    pub store: Store,
    repo: Option<Arc<Repo>>,
}

impl Source {
    /// Whether `name` has the form `model` or `owner/model`.
    pub fn could_be_hub_id(name: &str) -> bool {
        let word = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        name.splitn(2, '/').all(word)
    }

    pub fn folder(store: &Store, folder: &Path) -> Result<Self> {
        if folder.join("config.json").is_file() || store.stand_in(&folder.to_string_lossy()).is_some() {
            return Ok(Self { name: folder.to_string_lossy().into(), store: store.clone(), repo: None });
        }
        let problem = if folder.exists() { "is not a folder with a config.json" } else { "does not exist" };
        let hint = "name a Hugging Face model folder, a hub id such as `owner/model`, a run or a recipe";
        Err(Error::input(format!("{} {problem}", folder.display())).hint(hint))
    }

    /// A hub id if `name` has that form, and else a folder. Callers make folders' names absolute.
    pub fn open(store: &Store, name: &str, revision: Option<&str>) -> Result<Self> {
        Self::on_hub(store, name, revision, "config.json")?
            .map_or_else(|| Self::folder(store, Path::new(name)), Ok)
    }

    /// The same for a tokenizer, which needs no model beside it.
    pub fn tokenizer(store: &Store, name: &str, revision: Option<&str>) -> Result<Self> {
        let source = Self::on_hub(store, name, revision, "tokenizer.json")?
            .unwrap_or_else(|| Self { name: name.into(), ..Self::empty(store) });
        if source.has("tokenizer.json") || source.has("tekken.json") {
            return Ok(source);
        }
        Err(Error::input(format!("{name} has no tokenizer.json"))
            .hint("name a folder or a hub id that has one, `bpe`, or `char`"))
    }

    /// The folder around a file, whatever else it holds.
    pub fn around(store: &Store, file: &Path) -> Self {
        Self { name: file.parent().unwrap_or(file).to_string_lossy().into(), ..Self::empty(store) }
    }

    pub fn empty(store: &Store) -> Self {
        Self { name: String::new(), store: store.clone(), repo: None }
    }

    fn on_hub(store: &Store, name: &str, revision: Option<&str>, witness: &str) -> Result<Option<Self>> {
        if Self::could_be_hub_id(name) {
            let open = || Repo::open_model(store, name, revision, witness).map(Arc::new);
            let repo = store.shared(json!(["repository", name, revision, witness]), open)?;
            return Ok(Some(Self { name: name.into(), store: store.clone(), repo: Some(repo) }));
        }
        revision.map_or(Ok(None), |_| {
            Err(Error::input(format!("{name} is a folder, which has no revisions")).hint("remove `revision`"))
        })
    }

    pub fn commit(&self) -> Option<&str> {
        self.repo.as_ref().map(|repo| repo.commit())
    }

    /// Whether it is the weights of a run that has yet to finish. They count as not downloaded.
    fn is_awaited(&self, file: &str) -> bool {
        file == SINGLE && self.store.stand_in(&self.name).is_some()
    }

    fn local(&self, file: &str) -> Result<PathBuf> {
        let path = self.store.stand_in(&self.name).unwrap_or(self.name.clone().into()).join(file);
        if self.is_awaited(file) {
            Err(Error::input(format!("{} has not finished, so it has no weights yet", self.name))
                .hint("run it, or the recipe that builds on it"))
        } else if !self.name.is_empty() && path.is_file() {
            Ok(path)
        } else {
            Err(Error::input(format!("{} has no file {file}", self.name)))
        }
    }

    pub fn has(&self, file: &str) -> bool {
        self.repo
            .as_ref()
            .map_or_else(|| self.is_awaited(file) || self.local(file).is_ok(), |repo| repo.has(file))
    }

    pub fn needs_download(&self, file: &str) -> bool {
        self.is_awaited(file) || self.repo.as_ref().is_some_and(|repo| !repo.is_cached(file))
    }

    /// What `fetch` has yet to download of the file.
    pub fn download_bytes(&self, file: &str) -> u64 {
        self.repo.as_ref().and_then(|repo| repo.file(file).ok()).map_or(0, HubFile::download_bytes)
    }

    /// Identifies the file's contents without downloading it.
    pub fn hash(&self, file: &str) -> Result<String> {
        match &self.repo {
            Some(repo) => Ok(repo.file(file)?.oid().into()),
            None if self.is_awaited(file) => Ok(super::hash::of_json(&self.name.as_str().into())),
            None => self.store.pin(&self.local(file)?),
        }
    }

    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        self.repo.as_ref().map_or_else(|| self.local(file), |repo| repo.file(file)?.fetch(&self.store))
    }

    /// What `find` learns from its files, which the trials of a sweep learn once.
    pub fn shared<T: Clone + Send + 'static>(
        &self,
        what: Value,
        find: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.store.shared(json!([self.name, self.commit(), what]), find)
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let read = || {
            let path = self.fetch(file)?;
            Ok(Arc::new((read_json::<Value>(&path)?, path)))
        };
        let found = self.has(file).then(|| self.shared(json!(["json", file]), read)).transpose()?;
        found.map(|found| from_json(&found.0).map_err(|error| error.within(found.1.display()))).transpose()
    }
}
