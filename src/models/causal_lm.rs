//! A causal language model: all or some of a base model's layers, optionally with LoRA.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::DType;

use super::build::{BuildOptions, WeightPrecision};
use super::decoder::{Decoder, DecoderSpec};
use super::decoding::{Autoregressive, CausalLm, Drafter};
use super::head::Head;
use super::loading::{BaseModel, GenerationConfig, ModelFiles};
use super::lora::{LoraConfig, LoraSpec, LoraWeights};
use super::prune::{PruneConfig, Pruning, placeholder_layers};
use super::spec::{Dimensions, DraftMethod, ModelSpec};
use super::state_dict::{AdapterDict, StateDict, check_fits_dtype, pending};
use super::traits::{Model, Pass, Predictions};
use crate::cost::{Footprint, SampleShape};
use crate::data::Sample;
use crate::error::Result;
use crate::io::weights::{Pending, Stored, merge_lora};
use crate::nn::{Adapters, LayerSpec};
use crate::ops::{Lora, Param, ParamSpec, Tape, padding_rows};

pub struct CausalLmSpec {
    base: Arc<BaseModel>,
    pruning: Pruning,
    /// With `by = "importance"` it has placeholder layers, since the ranking has not run yet.
    decoder: DecoderSpec,
    resolved: serde_json::Value,
    dropout: f64,
    lora: Option<LoraSpec>,
}

impl CausalLmSpec {
    pub fn plan(
        base: Arc<BaseModel>,
        prune: Option<&PruneConfig>,
        resolved: serde_json::Value,
        dropout: f64,
    ) -> Result<Self> {
        let depth = base.decoder.layers.len();
        let pruning = prune.map_or(Ok(Pruning::Listed((0..depth).collect())), |prune| prune.plan(depth))?;
        let kept = match &pruning {
            Pruning::Listed(layers) => layers.clone(),
            Pruning::Ranked { keep, .. } => placeholder_layers(&base.decoder, *keep),
        };
        base.family.check_kept(&base.decoder, &kept).map_err(|error| error.key("prune"))?;
        let decoder = base.decoder.keep(&kept);
        Ok(Self { base, pruning, decoder, resolved, dropout, lora: None })
    }

    pub fn with_lora(self, config: Option<&LoraConfig>, seed: u64) -> Result<Self> {
        let lora = config.map(|config| config.plan(self.base.family, &self.decoder, seed)).transpose()?;
        Ok(Self { lora, ..self })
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
        let layers = match &self.pruning {
            Pruning::Listed(layers) if layers.len() == depth => format!("{name}, {depth} layers"),
            Pruning::Listed(layers) => format!("{name}, layers {layers:?} of {depth}"),
            Pruning::Ranked { keep, .. } => format!("{name}, the {keep} most important of {depth} layers"),
        };
        let held = if self.base.precision == WeightPrecision::Int8 { " in int8" } else { "" };
        let lora = self.lora.as_ref().map(|lora| format!(", with LoRA of rank {}", lora.rank));
        layers + held + &lora.unwrap_or_default()
    }

    fn tensors(&self) -> Vec<ParamSpec> {
        [self.decoder.tensors(), self.lora.as_ref().map(LoraSpec::tensors).unwrap_or_default()].concat()
    }

    fn lora(&self) -> Option<&LoraSpec> {
        self.lora.as_ref()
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

    fn gpu_extra_floats(&self, tokens: usize) -> f64 {
        let each = self.decoder.layers.iter().filter_map(|layer| layer.moe()).map(|moe| {
            let padding = padding_rows(tokens * moe.router.top_k, moe.router.linear.out_features);
            padding * (2 * self.decoder.hidden_size + 3 * moe.intermediate_size)
        });
        each.max().unwrap_or(0) as f64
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
        let lora = self.lora.as_ref().map(|lora| lora.build(options)).transpose()?;
        let adapters = lora.as_ref().map(|lora| &lora.adapters);
        let decoder = self.base.build(&BuildOptions { adapters, ..*options })?.into();
        let is_whole = options.layers.iter().copied().eq(0..self.base.decoder.layers.len());
        let is_warm = self
            .decoder
            .tensors()
            .iter()
            .any(|spec| options.initial.is_some_and(|own| own.contains_key(&spec.name)));
        Ok(Box::new(DecoderModel {
            dropout: self.dropout,
            decoder,
            lora,
            matches_source: is_whole && !is_warm && !self.base.files.source.is_adapter(),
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
    lora: Option<LoraWeights>,
    /// Whether the frozen weights are exactly the source's: not pruned, not from `model.init`, and not an adapter.
    matches_source: bool,
}

impl Model for DecoderModel {
    fn params(&self) -> Vec<Param> {
        self.decoder.params.iter().chain(self.lora.iter().flat_map(|lora| &lora.params)).cloned().collect()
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

    fn state_dict(&self, dtype: Option<DType>) -> Result<StateDict<'_>> {
        self.tensors_with(self.lora.as_ref().map(|lora| &lora.adapters), dtype)
    }

    fn adapter(&self) -> Result<Option<AdapterDict<'_>>> {
        let Self { base, lora: Some(lora), .. } = self else { return Ok(None) };
        let own_base = (!self.matches_source).then(|| self.tensors_with(None, None)).transpose()?;
        let config = own_base.as_ref().map_or(&base.config, |own| &own.config);
        let modules =
            lora.spec.modules.iter().map(|module| {
                Ok((base.family.module_name(&module.stored_name, config), lora.matrices(module)?))
            });
        Ok(Some(AdapterDict {
            rank: lora.spec.rank,
            alpha: lora.spec.alpha,
            modules: modules.collect::<Result<_>>()?,
            is_transposed: base.family.stores_transposed(),
            has_audio: base.audio.is_some(),
            source: &base.files.source,
            own_base,
        }))
    }
}

/// A weight to export, with its adapter merged in if it has one.
fn merged<'a>(param: &'a Param, adapters: Option<&'a Adapters>, dtype: DType) -> Pending<'a> {
    let plain = pending(param.name(), param, dtype);
    let Some(Lora { a, b, scale }) =
        param.name().strip_suffix(".weight").and_then(|module| adapters?.get(module))
    else {
        return plain;
    };
    let produce = move || {
        check_fits_dtype(
            param.name(),
            merge_lora(&param.unrounded()?, &a.unrounded()?, &b.unrounded()?, f64::from(*scale))?,
            dtype,
        )
    };
    Pending { produce: Box::new(produce), ..plain }
}

impl DecoderModel {
    /// An audio encoder is copied from the base model, a tensor at a time.
    fn tensors_with<'a>(
        &'a self,
        adapters: Option<&'a Adapters>,
        dtype: Option<DType>,
    ) -> Result<StateDict<'a>> {
        let Self { decoder, base, layers, .. } = self;
        let dtype_of =
            |name: &str| dtype.map_or_else(|| base.dtype_of(&DecoderSpec::name_in_source(name, layers)), Ok);
        let own = decoder.params.iter().map(|param| Ok(merged(param, adapters, dtype_of(param.name())?)));
        let encoder = base.encoder_tensors().into_iter().map(|spec| {
            let dtype = dtype_of(&spec.name)?;
            let ParamSpec { name, shape, .. } = spec.clone();
            let produce = Box::new(move || check_fits_dtype(&spec.name, base.copy(&spec)?, dtype));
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
