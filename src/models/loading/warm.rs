//! `model.init`: weights to start from, matched to the model's tensors by name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::OnceLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::files::{SourceName, weight_files};
use crate::error::{Error, Result, once};
use crate::io::weights::{self, Stored};
use crate::io::{Source, Store, hash, torch};
use crate::models::decoder::HEAD;
use crate::models::spec::ModelSpec;
use crate::models::vocabulary::{self, Vocabulary};
use crate::ops::ParamSpec;

/// The weights of a checkpoint of runner's, and of a model from before safetensors.
const OTHER_FILES: [&str; 2] = ["weights.safetensors", "pytorch_model.bin"];
/// What `torch.compile` and data-parallel wrappers put before every name.
const WRAPPERS: [&str; 2] = ["_orig_mod.", "module."];

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WarmConfig {
    /// Weights to start from: a model's folder or hub id, a `.safetensors` file, or a `torch.save`
    /// file. A draft's folder also gives the sizes that the recipe leaves out, and its vocabulary.
    pub init: Option<SourceName>,
    /// A branch, tag or commit, if `init` is a hub id.
    #[schemars(extend("x-outside-id" = true))]
    pub init_revision: Option<String>,
    /// The dotted key of the weights in a `torch.save` file. By default the one of `model_state`,
    /// `model` and `state_dict` that exists.
    pub init_key: Option<String>,
    /// Replaces the beginnings of the stored names, such as `{ "transformer." = "" }`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub init_rename: BTreeMap<String, String>,
    /// For a tensor that `init` lacks or has in another shape: `error`; `skip` it; or `crop` it if
    /// it is only longer in its first dimension, and else skip it.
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

pub struct WarmStart {
    pub source: Source,
    /// The `config.json` beside the weights, or null.
    pub config: Value,
    pub hashes: BTreeMap<String, String>,
    pub settings: WarmConfig,
    files: BTreeSet<String>,
    stored: OnceLock<Vec<Stored>>,
    matched: OnceLock<BTreeMap<String, Stored>>,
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
                Err(Error::input(format!("`{key}` has no `init` beside it"))
                    .hint("remove it")
                    .key(format!("model.{key}")))
            });
        };
        self.find(store, name).map(Some).map_err(|error| error.key("model.init"))
    }

    fn find(&self, store: &Store, name: &str) -> Result<WarmStart> {
        let path = Path::new(name);
        let single = OTHER_FILES.map(|file| path.join(file)).into_iter().find(|file| file.is_file());
        let single =
            single.filter(|_| !path.join("config.json").exists()).or(path.is_file().then(|| path.into()));
        let (source, config, files) = match single {
            Some(file) => {
                let own = file.file_name().unwrap_or_default().to_string_lossy().into();
                (Source::around(store, &file), Value::Null, BTreeSet::from([own]))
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
        let all = settings.chain(files.iter().map(String::as_str));
        let hashes = all.map(|file| Ok((file.to_owned(), source.hash(file)?))).collect::<Result<_>>()?;
        let (stored, matched) = Default::default();
        Ok(WarmStart { source, config, hashes, settings: self.clone(), files, stored, matched })
    }
}

impl WarmStart {
    pub fn hash(&self) -> String {
        hash::of_json(&serde_json::json!(self.hashes))
    }

    /// Its model folder, unless it is a file on its own.
    pub fn folder(&self) -> Option<&Source> {
        (!self.config.is_null()).then_some(&self.source)
    }

    pub fn needs_download(&self) -> bool {
        self.files.iter().any(|file| self.source.needs_download(file))
    }

    pub fn download_bytes(&self) -> u64 {
        self.files.iter().map(|file| self.source.download_bytes(file)).sum()
    }

    fn name(&self) -> &str {
        self.settings.init.as_ref().map_or("", |name| &name.0)
    }

    /// Downloads the weights if need be.
    fn stored(&self) -> Result<&Vec<Stored>> {
        once(&self.stored, || {
            let (mut all, key) = (Vec::new(), self.settings.init_key.as_deref());
            for file in &self.files {
                let path = self.source.fetch(file)?;
                all.extend(match (is_safetensors(file), key) {
                    (true, None) => weights::list(&path)?.into_values().collect(),
                    (true, _) => {
                        return Err(
                            Error::input(format!("{file} has no nested dicts")).hint("remove `init_key`")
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
                // In reverse, the longest of the beginnings that fit comes first.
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

    /// The stored numbers of the model's tensors, once [`Self::fit`] has found them.
    pub fn matched(&self) -> &BTreeMap<String, Stored> {
        self.matched.get().expect("a warm start is fitted before it is used")
    }

    /// Matches its tensors to the model's. The first call returns a report.
    pub fn fit(&self, model: &dyn ModelSpec) -> Result<Option<String>> {
        if self.matched.get().is_some() {
            return Ok(None);
        }
        let unpacked = self.stored()?.iter().flat_map(|stored| model.unpack(stored.clone()));
        let (mut found, mut matched): (BTreeMap<String, Stored>, _) = (unpacked.collect(), BTreeMap::new());
        let (mode, mut cropped, mut skipped, mut absent) =
            (self.settings.init_mismatch, Vec::new(), Vec::new(), Vec::new());
        let refuse = |problem: String| {
            Error::input(format!("{} {problem}", self.name())).hint(
                "match the model's sizes, change names with `init_rename`, or set `init_mismatch = \"skip\"`",
            )
        };
        for ParamSpec { name, alias, shape, .. } in model.tensors() {
            let tied = alias.and_then(|alias| found.remove(&alias));
            let Some(stored) = found.remove(&name).or(tied) else {
                // A pretrained model has a tensor of its own to keep.
                if mode == Mismatch::Error && model.seed().is_some() {
                    return Err(refuse(format!("lacks {name}")));
                }
                absent.push(name);
                continue;
            };
            stored.dtype()?;
            // The rows of a draft's own head stand for the tokens of another vocabulary.
            let crops = mode == Mismatch::Crop && (name != HEAD || model.drafting().target_layers.is_empty());
            let shapes = format!("{name} as {:?}, and the model as {shape:?}", stored.shape);
            if stored.shape == shape {
                matched.insert(name, stored);
            } else if mode == Mismatch::Error {
                return Err(refuse(format!("has {shapes}")));
            } else if crops && stored.shape.get(1..) == Some(&shape[1..]) && stored.shape[0] > shape[0] {
                cropped.push(format!("{name} {:?} to {shape:?}", stored.shape));
                matched.insert(name, stored.cropped(shape[0]));
            } else {
                skipped.push(format!("{name} {:?}, not {shape:?}", stored.shape));
            }
        }
        found.retain(|name, _| ![vocabulary::OFFSETS, vocabulary::MEMBERS].contains(&name.as_str()));
        let (ignored, unknown): (Vec<String>, Vec<String>) =
            found.into_keys().partition(|name| model.ignores(name));
        if matched.is_empty() {
            return Err(refuse(format!(
                "has no tensor that fits the model; it has {}",
                listed(&[skipped, unknown].concat())
            )));
        } else if !unknown.is_empty() {
            let warning =
                format!("{} has tensors that the model has no place for: {}", self.name(), listed(&unknown));
            self.source.store.monitor.warn(warning);
        }
        let mut report =
            format!("init from {}: loaded {} tensors", self.name(), matched.len() - cropped.len());
        let ignored = [ignored, unknown].concat();
        for (what, names) in
            [("cropped", cropped), ("skipped", skipped), ("found nothing for", absent), ("ignored", ignored)]
        {
            report.extend(
                (!names.is_empty()).then(|| format!("\n  {what} {}: {}", names.len(), listed(&names))),
            );
        }
        for file in self.files.iter().filter(|file| !is_safetensors(file)) {
            let read = torch::integer(&self.source.fetch(file)?, &["config", "tokens_processed"])?
                .filter(|&read| read > 0);
            report.extend(read.map(|read| {
                format!("\n  it had read {read} tokens; `data.start_token = {read}` goes on from there")
            }));
        }
        _ = self.matched.set(matched);
        Ok(Some(report))
    }
}

fn is_safetensors(file: &str) -> bool {
    file.to_lowercase().ends_with(".safetensors")
}

fn listed(names: &[String]) -> String {
    const SHOWN: usize = 16;
    names[..names.len().min(SHOWN)].join("; ") + if names.len() > SHOWN { "; ..." } else { "" }
}
