//! A decoder made of some of a base model's layers, as a model that trains, drafts and exports.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::DType;

use super::build::BuildOptions;
use super::decoder::{Decoder, DecoderSpec};
use super::decoding::{Autoregressive, CausalLm, Drafter};
use super::head::Head;
use super::loading::{BaseModel, GenerationConfig, ModelFiles};
use super::prune::{PruneConfig, Pruning, stand_ins};
use super::spec::{Dimensions, DraftMethod, ModelSpec};
use super::state_dict::{StateDict, narrowed, pending};
use super::traits::{Model, Pass, Predictions};
use crate::cost::{Footprint, SampleShape};
use crate::data::Sample;
use crate::error::Result;
use crate::io::weights::{Pending, Stored};
use crate::nn::LayerSpec;
use crate::ops::{Param, ParamSpec, Tape};

pub struct CausalLmSpec {
    base: Arc<BaseModel>,
    pruning: Pruning,
    /// With the right number of layers, though not the right ones until those have been ranked.
    decoder: DecoderSpec,
    resolved: serde_json::Value,
    dropout: f64,
}

impl CausalLmSpec {
    pub fn plan(
        base: Arc<BaseModel>,
        prune: Option<&PruneConfig>,
        resolved: serde_json::Value,
        dropout: f64,
    ) -> Result<Box<dyn ModelSpec>> {
        let depth = base.decoder.layers.len();
        let pruning = prune.map_or(Ok(Pruning::Listed((0..depth).collect())), |prune| prune.plan(depth))?;
        let kept = match &pruning {
            Pruning::Listed(layers) => layers.clone(),
            Pruning::Ranked { keep, .. } => stand_ins(&base.decoder, *keep),
        };
        base.family.check_kept(&base.decoder, &kept).map_err(|error| error.key("prune"))?;
        let decoder = base.decoder.keep(&kept);
        Ok(Box::new(Self { base, pruning, decoder, resolved, dropout }))
    }
}

impl From<&DecoderSpec> for Dimensions {
    fn from(
        &DecoderSpec { vocab_size, hidden_size, max_positions, learned_positions, .. }: &DecoderSpec,
    ) -> Self {
        Self { vocab_size, hidden_size, max_positions, learned_positions }
    }
}

impl ModelSpec for CausalLmSpec {
    fn describe(&self) -> String {
        let name = &self.base.files.name;
        let depth = self.base.decoder.layers.len();
        match &self.pruning {
            Pruning::Listed(layers) if layers.len() == depth => format!("{name}, {depth} layers"),
            Pruning::Listed(layers) => format!("{name}, layers {layers:?} of {depth}"),
            Pruning::Ranked { keep, .. } => format!("{name}, the {keep} most important of {depth} layers"),
        }
    }

    fn tensors(&self) -> Vec<ParamSpec> {
        self.decoder.tensors()
    }

    fn dimensions(&self) -> Dimensions {
        (&self.decoder).into()
    }

    fn files(&self) -> &Arc<ModelFiles> {
        &self.base.files
    }

    fn generation(&self) -> &GenerationConfig {
        &self.base.generation
    }

    fn base(&self) -> Option<&Arc<BaseModel>> {
        Some(&self.base)
    }

    fn identity(&self) -> String {
        self.base.identity()
    }

    fn seed(&self) -> Option<u64> {
        self.base.seed()
    }

    fn config(&self) -> serde_json::Value {
        self.base.exported_config(&self.decoder)
    }

    fn method(&self) -> DraftMethod {
        DraftMethod::Standalone
    }

    fn footprint(&self, sample: SampleShape) -> Footprint {
        self.decoder.footprint(sample)
    }

    fn unpack(&self, stored: Stored) -> Vec<(String, Stored)> {
        self.base.family.unpack(stored, &self.base.decoder)
    }

    fn ignores(&self, name: &str) -> bool {
        self.base.encoder_tensors().iter().any(|spec| spec.name == name)
    }

    fn resolved(&self) -> serde_json::Value {
        self.resolved.clone()
    }

    fn layers(&self) -> Vec<LayerSpec> {
        self.decoder.layers.clone()
    }

    fn pruning(&self) -> Pruning {
        self.pruning.clone()
    }

    fn has_cross_attention(&self) -> bool {
        self.decoder.has_cross_attention()
    }

    fn revision(&self) -> u32 {
        self.base.family.revision()
    }

    fn build(&self, options: &BuildOptions) -> Result<Box<dyn Model>> {
        self.base
            .family
            .check_kept(&self.base.decoder, options.layers)
            .map_err(|error| error.key("prune"))?;
        let decoder = self.base.build(options)?.into();
        Ok(Box::new(DecoderModel {
            dropout: self.dropout,
            decoder,
            base: self.base.clone(),
            layers: options.layers.to_vec(),
        }))
    }
}

struct DecoderModel {
    decoder: Rc<Decoder>,
    base: Arc<BaseModel>,
    layers: Vec<usize>,
    dropout: f64,
}

impl Model for DecoderModel {
    fn params(&self) -> Vec<Param> {
        self.decoder.params.clone()
    }

    fn forward(&self, tape: &Tape, pass: &Pass) -> Result<Predictions> {
        let dropout = pass.draws.filter(|_| self.dropout > 0.0).map(|draws| (self.dropout, draws));
        self.decoder.forward(tape, &pass.with_guesses(), &pass.rows.preceding(), dropout).map(Into::into)
    }

    fn head(&self) -> &Head {
        &self.decoder.head
    }

    fn causal_lm(&self) -> Option<Rc<dyn CausalLm>> {
        Some(self.decoder.clone())
    }

    fn drafter<'a>(&'a self, prompts: &[Sample], capacities: &[usize]) -> Result<Box<dyn Drafter + 'a>> {
        Autoregressive::start(&*self.decoder, prompts, capacities)
    }

    /// An audio encoder is copied from the base model, a tensor at a time.
    fn state_dict(&self, dtype: Option<DType>) -> Result<StateDict<'_>> {
        let Self { decoder, base, layers, .. } = self;
        let dtype_of =
            |name: &str| dtype.map_or_else(|| base.dtype_of(&DecoderSpec::name_in_source(name, layers)), Ok);
        let own =
            decoder.params.iter().map(|param| Ok(pending(param.name(), param, dtype_of(param.name())?)));
        let encoder = base.encoder_tensors().into_iter().map(|spec| {
            let dtype = dtype_of(&spec.name)?;
            let ParamSpec { name, shape, .. } = spec.clone();
            let produce = Box::new(move || narrowed(&spec.name, base.copy(&spec)?, dtype));
            Ok(Pending { name, shape, dtype, produce })
        });
        let mut generation = base.generation.json.clone();
        if let Some(fields) = generation.as_object_mut().filter(|_| layers.len() < base.decoder.layers.len())
        {
            fields.retain(|key, _| !base.family.layer_keys().contains(&key.as_str()));
        }
        Ok(StateDict {
            config: base.exported_config(&decoder.spec),
            generation_config: Some(generation).filter(|own| *own != base.generation.json),
            dtype: dtype.map_or_else(|| base.dtype(), Ok)?,
            tensors: base.family.pack(own.chain(encoder).collect::<Result<_>>()?),
            vocabulary: decoder.head.vocabulary.as_ref(),
            source: &base.files.source,
        })
    }
}
