//! A Hugging Face model folder: its config, its weights and its tokenizer.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path};
use std::sync::{Arc, Mutex, OnceLock};

use candle_core::DType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Build;
use super::decoder::{Decoder, DecoderConfig, EMBEDDING, HEAD};
use super::layout::{self, Layout};
use super::voxtral::AudioConfig;
use crate::data::tokenizer::{self, Tokenizer};
use crate::error::{Error, Result};
use crate::ops::{Backend, Param, ParamSpec, WeakParam};
use crate::store::weights::{self, INDEX, SINGLE, Stored};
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
    weight_files: BTreeSet<String>,
    /// By decoder-relative name, once the headers have been read.
    tensors: OnceLock<BTreeMap<String, Stored>>,
    tokenizer: OnceLock<Option<Arc<dyn Tokenizer>>>,
    /// Frozen weights that some model holds, so that a draft and its target share them.
    in_memory: Mutex<HashMap<String, WeakParam>>,
}

impl Repository {
    /// Reads the configs, and no weights.
    pub fn open(store: &Store, name: &str, revision: Option<&str>) -> Result<Arc<Self>> {
        Self::read(Source::open(store, name, revision)?)
    }

    pub fn folder(store: &Store, folder: &Path) -> Result<Arc<Self>> {
        Self::read(Source::folder(store, folder)?)
    }

    fn read(source: Source) -> Result<Arc<Self>> {
        let config: Value = source.json("config.json")?.unwrap_or_default();
        let (layout, place) = (layout::of(&config), format!("{}/config.json", source.name));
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
        let weight_files = weight_files(&source)?;
        let settings = ["config.json", "generation_config.json"].into_iter().chain(tokenizer::FILES);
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
            weight_files,
            tensors,
            tokenizer,
            in_memory,
        }))
    }

    pub fn hash(&self) -> String {
        hash::of_json(&json!(self.hashes))
    }

    /// The hub id, or the last part of the folder's path.
    pub fn short_name(&self) -> String {
        let folder = Path::new(&self.source.name).file_name().filter(|_| self.source.commit().is_none());
        folder.map_or_else(|| self.source.name.clone(), |name| name.to_string_lossy().into())
    }

    pub fn needs_download(&self) -> bool {
        self.weight_files.iter().any(|file| self.source.needs_download(file))
    }

    pub fn tokenizer(&self) -> Result<Option<Arc<dyn Tokenizer>>> {
        once(&self.tokenizer, || tokenizer::open(&self.source)).cloned()
    }

    /// The type that the weights are stored in, as far as the config knows before they are here.
    pub fn dtype(&self) -> Result<DType> {
        if !self.needs_download() {
            return self.tensors()?[EMBEDDING].dtype();
        }
        let declared = ["dtype", "torch_dtype"].into_iter().find_map(|key| self.config[key].as_str());
        Ok(if declared == Some("float32") { DType::F32 } else { DType::BF16 })
    }

    /// Downloads the weights if need be, and checks their headers against the config.
    pub fn tensors(&self) -> Result<&BTreeMap<String, Stored>> {
        once(&self.tensors, || {
            let mut found = BTreeMap::new();
            for file in &self.weight_files {
                let listed = weights::list(&self.source.fetch(file)?)?;
                found.extend(listed.into_values().flat_map(|stored| self.layout.unpack(stored)));
            }
            // Old checkpoints store these, which follow from the config.
            found.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
            if let Some(head) = self.decoder.tied.then(|| found.remove(HEAD)).flatten() {
                let embedding = found.entry(EMBEDDING.into()).or_insert_with(|| head.clone());
                self.check_tie(embedding, &head)?;
            }
            self.check(&found).map_err(|error| error.within(&self.source.name))?;
            Ok(found)
        })
    }

    fn check_tie(&self, embedding: &Stored, head: &Stored) -> Result<()> {
        let flat = |stored: &Stored| -> Result<_> {
            Ok(stored.read()?.to_dtype(embedding.dtype()?)?.flatten_all()?)
        };
        if embedding.shape == head.shape && flat(embedding)?.eq(&flat(head)?)?.min(0)?.to_scalar::<u8>()? == 1
        {
            return Ok(());
        }
        Err(Error::input(format!(
            "{}: config.json ties the head to the embedding, but they differ",
            self.source.name
        ))
        .hint("set `tie_word_embeddings` to false there"))
    }

    fn check(&self, found: &BTreeMap<String, Stored>) -> Result<()> {
        let mend = "the weights and config.json must belong to the same model";
        let specs = [self.decoder.specs(), self.other_specs()].concat();
        for ParamSpec { name, shape, .. } in &specs {
            let stored =
                found.get(name).ok_or_else(|| Error::input(format!("the weights lack {name}")).hint(mend))?;
            if stored.shape != *shape {
                let message =
                    format!("{} is {:?}, and config.json calls for {shape:?}", stored.name, stored.shape);
                return Err(Error::input(message).hint(mend));
            }
            stored.dtype()?;
        }
        let used: BTreeSet<&String> = specs.iter().map(|spec| &spec.name).collect();
        match found.iter().find(|(name, _)| !used.contains(name)) {
            Some((_, extra)) => {
                Err(Error::input(format!("the tensor {} has no place in the model", extra.name)).hint(mend))
            }
            None => Ok(()),
        }
    }

    /// The tensors that are not the decoder's.
    pub(super) fn other_specs(&self) -> Vec<ParamSpec> {
        self.audio.iter().flat_map(AudioConfig::specs).collect()
    }

    /// The whole decoder, frozen.
    pub fn load(&self, backend: &Backend) -> Result<Decoder> {
        let layers: Vec<usize> = (0..self.decoder.windows.len()).collect();
        self.build(&Build { backend, trained: &[], recompute: false, layers: &layers })
    }

    /// Reads only the layers that are kept.
    pub fn build(&self, build: &Build) -> Result<Decoder> {
        let (tensors, config) = (self.tensors()?, self.decoder.keep(build.layers));
        let mut in_memory = self.in_memory.lock().expect("no holder of this lock panics");
        let mut params = Vec::new();
        for spec in config.specs() {
            self.source.store.monitor.proceed()?;
            let origin = DecoderConfig::name_in_source(&spec.name, build.layers);
            let stored = &tensors[&origin];
            params.push(if build.trained.iter().any(|trained| trained.name == spec.name) {
                Param::trained(spec, stored.read()?, build.backend)?
            } else if let Some(held) = in_memory.get(&origin).and_then(WeakParam::upgrade) {
                held.renamed(spec)
            } else {
                let param = Param::frozen(spec, stored.read()?, build.backend)?;
                in_memory.insert(origin, param.downgrade());
                param
            });
        }
        Ok(Decoder::new(config, params, build.backend, build.recompute))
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

fn once<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

fn weight_files(source: &Source) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if source.has(SINGLE) {
        return Ok([SINGLE.into()].into());
    }
    let Some(index) = source.json::<Index>(INDEX)? else {
        return Err(Error::input(format!("{} has neither {SINGLE} nor {INDEX}", source.name)).hint(
            "weights are read as safetensors, which `save_pretrained` writes; offline, they must be cached",
        ));
    };
    let files: BTreeSet<String> = index.weight_map.into_values().collect();
    match files
        .iter()
        .find(|file| !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))))
    {
        Some(file) => {
            Err(Error::input(format!("{}/{INDEX} names {file}, which lies outside the folder", source.name)))
        }
        None => Ok(files),
    }
}
