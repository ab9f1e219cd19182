//! `model.init`, the warm start: finding its weights, its config and its draft vocabulary.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::OnceLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::adapter;
use super::files::{SourceName, is_safetensors, weight_files};
use super::lineage::Lineage;
use crate::error::{Error, Result, once};
use crate::io::weights::{self, PICKLED, Stored};
use crate::io::{Source, Store, hash, text, torch};
use crate::models::vocabulary::{self, Vocabulary};

/// The weight files of a runner checkpoint, and of a PyTorch model without safetensors.
const OTHER_FILES: [&str; 2] = ["weights.safetensors", PICKLED];
/// What `torch.compile` and data-parallel wrappers put before every name.
const WRAPPERS: [&str; 2] = ["_orig_mod.", "module."];

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WarmConfig {
    /// Initial weights: a model folder or hub id, a run, a sweep, a recipe, a `.safetensors` file, or a `torch.save`
    /// file. A folder or a run's checkpoint also supplies the `[model]` keys that the recipe leaves out, and a
    /// draft's vocabulary.
    pub init: Option<SourceName>,
    /// A branch, tag or commit, if `init` is a hub id.
    #[schemars(extend("x-outside-id" = true))]
    pub init_revision: Option<String>,
    /// The dotted key of the state dict inside a `torch.save` file. By default whichever of `model_state`, `model`
    /// and `state_dict` exists.
    pub init_key: Option<String>,
    /// Replaces prefixes of the stored tensor names, such as `{ "transformer." = "" }`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub init_rename: BTreeMap<String, String>,
    /// What to do when `init` does not match the model: a tensor is missing, unexpected or has another shape, or a
    /// setting differs. `error` stops. `skip` loads only the tensors that match. `crop` also loads the first rows of
    /// a tensor that is larger only in its first dimension.
    pub init_mismatch: Mismatch,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mismatch {
    #[default]
    Error,
    Skip,
    Crop,
}

impl WarmConfig {
    /// Whether `init` must supply every tensor, so that none is left at random.
    pub fn requires_every_tensor(&self) -> bool {
        matches!(self.init_mismatch, Mismatch::Error)
    }
}

pub struct WarmStart {
    pub source: Source,
    /// The `config.json` beside the weights, or that of their checkpoint's run; or null.
    pub config: Value,
    pub hashes: BTreeMap<String, String>,
    pub settings: WarmConfig,
    /// Set if the weights are from a runner checkpoint.
    pub(super) checkpoint: Option<CheckpointOrigin>,
    /// The source layers that the model kept, if that is recorded.
    pub(super) layers: Option<Vec<usize>>,
    files: BTreeSet<String>,
    stored: OnceLock<Vec<Stored>>,
}

/// What a checkpoint's `state.json` says of its weights.
#[derive(Deserialize)]
pub(super) struct CheckpointOrigin {
    /// It begins with the model's identity.
    pub source: String,
    layers: Vec<usize>,
    vocabulary: Option<Vocabulary>,
}

impl CheckpointOrigin {
    fn beside(weights: &Path) -> Result<Option<Self>> {
        let state = weights.with_file_name("state.json");
        if !state.is_file() || !weights.with_file_name("optimizer.safetensors").is_file() {
            return Ok(None);
        }
        let origin = text::from_json(&text::read_json::<Value>(&state)?["state"]["origin"]);
        origin.map_err(|error| error.within(state.display()))
    }
}

/// The config of the run that a checkpoint lies in, or null.
fn config_of_run(weights: &Path) -> Result<Value> {
    let Some(run) = weights.ancestors().nth(3).filter(|run| run.join("lock.json").is_file()) else {
        return Ok(Value::Null);
    };
    let exported = run.join("model/config.json");
    match Lineage::read(run)? {
        Some(lineage) => Ok(lineage.config),
        None if exported.is_file() => text::read_json(&exported),
        None => Ok(Value::Null),
    }
}

impl WarmConfig {
    /// Reads no weights.
    pub fn open(&self, store: &Store) -> Result<Option<WarmStart>> {
        let Some(SourceName(name)) = &self.init else {
            let set = [
                ("init_revision", self.init_revision.is_some()),
                ("init_key", self.init_key.is_some()),
                ("init_rename", !self.init_rename.is_empty()),
                ("init_mismatch", self.init_mismatch != Mismatch::Error),
            ];
            return set.iter().find(|(_, set)| *set).map_or(Ok(None), |(key, _)| {
                Err(Error::input(format!("`{key}` is set, but `init` is not"))
                    .hint("set `model.init`, or remove this key")
                    .key(format!("model.{key}")))
            });
        };
        self.find(store, name).map(Some).map_err(|error| error.key("model.init"))
    }

    fn find(&self, store: &Store, name: &str) -> Result<WarmStart> {
        let path = Path::new(name);
        let is_file = path.is_file() && store.stand_in(name).is_none();
        let single = OTHER_FILES.map(|file| path.join(file)).into_iter().find(|file| file.is_file());
        let single = single.filter(|_| !path.join("config.json").exists()).or(is_file.then(|| path.into()));
        let checkpoint = single.as_deref().map(CheckpointOrigin::beside).transpose()?.flatten();
        let (source, config, files) = match single {
            Some(file) => {
                let own = file.file_name().unwrap_or_default().to_string_lossy().into();
                let config = if checkpoint.is_some() { config_of_run(&file)? } else { Value::Null };
                (Source::around(store, &file), config, BTreeSet::from([own]))
            }
            None if path
                .extension()
                .is_some_and(|end| ["pt", "pth", "bin", "safetensors"].iter().any(|known| end == *known))
                && !path.exists() =>
            {
                return Err(Error::input(format!("{name} does not exist")));
            }
            None => {
                let source = Source::open(store, name, self.init_revision.as_deref())?;
                let other =
                    OTHER_FILES.into_iter().find(|file| source.has(file)).map(|file| [file.into()].into());
                let files = weight_files(&source).or_else(|error| other.ok_or(error))?;
                (source.clone(), source.json("config.json")?.unwrap_or_default(), files)
            }
        };
        let settings = ["config.json", vocabulary::FILE]
            .into_iter()
            .filter(|file| !config.is_null() && source.has(file));
        let state = checkpoint.as_ref().and_then(|origin| origin.vocabulary.as_ref()).map(|_| "state.json");
        let adapter = if config.is_null() { Vec::new() } else { adapter::files(&source)? };
        let all = settings.chain(state).chain(adapter).chain(files.iter().map(String::as_str));
        let hashes = all.map(|file| Ok((file.to_owned(), source.hash(file)?))).collect::<Result<_>>()?;
        let lineage =
            source.commit().is_none().then(|| Lineage::read(source.name.as_ref())).transpose()?.flatten();
        let layers =
            checkpoint.as_ref().map(|origin| origin.layers.clone()).or(lineage.map(|own| own.layers));
        let settings = self.clone();
        Ok(WarmStart { source, config, hashes, settings, checkpoint, layers, files, stored: OnceLock::new() })
    }
}

impl WarmStart {
    pub fn hash(&self) -> String {
        hash::of_json(&serde_json::json!(self.hashes))
    }

    /// Its model folder, unless it is a file on its own.
    pub fn folder(&self) -> Option<&Source> {
        (!self.config.is_null() && self.checkpoint.is_none()).then_some(&self.source)
    }

    pub fn kept_layers(&self) -> Option<&Vec<usize>> {
        self.layers.as_ref()
    }

    pub fn needs_download(&self) -> bool {
        self.files.iter().any(|file| self.source.needs_download(file))
    }

    pub fn download_bytes(&self) -> u64 {
        self.files.iter().map(|file| self.source.download_bytes(file)).sum()
    }

    pub(super) fn name(&self) -> &str {
        self.settings.init.as_ref().map_or("", |name| &name.0)
    }

    /// Downloads the weights if need be.
    pub(super) fn stored(&self) -> Result<&Vec<Stored>> {
        once(&self.stored, || {
            let mut all = Vec::new();
            let key = self.settings.init_key.as_deref();
            for file in &self.files {
                let path = self.source.fetch(file)?;
                all.extend(match (is_safetensors(file), key) {
                    (true, None) => weights::list(&path)?.into_values().collect(),
                    (true, _) => {
                        return Err(
                            Error::input(format!("`init_key` selects a nested dict of a `torch.save` file, but {file} is a safetensors file")).hint("remove `init_key`")
                        );
                    }
                    (false, _) => torch::state(&path, key)?,
                });
            }
            for Stored { name, .. } in &mut all {
                *name = WRAPPERS
                    .iter()
                    .fold(name.as_str(), |name, wrapper| name.trim_start_matches(wrapper))
                    .into();
                // In reverse order, the longest matching prefix comes first.
                let mut renames = self.settings.init_rename.iter().rev();
                let renamed =
                    renames.find_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old.as_str())?)));
                *name = renamed.unwrap_or(name.clone());
            }
            Ok(all)
        })
    }

    /// The draft vocabulary that its weights were trained with, for a target of `vocab` tokens.
    pub fn vocabulary(&self, vocab: usize) -> Result<Option<Vocabulary>> {
        if let Some(origin) = &self.checkpoint {
            return Ok(origin
                .vocabulary
                .clone()
                .filter(|own| own.ids().iter().all(|&id| (id as usize) < vocab)));
        }
        let found = match self.stored()?.iter().find(|stored| stored.name == vocabulary::OFFSETS) {
            Some(offsets) => Some(Vocabulary::from_offsets(offsets, vocab)?),
            None if self.config["draft_vocab_size"].as_u64().is_some_and(|size| size < vocab as u64) => {
                return Err(Error::input(format!(
                    "{} has a `draft_vocab_size`, but no `d2t` to say which tokens those are",
                    self.name()
                )));
            }
            None if self.config.is_null() => None,
            None => Vocabulary::read(&self.source, vocab)?,
        };
        Ok(found.filter(|found| found.len() < vocab))
    }

    /// How many tokens a checkpoint of the original Fractus code was trained on.
    pub(super) fn tokens_processed(&self) -> Result<Option<u64>> {
        let Some(file) = self.files.iter().find(|file| !is_safetensors(file)) else { return Ok(None) };
        let read = torch::integer(&self.source.fetch(file)?, &["config", "tokens_processed"])?;
        Ok(read.and_then(|read| u64::try_from(read).ok()).filter(|&read| read > 0))
    }
}
