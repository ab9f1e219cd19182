//! A model of some family, with weights that are stored or drawn from a seed. Decoders are built from it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};

use candle_core::{DType, Tensor};
use serde_json::{Value, json};

use super::files::ModelFiles;
use super::generation::GenerationConfig;
use super::init::Init;
use super::weights;
use crate::cost::{Cost, LOGIT_FLOPS, ModelCost, SampleShape};
use crate::error::{Error, Result, once};
use crate::io::weights::Stored;
use crate::io::{Source, hash};
use crate::models::audio::AudioSpec;
use crate::models::build::BuildOptions;
use crate::models::decoder::{Decoder, DecoderSpec, EMBEDDING};
use crate::models::families::{Family, family_of};
use crate::models::head::Head;
use crate::ops::{Backend, Param, ParamSpec, WeakParam};

pub struct BaseModel {
    pub files: Arc<ModelFiles>,
    /// `config.json`, as it is written.
    pub config: Value,
    pub decoder: DecoderSpec,
    pub audio: Option<AudioSpec>,
    pub generation: GenerationConfig,
    pub(in crate::models) family: &'static dyn Family,
    /// Set if its weights are drawn, not read.
    init: Option<Init>,
    /// Once the headers have been read.
    stored: OnceLock<BTreeMap<String, Stored>>,
    /// Frozen weights that some model holds, so that a draft and its target share them.
    in_memory: Mutex<HashMap<String, WeakParam>>,
}

impl BaseModel {
    /// Reads the configs, and no weights.
    pub fn open(source: Source) -> Result<Arc<Self>> {
        let config = source.json("config.json")?.unwrap_or_default();
        Self::new(source, config, None)
    }

    /// With drawn weights, `source` gives only the tokenizer.
    pub(in crate::models) fn new(source: Source, config: Value, init: Option<Init>) -> Result<Arc<Self>> {
        let place = init.map_or_else(|| format!("{}/config.json", source.name), |_| "[model]".into());
        let family = family_of(&config).map_err(|error| error.within(&place))?;
        let decoder = family.decoder(&config).map_err(|error| error.within(&place))?;
        let audio = family.audio(&config, &decoder).map_err(|error| error.within(&place))?;
        let generation = GenerationConfig::read(&source, &config)?;
        let files = match init {
            Some(_) => ModelFiles::from_scratch(config["model_type"].as_str().unwrap_or_default(), source)?,
            None => ModelFiles::of_checkpoint(source)?,
        };
        let (stored, in_memory) = Default::default();
        Ok(Arc::new(Self { files, config, decoder, audio, generation, family, init, stored, in_memory }))
    }

    /// The hash of its files; or for drawn weights, of the config that they are drawn for.
    pub fn identity(&self) -> String {
        hash::of_json(&self.init.map_or_else(|| json!(self.files.hashes), |_| self.config.clone()))
    }

    pub fn seed(&self) -> Option<u64> {
        self.init.map(|init| init.seed)
    }

    pub fn revision(&self) -> u32 {
        self.family.revision()
    }

    pub fn require_audio(&self) -> Result<&AudioSpec> {
        let no_audio = || Error::input(format!("{} takes no audio", self.files.source.name));
        self.audio.as_ref().ok_or_else(|| no_audio().hint("use a Whisper or a Voxtral model"))
    }

    /// The tensors that are not the decoder's.
    pub(in crate::models) fn encoder_tensors(&self) -> Vec<ParamSpec> {
        self.audio.iter().flat_map(AudioSpec::tensors).collect()
    }

    /// Downloads the weights if need be, and checks their headers against the config.
    pub fn stored(&self) -> Result<&BTreeMap<String, Stored>> {
        once(&self.stored, || match self.init {
            Some(_) => Ok(BTreeMap::new()),
            None => weights::list(
                &self.files,
                self.family,
                &[self.decoder.tensors(), self.encoder_tensors()].concat(),
            ),
        })
    }

    pub(in crate::models) fn read(&self, spec: &ParamSpec) -> Result<Tensor> {
        self.init.map_or_else(|| self.stored()?[&spec.name].read_finite(), |init| init.draw(spec))
    }

    /// For an export, which passes on even a tensor that nothing could compute with.
    pub(in crate::models) fn copy(&self, spec: &ParamSpec) -> Result<Tensor> {
        self.stored()?.get(&spec.name).map_or_else(|| self.read(spec), Stored::read)
    }

    pub(in crate::models) fn dtype_of(&self, name: &str) -> Result<DType> {
        self.stored()?.get(name).map_or(Ok(DType::F32), Stored::dtype)
    }

    /// The type that the weights are stored in, as far as the config knows before they are here.
    pub fn dtype(&self) -> Result<DType> {
        if !self.files.needs_download() {
            return self.dtype_of(EMBEDDING);
        }
        let declared = ["dtype", "torch_dtype"].into_iter().find_map(|key| self.config[key].as_str());
        Ok(if declared == Some("float32") { DType::F32 } else { DType::BF16 })
    }

    /// The bytes of one of its frozen weights in memory.
    pub fn frozen_bytes(&self, backend: &Backend) -> Result<f64> {
        Ok(if backend.is_gpu() { backend.dtype() } else { self.dtype()? }.size_in_bytes() as f64)
    }

    /// Of its whole decoder, frozen.
    pub fn cost(&self, sample: SampleShape, backend: &Backend) -> Result<ModelCost> {
        let parameters: usize = self.decoder.tensors().iter().map(ParamSpec::count).sum();
        Ok(ModelCost {
            weight_bytes: parameters as f64 * self.frozen_bytes(backend)?,
            flops: self.decoder.footprint(sample).flops(sample.tokens, self.decoder.vocab_size),
            state_bytes: self.decoder.state_bytes(sample.tokens as usize) as f64,
            outputs: sample.labels,
            vocab_size: self.decoder.vocab_size,
        })
    }

    /// The part of the `whole` decoder's cost that is its head's.
    pub fn head_cost(&self, whole: ModelCost) -> ModelCost {
        let all: usize = self.decoder.tensors().iter().map(ParamSpec::count).sum();
        let own = (self.decoder.vocab_size * self.decoder.hidden_size) as f64;
        let flops = whole.outputs * (2.0 * own + self.decoder.vocab_size as f64 * LOGIT_FLOPS);
        ModelCost { weight_bytes: whole.weight_bytes * own / all as f64, flops, ..whole }
    }

    /// Of its audio encoder, if it has one, on one window.
    pub fn encoder_cost(&self, backend: &Backend) -> Result<Cost> {
        let Some(audio) = &self.audio else { return Ok(Cost::default()) };
        Ok(Cost {
            flops: audio.flops(),
            memory: audio.parameters() as f64 * self.frozen_bytes(backend)?,
            disk: 0.0,
        })
    }

    /// The whole decoder, frozen.
    pub fn load(&self, backend: &Backend) -> Result<Decoder> {
        self.load_first(self.decoder.layers.len(), backend)
    }

    /// Only so many of its layers.
    pub fn load_first(&self, depth: usize, backend: &Backend) -> Result<Decoder> {
        self.build(&BuildOptions::frozen(backend, &Vec::from_iter(0..depth)))
    }

    /// The head alone, frozen.
    pub fn load_head(&self, backend: &Backend) -> Result<Head> {
        let table = self.decoder.table(self.decoder.head_name());
        Ok(Head::new(self.shared(&table, backend)?, backend))
    }

    /// Reads only the layers that are kept.
    pub fn build(&self, options: &BuildOptions) -> Result<Decoder> {
        let config = self.decoder.keep(options.layers);
        let params = config.tensors().into_iter().map(|spec| {
            self.files.source.store.monitor.proceed()?;
            let origin =
                ParamSpec { name: DecoderSpec::name_in_source(&spec.name, options.layers), ..spec.clone() };
            if options.leaves(&spec) {
                return Ok(self.shared(&origin, options.backend)?.renamed(spec));
            }
            options.param(&spec, || self.read(&origin))
        });
        let mut decoder =
            Decoder::new(config.clone(), params.collect::<Result<_>>()?, options.backend, options.recompute);
        decoder.head = decoder.head.over(options.vocabulary)?;
        Ok(decoder)
    }

    /// A frozen weight, which is in memory once however many models hold it.
    pub(in crate::models) fn shared(&self, spec: &ParamSpec, backend: &Backend) -> Result<Param> {
        let mut in_memory = self.in_memory.lock().expect("no holder of this lock panics");
        if let Some(held) = in_memory.get(&spec.name).and_then(WeakParam::upgrade) {
            return Ok(held);
        }
        let param = Param::frozen(spec.clone(), self.read(spec)?, backend)?;
        in_memory.insert(spec.name.clone(), param.downgrade());
        Ok(param)
    }
}
