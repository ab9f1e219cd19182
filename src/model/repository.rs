//! A Hugging Face model folder, real or made up from a seed: its config, its weights and its tokenizer.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::decoder::{Decoder, DecoderConfig};
use super::layout::{self, Layout};
use super::scratch::Init;
use super::voxtral::AudioConfig;
use super::weights::weight_files;
use super::{Build, ModelKind, vocabulary};
use crate::data::tokenizer::{self, Tokenizer};
use crate::error::{Error, Result};
use crate::ops::{Backend, Param, ParamSpec, WeakParam};
use crate::store::weights::Stored;
use crate::store::{Source, Store, hash, text};

/// A folder or a hub id.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("format" = "source", "x-outside-id" = true))]
pub struct SourceName(pub String);

/// The frozen model that a draft imitates.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TargetConfig {
    /// A folder or a hub id.
    pub source: SourceName,
    /// A branch, tag or commit of a hub source.
    #[schemars(extend("x-outside-id" = true))]
    pub revision: Option<String>,
}

pub struct Repository {
    pub source: Source,
    /// `config.json`, as it is written.
    pub config: Value,
    pub decoder: DecoderConfig,
    /// Set if it takes audio.
    pub audio: Option<AudioConfig>,
    pub(super) layout: &'static dyn Layout,
    /// The tokens that end an answer.
    pub stop_tokens: Vec<u32>,
    /// The hash of each file that results depend on.
    pub hashes: BTreeMap<String, String>,
    /// Set if its weights are drawn, not read. Its source then gives only the tokenizer.
    pub init: Option<Init>,
    pub(super) weight_files: BTreeSet<String>,
    /// By decoder-relative name, once the headers have been read.
    pub(super) tensors: OnceLock<BTreeMap<String, Stored>>,
    tokenizer: OnceLock<Option<Arc<dyn Tokenizer>>>,
    /// Frozen weights that some model holds, so that a draft and its target share them.
    in_memory: Mutex<HashMap<String, WeakParam>>,
}

impl Repository {
    /// Reads the configs, and no weights.
    pub fn open(store: &Store, name: &str, revision: Option<&str>) -> Result<Arc<Self>> {
        Self::stored(Source::open(store, name, revision)?)
    }

    #[cfg(test)]
    pub fn folder(store: &Store, folder: &Path) -> Result<Arc<Self>> {
        Self::stored(Source::folder(store, folder)?)
    }

    fn stored(source: Source) -> Result<Arc<Self>> {
        let config = source.json("config.json")?.unwrap_or_default();
        if ModelKind::of(&config).is_some() {
            return Err(Error::input(format!(
                "{} is not an ordinary decoder, so it cannot be a target",
                source.name
            ))
            .hint("give it to `model.init`, or to `--draft`"));
        }
        Self::new(source, config, None)
    }

    pub(super) fn seeded(tokenizer: Source, config: Value, init: Init) -> Result<Arc<Self>> {
        Self::new(tokenizer, config, Some(init))
    }

    fn new(source: Source, config: Value, init: Option<Init>) -> Result<Arc<Self>> {
        let layout = layout::of(&config);
        let place = init.map_or_else(|| format!("{}/config.json", source.name), |_| "[model]".into());
        let decoder = layout.decoder(&config).map_err(|error| error.within(&place))?;
        let audio = layout.audio(&config, &decoder).map_err(|error| error.within(&place))?;
        let generation: Value = source.json("generation_config.json")?.unwrap_or_default();
        let stop_tokens = match [&generation, &config, &config["text_config"]]
            .map(|file| &file["eos_token_id"])
            .into_iter()
            .find(|ids| !ids.is_null())
        {
            Some(ids @ Value::Array(_)) => text::from_json(ids),
            Some(id) => text::from_json(id).map(|id| vec![id]),
            None => Ok(Vec::new()),
        };
        let stop_tokens =
            stop_tokens.map_err(|error| error.within(format!("{}: eos_token_id", source.name)))?;
        let weight_files = if init.is_some() { BTreeSet::new() } else { weight_files(&source)? };
        let settings =
            ["config.json", "generation_config.json", vocabulary::FILE].into_iter().chain(tokenizer::FILES);
        let files = settings.filter(|file| source.has(file)).chain(weight_files.iter().map(String::as_str));
        let hashes = files.map(|file| Ok((file.to_owned(), source.hash(file)?))).collect::<Result<_>>()?;
        let (tensors, tokenizer, in_memory) = Default::default();
        Ok(Arc::new(Self {
            source,
            config,
            decoder,
            audio,
            layout,
            stop_tokens,
            hashes,
            init,
            weight_files,
            tensors,
            tokenizer,
            in_memory,
        }))
    }

    /// Identifies it, but for the seed of drawn weights.
    pub fn hash(&self) -> String {
        hash::of_json(&self.init.map_or_else(|| json!(self.hashes), |_| self.config.clone()))
    }

    /// The hub id, or the last part of the folder's path.
    pub fn short_name(&self) -> String {
        if self.init.is_some() {
            return format!("{} from scratch", self.config["model_type"].as_str().unwrap_or_default());
        }
        let folder = Path::new(&self.source.name).file_name().filter(|_| self.source.commit().is_none());
        folder.map_or_else(|| self.source.name.clone(), |name| name.to_string_lossy().into())
    }

    pub fn needs_download(&self) -> bool {
        self.weight_files.iter().any(|file| self.source.needs_download(file))
    }

    pub fn tokenizer(&self) -> Result<Option<Arc<dyn Tokenizer>>> {
        once(&self.tokenizer, || tokenizer::open(&self.source)).cloned()
    }

    /// The whole decoder, frozen.
    pub fn load(&self, backend: &Backend) -> Result<Decoder> {
        self.load_first(self.decoder.windows.len(), backend)
    }

    /// Only so many of its layers.
    pub fn load_first(&self, depth: usize, backend: &Backend) -> Result<Decoder> {
        self.build(&Build::frozen(backend, &Vec::from_iter(0..depth)))
    }

    /// Reads only the layers that are kept.
    pub fn build(&self, build: &Build) -> Result<Decoder> {
        let config = self.decoder.keep(build.layers);
        let params = config.specs().into_iter().map(|spec| {
            self.source.store.monitor.proceed()?;
            let origin =
                ParamSpec { name: DecoderConfig::name_in_source(&spec.name, build.layers), ..spec.clone() };
            match build.leaves(&spec) {
                true => Ok(self.shared(&origin, build.backend)?.renamed(spec)),
                false => build.param(&spec, || self.read(&origin)),
            }
        });
        let mut decoder =
            Decoder::new(config.clone(), params.collect::<Result<_>>()?, build.backend, build.recompute);
        decoder.head = decoder.head.over(build.vocabulary)?;
        Ok(decoder)
    }

    /// A frozen weight, which is in memory once however many models hold it.
    pub(super) fn shared(&self, spec: &ParamSpec, backend: &Backend) -> Result<Param> {
        let mut in_memory = self.in_memory.lock().expect("no holder of this lock panics");
        if let Some(held) = in_memory.get(&spec.name).and_then(WeakParam::upgrade) {
            return Ok(held);
        }
        let param = Param::frozen(spec.clone(), self.read(spec)?, backend)?;
        in_memory.insert(spec.name.clone(), param.downgrade());
        Ok(param)
    }

    /// Refuses a draft whose token ids mean something else than this model's.
    pub fn check_draft(&self, draft: &Self) -> Result<()> {
        if std::ptr::eq(self, draft) {
            return Ok(());
        }
        let (Some(ours), Some(theirs)) = (self.tokenizer()?, draft.tokenizer()?) else { return Ok(()) };
        tokenizer::first_difference(&*ours, &*theirs, self.decoder.vocab).map_or(Ok(()), |difference| {
            let (target, draft) = (&self.source.name, &draft.source.name);
            Err(Error::input(format!(
                "the target {target} and the model {draft} have different tokenizers: {difference}"
            ))
            .hint("a draft must share its target's tokenizer"))
        })
    }
}

pub(super) fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
