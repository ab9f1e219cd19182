//! A model's files, from a folder or from the hub.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::text::{from_json, read_json};
use super::weights::{SINGLE, WEIGHTS};
use super::{HubFile, Repo, Store};
use crate::error::{Error, Result};

/// The file that marks a PEFT adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The subfolder of an adapter that holds its base model, if that model exists nowhere else.
pub const OWN_BASE: &str = "base";
const CONFIGS: [&str; 2] = ["config.json", ADAPTER_CONFIG];
/// The name prefixes of a tokenizer's files.
const TOKENIZER_FILES: [&str; 7] =
    ["tokenizer", "special_tokens", "added_tokens", "chat_template", "additional_chat", "vocab.", "merges."];

#[derive(Clone)]
pub struct Source {
    /// The folder or hub id, as the user knows it. Empty for a source that has no files.
    pub name: String,
    pub store: Store,
    repo: Option<Arc<Repo>>,
    /// For an adapter without weights beside it, its base model, which provides the files that the adapter lacks.
    base: Option<Arc<Source>>,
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
        Self::folder_without_base(store, folder)?.with_base()
    }

    fn folder_without_base(store: &Store, folder: &Path) -> Result<Self> {
        if CONFIGS.iter().any(|file| folder.join(file).is_file())
            || store.stand_in(&folder.to_string_lossy()).is_some()
        {
            return Ok(Self { name: folder.to_string_lossy().into(), ..Self::empty(store) });
        }
        let problem = if folder.exists() { "is not a folder with a config.json" } else { "does not exist" };
        let hint = "name a Hugging Face model folder, a hub id such as `owner/model`, a run or a recipe";
        Err(Error::input(format!("{} {problem}", folder.display())).hint(hint))
    }

    /// Opens a hub id if `name` has that form, and otherwise a folder. Callers pass folders as absolute paths.
    pub fn open(store: &Store, name: &str, revision: Option<&str>) -> Result<Self> {
        Self::open_without_base(store, name, revision)?.with_base()
    }

    fn open_without_base(store: &Store, name: &str, revision: Option<&str>) -> Result<Self> {
        Self::on_hub(store, name, revision, &CONFIGS)?
            .map_or_else(|| Self::folder_without_base(store, Path::new(name)), Ok)
    }

    pub fn is_adapter(&self) -> bool {
        self.has(ADAPTER_CONFIG)
    }

    /// Attaches the base model that an adapter names, unless the source has full weights too.
    fn with_base(self) -> Result<Self> {
        let Some(config) = self.json::<Value>(ADAPTER_CONFIG)? else { return Ok(self) };
        if WEIGHTS.iter().any(|file| self.has(file)) {
            return Ok(self);
        }
        let place = format!("{}/{ADAPTER_CONFIG}", self.name);
        let hint = "set `base_model_name_or_path` there to the base model's folder or hub id";
        let Some(name) = config["base_model_name_or_path"].as_str().filter(|name| !name.is_empty()) else {
            return Err(Error::input(format!("{place} names no base model")).hint(hint));
        };
        let base = match &self.local_bases(name)[..] {
            [folder] => Self::folder_without_base(&self.store, folder),
            [] if Self::could_be_hub_id(name) => {
                Self::open_without_base(&self.store, name, config["revision"].as_str())
            }
            [] => Err(Error::input(format!("{name} is not a folder with a config.json")).hint(hint)),
            [first, second, ..] => Err(Error::input(format!(
                "{name} is ambiguous: it may be {} or {}",
                first.display(),
                second.display()
            ))
            .hint("set `base_model_name_or_path` there to the base model's absolute path")),
        };
        let base = base.map_err(|error| error.within(format!("the base model of {place}")))?;
        if base.is_adapter() {
            return Err(Error::input(format!("the base model of {place} is an adapter too"))
                .hint("merge that one into its own base first"));
        }
        Ok(Self { base: Some(base.into()), ..self })
    }

    /// PEFT records the base model's path as it was typed, without the working directory. So the path is tried from
    /// each of the adapter's ancestor folders and from the working directory. A run's own merged model is never its
    /// adapter's base.
    fn local_bases(&self, name: &str) -> Vec<PathBuf> {
        let Some(adapter) = std::path::absolute(&self.name).ok().filter(|_| self.repo.is_none()) else {
            return Vec::new();
        };
        let is_model = |folder: &Path| folder.join("config.json").is_file() && !same_folder(folder, &adapter);
        if name.ends_with(&format!("/{OWN_BASE}")) && is_model(&adapter.join(OWN_BASE)) {
            return vec![adapter.join(OWN_BASE)];
        }
        let is_merged = |folder: &Path| {
            same_folder(&folder.join(".."), &adapter.join(".."))
                && adapter.with_file_name("lock.json").is_file()
                && folder.join("lineage.json").is_file()
        };
        let starts = adapter.ancestors().map(PathBuf::from).chain(std::env::current_dir().ok());
        let folders =
            starts.map(|start| start.join(name)).filter(|folder| is_model(folder) && !is_merged(folder));
        folders.unique_by(|folder| folder.canonicalize().ok()).collect()
    }

    /// The base model, if `file` must come from there. A tokenizer's files all come from one of the two sources.
    fn base_providing(&self, file: &str) -> Option<&Self> {
        let base = self.base.as_deref()?;
        let is_own_tokenizer = self.has_own_file("tokenizer.json")
            && TOKENIZER_FILES.iter().any(|start| file.starts_with(start));
        (!self.has_own_file(file) && !is_own_tokenizer).then_some(base)
    }

    /// Opens a tokenizer's folder or hub id, which need not have a model.
    pub fn tokenizer(store: &Store, name: &str, revision: Option<&str>) -> Result<Self> {
        let source = Self::on_hub(store, name, revision, &["tokenizer.json"])?
            .unwrap_or_else(|| Self { name: name.into(), ..Self::empty(store) });
        if source.has("tokenizer.json") || source.has("tekken.json") {
            return Ok(source);
        }
        Err(Error::input(format!("{name} has no tokenizer.json"))
            .hint("name a folder or a hub id that has one, `bpe`, or `char`"))
    }

    /// The folder that contains `file`, whatever else it holds.
    pub fn around(store: &Store, file: &Path) -> Self {
        Self { name: file.parent().unwrap_or(file).to_string_lossy().into(), ..Self::empty(store) }
    }

    pub fn empty(store: &Store) -> Self {
        Self { name: String::new(), store: store.clone(), repo: None, base: None }
    }

    fn on_hub(
        store: &Store,
        name: &str,
        revision: Option<&str>,
        marker_files: &[&str],
    ) -> Result<Option<Self>> {
        if Self::could_be_hub_id(name) {
            let open = || Repo::open_model(store, name, revision, marker_files).map(Arc::new);
            let repo = store.shared(json!(["repository", name, revision, marker_files]), open)?;
            return Ok(Some(Self { name: name.into(), repo: Some(repo), ..Self::empty(store) }));
        }
        if revision.is_some() {
            return Err(
                Error::input(format!("{name} is a folder, which has no revisions")).hint("remove `revision`")
            );
        }
        Ok(None)
    }

    pub fn commit(&self) -> Option<&str> {
        self.repo.as_ref().map(|repo| repo.commit())
    }

    /// Whether `file` is the weights of a parent run that has not finished. They count as not downloaded.
    fn is_unfinished_weights(&self, file: &str) -> bool {
        file == SINGLE && self.store.stand_in(&self.name).is_some()
    }

    fn local(&self, file: &str) -> Result<PathBuf> {
        let path = self.store.stand_in(&self.name).unwrap_or(self.name.clone().into()).join(file);
        if self.is_unfinished_weights(file) {
            Err(Error::input(format!("{} has not finished, so it has no weights yet", self.name))
                .hint("run it, or the recipe that builds on it"))
        } else if !self.name.is_empty() && path.is_file() {
            Ok(path)
        } else {
            Err(Error::input(format!("{} has no file {file}", self.name)))
        }
    }

    pub fn has(&self, file: &str) -> bool {
        self.base_providing(file).unwrap_or(self).has_own_file(file)
    }

    fn has_own_file(&self, file: &str) -> bool {
        self.repo.as_ref().map_or_else(
            || self.is_unfinished_weights(file) || self.local(file).is_ok(),
            |repo| repo.has(file),
        )
    }

    pub fn needs_download(&self, file: &str) -> bool {
        let source = self.base_providing(file).unwrap_or(self);
        source.is_unfinished_weights(file) || source.repo.as_ref().is_some_and(|repo| !repo.is_cached(file))
    }

    /// What `fetch` has yet to download of the file.
    pub fn download_bytes(&self, file: &str) -> u64 {
        self.base_providing(file)
            .unwrap_or(self)
            .repo
            .as_ref()
            .and_then(|repo| repo.file(file).ok())
            .map_or(0, HubFile::download_bytes)
    }

    /// Identifies the file's contents without downloading it.
    pub fn hash(&self, file: &str) -> Result<String> {
        match &self.repo {
            _ if let Some(base) = self.base_providing(file) => base.hash(file),
            Some(repo) => Ok(repo.file(file)?.oid().into()),
            None if self.is_unfinished_weights(file) => Ok(super::hash::of_json(&self.name.as_str().into())),
            None => self.store.pin(&self.local(file)?),
        }
    }

    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        let source = self.base_providing(file).unwrap_or(self);
        source.repo.as_ref().map_or_else(|| source.local(file), |repo| repo.file(file)?.fetch(&self.store))
    }

    /// Memoizes what `find` reads from its files, so that a sweep's trials read it once.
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
        if !self.has(file) {
            return Ok(None);
        }
        let found = self.shared(json!(["json", file]), read)?;
        let (value, path) = &*found;
        from_json(value).map(Some).map_err(|error| error.within(path.display()))
    }
}

fn same_folder(a: &Path, b: &Path) -> bool {
    a.canonicalize().ok() == b.canonicalize().ok()
}
