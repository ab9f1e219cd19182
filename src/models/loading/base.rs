//! A checkpoint of a supported family, or a randomly initialized one. Decoders are built from it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};

use candle_core::{DType, Tensor};
use itertools::Itertools;
use serde_json::{Value, json};

use super::files::ModelFiles;
use super::generation::GenerationConfig;
use super::init::Init;
use super::quantization::{self, Fp8};
use super::weights;
use crate::cost::{Cost, LOGIT_FLOPS, ModelCost, SampleShape};
use crate::error::{Error, Result, once};
use crate::io::weights::Stored;
use crate::io::{Source, hash};
use crate::models::audio::AudioSpec;
use crate::models::build::{BuildOptions, WeightPrecision};
use crate::models::decoder::{Decoder, DecoderSpec, EMBEDDING, HEAD};
use crate::models::families::{Family, family_of};
use crate::models::head::Head;
use crate::ops::{self, Backend, Param, ParamSpec, Role, WeakParam};

pub struct BaseModel {
    pub files: Arc<ModelFiles>,
    /// `config.json`, as it is written.
    pub config: Value,
    pub decoder: DecoderSpec,
    pub audio: Option<AudioSpec>,
    pub generation: GenerationConfig,
    /// The precision of the frozen matrices.
    pub precision: WeightPrecision,
    pub(in crate::models) family: &'static dyn Family,
    fp8: Option<Fp8>,
    /// Set if the weights are randomly initialized.
    init: Option<Init>,
    /// The checkpoint's tensors, once their headers have been read.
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

    /// With `init`, the weights are random and `source` supplies only the tokenizer.
    pub(in crate::models) fn new(source: Source, config: Value, init: Option<Init>) -> Result<Arc<Self>> {
        let place = init.map_or_else(|| format!("{}/config.json", source.name), |_| "[model]".into());
        let family = family_of(&config).map_err(|error| error.within(&place))?;
        let fp8 = Fp8::of(&config).map_err(|error| error.within(&place))?;
        let decoder = family.decoder(&config).map_err(|error| error.within(&place))?;
        let audio = family.audio(&config, &decoder).map_err(|error| error.within(&place))?;
        let generation = GenerationConfig::read(&source, &config)?;
        let files = match init {
            Some(_) => ModelFiles::from_scratch(config["model_type"].as_str().unwrap_or_default(), source)?,
            None => ModelFiles::of_checkpoint(source)?,
        };
        let (precision, stored, in_memory) = Default::default();
        Ok(Arc::new(Self {
            files,
            config,
            decoder,
            audio,
            generation,
            precision,
            family,
            fp8,
            init,
            stored,
            in_memory,
        }))
    }

    /// The same model in this precision. If the precision is unchanged it is `self`, so the frozen weights stay
    /// shared.
    pub fn in_precision(self: &Arc<Self>, precision: WeightPrecision) -> Arc<Self> {
        if precision == self.precision {
            return self.clone();
        }
        Arc::new(Self {
            files: self.files.clone(),
            config: self.config.clone(),
            decoder: self.decoder.clone(),
            audio: self.audio.clone(),
            generation: self.generation.clone(),
            precision,
            family: self.family,
            fp8: self.fp8.clone(),
            init: self.init,
            stored: self.stored.clone(),
            in_memory: Mutex::default(),
        })
    }

    /// Identifies what it computes, for the stages that cache that.
    pub fn output_identity(&self) -> String {
        match self.precision {
            WeightPrecision::Source => self.identity(),
            WeightPrecision::Int8 => format!("{}, int8", self.identity()),
        }
    }

    /// The hash of its files, or of its config if the weights are random.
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
        let no_audio = || Error::input(format!("{} does not take audio input", self.files.source.name));
        self.audio.as_ref().ok_or_else(|| no_audio().hint("use a Whisper or a Voxtral model"))
    }

    /// The tensors of the audio encoder and its projector.
    pub(in crate::models) fn encoder_tensors(&self) -> Vec<ParamSpec> {
        self.audio.iter().flat_map(AudioSpec::tensors).collect()
    }

    /// Downloads the weights if need be, and checks their headers against the config.
    pub fn stored(&self) -> Result<&BTreeMap<String, Stored>> {
        once(&self.stored, || match self.init {
            Some(_) => Ok(BTreeMap::new()),
            None => weights::list(
                &self.files,
                self.fp8.as_ref(),
                self.family,
                &self.decoder,
                &[self.decoder.tensors(), self.encoder_tensors()].concat(),
            ),
        })
    }

    pub(in crate::models) fn read(&self, spec: &ParamSpec) -> Result<Tensor> {
        self.init.map_or_else(|| self.stored()?[&spec.name].read_finite(), |init| init.draw(spec))
    }

    /// Reads a tensor for an export, without the check that its values are finite.
    pub(in crate::models) fn copy(&self, spec: &ParamSpec) -> Result<Tensor> {
        self.stored()?.get(&spec.name).map_or_else(|| self.read(spec), Stored::read)
    }

    /// The dtype of this tensor in an export.
    pub(in crate::models) fn dtype_of(&self, name: &str) -> Result<DType> {
        match self.stored()?.get(name).map(Stored::unadapted) {
            Some(stored) if stored.is_fp8() && name == EMBEDDING => Ok(DType::BF16),
            Some(stored) if stored.is_fp8() => self.dtype_of(EMBEDDING),
            stored => stored.map_or(Ok(DType::F32), Stored::dtype),
        }
    }

    /// The `config.json` of an export with this decoder's layers. Exports are never quantized.
    pub(in crate::models) fn exported_config(&self, decoder: &DecoderSpec) -> Value {
        let mut config = self.config.clone();
        self.family.write_layers(decoder, &mut config);
        if let Some(fields) = config.as_object_mut().filter(|_| self.fp8.is_some()) {
            fields.retain(|key, _| key != quantization::KEY);
        }
        config
    }

    /// The dtype of the stored weights. Before they are downloaded, it is estimated from the config.
    pub fn dtype(&self) -> Result<DType> {
        if !self.files.needs_download() {
            return self.dtype_of(EMBEDDING);
        }
        let declared = ["dtype", "torch_dtype"].into_iter().find_map(|key| self.config[key].as_str());
        Ok(if declared == Some("float32") { DType::F32 } else { DType::BF16 })
    }

    /// The bytes that these tensors take when frozen.
    pub fn frozen_bytes(&self, tensors: &[ParamSpec], backend: &Backend) -> Result<f64> {
        let usual = if backend.bf16 {
            DType::BF16
        } else if backend.is_gpu() {
            DType::F32
        } else {
            self.dtype()?
        };
        let each = |spec: &ParamSpec| match self.precision {
            WeightPrecision::Int8 if spec.is_out_in() => backend.int8_bytes(),
            // An adapter is merged in f32. The estimate assumes that it covers every matrix.
            _ if self.files.source.is_adapter() && spec.role == Role::Matrix && !backend.bf16 => 4.0,
            _ => self.fp8.as_ref().and_then(|fp8| fp8.bytes(spec)).unwrap_or(usual.size_in_bytes() as f64),
        };
        Ok(tensors.iter().map(|spec| spec.count() as f64 * each(spec)).sum())
    }

    /// The peak memory while [`Self::build`] loads these tensors.
    pub fn loading_bytes(&self, tensors: &[ParamSpec], backend: &Backend) -> Result<f64> {
        let mut held = 0.0;
        let mut peak = 0.0f64;
        for spec in tensors.iter().sorted_by_key(|spec| Reverse(spec.count())) {
            let bytes = self.frozen_bytes(std::slice::from_ref(spec), backend)?;
            held += bytes;
            let source = if self.precision == WeightPrecision::Int8 {
                spec.count() * self.dtype()?.size_in_bytes()
            } else {
                0
            };
            peak = peak.max(if backend.is_gpu() { held } else { held + bytes + source as f64 });
        }
        Ok(peak)
    }

    /// The GPU workspace for temporary copies of these frozen tensors.
    pub fn workspace_bytes(&self, tensors: &[ParamSpec], backend: &Backend) -> f64 {
        let is_quantized = |spec: &ParamSpec| {
            self.precision == WeightPrecision::Int8
                || self.fp8.as_ref().is_some_and(|fp8| fp8.bytes(spec).is_some())
        };
        tensors.iter().map(|spec| backend.copy_bytes(spec, is_quantized(spec), false)).fold(0.0, f64::max)
    }

    /// The cost of a forward pass of the whole decoder, frozen.
    pub fn cost(&self, sample: SampleShape, backend: &Backend) -> Result<ModelCost> {
        let share = if self.precision == WeightPrecision::Int8 { ops::int8_time_share() } else { 1.0 };
        Ok(ModelCost {
            weight_bytes: self.frozen_bytes(&self.decoder.tensors(), backend)?,
            loading_bytes: self.loading_bytes(&self.decoder.tensors(), backend)?,
            workspace_bytes: self.workspace_bytes(&self.decoder.tensors(), backend),
            flops: share * self.decoder.footprint(sample).flops(sample.tokens, self.decoder.vocab_size),
            state_bytes: self.decoder.state_bytes(sample.tokens as usize) as f64,
            outputs: sample.labels,
            vocab_size: self.decoder.vocab_size,
        })
    }

    /// The LM head's part of the `whole` decoder's cost.
    pub fn head_cost(&self, whole: ModelCost, backend: &Backend) -> ModelCost {
        let own = (self.decoder.vocab_size * self.decoder.hidden_size) as f64;
        let flops = whole.outputs * (2.0 * own + self.decoder.vocab_size as f64 * LOGIT_FLOPS);
        // Computing `whole` has already read the weights' dtype, so this cannot fail.
        let weight_bytes = self.frozen_bytes(&[self.decoder.table(HEAD)], backend).unwrap_or_default();
        let workspace_bytes = self.workspace_bytes(&[self.decoder.table(HEAD)], backend);
        ModelCost { weight_bytes, workspace_bytes, flops, ..whole }
    }

    /// The cost of the audio encoder, if there is one, on one window.
    pub fn encoder_cost(&self, backend: &Backend) -> Result<Cost> {
        let Some(audio) = &self.audio else { return Ok(Cost::default()) };
        Ok(Cost { flops: audio.flops(), memory: self.frozen_bytes(&audio.tensors(), backend)?, disk: 0.0 })
    }

    /// The whole decoder, frozen.
    pub fn load(&self, backend: &Backend) -> Result<Decoder> {
        self.load_first(self.decoder.layers.len(), backend)
    }

    /// The decoder's first `depth` layers, frozen.
    pub fn load_first(&self, depth: usize, backend: &Backend) -> Result<Decoder> {
        self.build(&BuildOptions::frozen(backend, &Vec::from_iter(0..depth)))
    }

    /// The head alone, frozen.
    pub fn load_head(&self, backend: &Backend) -> Result<Head> {
        let table = self.decoder.table(self.decoder.head_name());
        Ok(Head::new(self.shared(&table, backend)?, backend).capped(self.decoder.logit_softcap))
    }

    /// Reads only the layers that are kept. A tensor is in memory twice while it is read, so the largest come first.
    pub fn build(&self, options: &BuildOptions) -> Result<Decoder> {
        let config = self.decoder.keep(options.layers);
        let load = |spec: ParamSpec| {
            self.files.source.store.monitor.check_stop()?;
            let origin =
                ParamSpec { name: DecoderSpec::name_in_source(&spec.name, options.layers), ..spec.clone() };
            if options.keeps_source_weight(&spec) {
                return Ok(self.shared(&origin, options.backend)?.renamed(spec));
            }
            options.param_in(self.precision, &spec, || self.read(&origin))
        };
        let by_size =
            config.tensors().into_iter().enumerate().sorted_by_key(|(_, spec)| Reverse(spec.count()));
        let params =
            by_size.map(|(index, spec)| Ok((index, load(spec)?))).collect::<Result<BTreeMap<_, _>>>()?;
        let mut decoder = Decoder::new(config, params.into_values().collect(), options);
        decoder.head = decoder.head.over(options.vocabulary)?;
        Ok(decoder)
    }

    /// A frozen weight, which is in memory once however many models hold it.
    pub(in crate::models) fn shared(&self, spec: &ParamSpec, backend: &Backend) -> Result<Param> {
        let mut in_memory = self.in_memory.lock().expect("no holder of this lock panics");
        if let Some(held) = in_memory.get(&spec.name).and_then(WeakParam::upgrade) {
            return Ok(held);
        }
        let param = match self.stored()?.get(&spec.name) {
            Some(stored) => self.precision.read(spec, stored, backend)?,
            None => self.precision.freeze(spec, self.read(spec)?, backend)?,
        };
        in_memory.insert(spec.name.clone(), param.downgrade());
        Ok(param)
    }
}
