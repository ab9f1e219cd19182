//! The files of a model that results depend on: which they are, and their hashes. It reads no weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::{Arc, OnceLock};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::adapter;
use crate::data::tokenizer::{self, Tokenizer};
use crate::error::{Error, Result, once};
use crate::io::weights::{INDEX, PICKLED, SINGLE, WEIGHTS};
use crate::io::{Source, hash, text};
use crate::models::vocabulary;

/// A folder, a hub id, a run, a sweep or a recipe.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("format" = "source", "x-outside-id" = true))]
pub struct SourceName(pub String);

pub struct ModelFiles {
    pub source: Source,
    /// For messages: the hub id, the name of the run that exported it, or the folder's name.
    pub name: String,
    pub hashes: BTreeMap<String, String>,
    /// Empty for a model from scratch, whose source supplies only the tokenizer.
    pub weight_files: BTreeSet<String>,
    tokenizer: OnceLock<Option<Arc<dyn Tokenizer>>>,
}

impl ModelFiles {
    pub fn of_checkpoint(source: Source) -> Result<Arc<Self>> {
        let folder = Path::new(&source.name).file_name().filter(|_| source.commit().is_none());
        let name = folder.map_or_else(|| source.name.clone(), |name| name.to_string_lossy().into());
        // A run's `model/` is shown under the name of its run.
        let run = if name == "model" { run_name(Path::new(&source.name)) } else { None };
        Self::new(run.unwrap_or(name), weight_files(&source)?, source)
    }

    pub fn from_scratch(model_type: &str, tokenizer: Source) -> Result<Arc<Self>> {
        Self::new(format!("{model_type} from scratch"), BTreeSet::new(), tokenizer)
    }

    fn new(name: String, weight_files: BTreeSet<String>, source: Source) -> Result<Arc<Self>> {
        let adapter_files = if weight_files.is_empty() { Vec::new() } else { adapter::files(&source)? };
        let settings =
            ["config.json", "generation_config.json", vocabulary::FILE].into_iter().chain(tokenizer::FILES);
        let files = settings
            .filter(|file| source.has(file))
            .chain(weight_files.iter().map(String::as_str))
            .chain(adapter_files);
        let hashes = files.map(|file| Ok((file.to_owned(), source.hash(file)?))).collect::<Result<_>>()?;
        Ok(Arc::new(Self { source, name, hashes, weight_files, tokenizer: OnceLock::new() }))
    }

    pub fn is_from_scratch(&self) -> bool {
        self.weight_files.is_empty()
    }

    pub fn needs_download(&self) -> bool {
        self.weight_files.iter().any(|file| self.source.needs_download(file))
    }

    pub fn download_bytes(&self) -> u64 {
        self.weight_files.iter().map(|file| self.source.download_bytes(file)).sum()
    }

    pub fn tokenizer(&self) -> Result<Option<Arc<dyn Tokenizer>>> {
        once(&self.tokenizer, || tokenizer::open(&self.source)).cloned()
    }

    /// Refuses a draft whose token ids mean something else than this model's.
    pub fn check_draft(&self, draft: &Self, vocab_size: usize) -> Result<()> {
        if std::ptr::eq(self, draft) {
            return Ok(());
        }
        let (Some(ours), Some(theirs)) = (self.tokenizer()?, draft.tokenizer()?) else { return Ok(()) };
        tokenizer::first_difference(&*ours, &*theirs, vocab_size).map_or(Ok(()), |difference| {
            let target = &self.source.name;
            let draft = &draft.source.name;
            Err(Error::input(format!(
                "the target {target} and the model {draft} have different tokenizers: {difference}"
            ))
            .hint("a draft must share its target's tokenizer"))
        })
    }
}

/// The name in the `summary.json` beside a model folder.
fn run_name(model_folder: &Path) -> Option<String> {
    let summary: serde_json::Value = text::read_json(&model_folder.with_file_name("summary.json")).ok()?;
    summary["name"].as_str().map(String::from)
}

pub(super) fn is_safetensors(file: &str) -> bool {
    file.to_lowercase().ends_with(".safetensors")
}

/// Identifies the contents of a model's weight files.
pub fn weights_hash(source: &Source) -> Result<String> {
    let each = weight_files(source)?.into_iter().map(|file| source.hash(&file));
    Ok(hash::of_json(&each.collect::<Result<_>>()?))
}

pub fn weight_files(source: &Source) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let Some(file) = WEIGHTS.into_iter().find(|file| source.has(file)) else {
        return Err(Error::input(format!(
            "{} has no weights: found neither {SINGLE} nor {INDEX} nor {PICKLED}",
            source.name
        ))
        .hint("save the weights with `save_pretrained`; to work offline, download them first"));
    };
    let Some(index) = file.ends_with(".json").then(|| source.json::<Index>(file)).transpose()?.flatten()
    else {
        return Ok([file.into()].into());
    };
    let files: BTreeSet<String> = index.weight_map.into_values().collect();
    match files
        .iter()
        .find(|file| !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))))
    {
        Some(shard) => {
            Err(Error::input(format!("{}/{file} names {shard}, which is outside the folder", source.name)))
        }
        None => Ok(files),
    }
}
