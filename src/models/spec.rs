//! A model as far as it is known without any weights.

use std::sync::Arc;

use serde_json::Value;

use super::audio::AudioSpec;
use super::build::{BuildOptions, WeightPrecision};
use super::loading::{BaseModel, GenerationConfig, ModelFiles};
use super::lora::{LoraConfig, LoraSpec};
use super::prune::{PruneConfig, Pruning};
use super::traits::{Drafting, Model};
use crate::cost::{Footprint, SampleShape};
use crate::error::{Error, Result};
use crate::flow::NamedOutput;
use crate::io::weights::Stored;
use crate::io::{Source, Store};
use crate::nn::LayerSpec;
use crate::ops::ParamSpec;

/// What a kind of model is planned from, besides its own keys.
#[derive(Clone, Copy)]
pub struct BuildContext<'a> {
    pub store: &'a Store,
    pub target: Option<&'a Arc<BaseModel>>,
    pub prune: Option<&'a PruneConfig>,
    pub lora: Option<&'a LoraConfig>,
    /// Of a pretrained model's frozen matrices.
    pub precision: WeightPrecision,
    /// The tokenizer that the data names.
    pub tokenizer: Option<&'a Source>,
    pub seed: u64,
    pub seq_len: Option<usize>,
    /// The files of the model that it starts from, and their `config.json`, which may be null.
    pub init: Option<(&'a Source, &'a Value)>,
    pub vocabulary_size: Option<usize>,
    /// Whether the model must be what `init` is, and so takes its sizes too.
    pub follows_init: bool,
    /// For a stored recipe, the keys whose defaults are worked out as in the release that stored it.
    pub released_defaults: &'a [String],
}

impl<'a> BuildContext<'a> {
    pub fn new(store: &'a Store, target: Option<&'a Arc<BaseModel>>) -> Self {
        Self {
            store,
            target,
            prune: None,
            lora: None,
            precision: WeightPrecision::Source,
            tokenizer: None,
            seed: 0,
            seq_len: None,
            init: None,
            vocabulary_size: None,
            follows_init: false,
            released_defaults: &[],
        }
    }

    /// The `config.json` of the model that it starts from, if that is of the kind which `accepts` it; or null.
    pub(super) fn init_config(&self, accepts: impl Fn(&Value) -> bool) -> &'a Value {
        self.init.map(|(_, config)| config).filter(|config| accepts(config)).unwrap_or(&Value::Null)
    }

    pub(super) fn is_as_released(&self, key: &str) -> bool {
        self.released_defaults.iter().any(|own| own == key)
    }

    pub(super) fn refuse_pruning(&self, model: &str) -> Result<()> {
        self.prune.map_or(Ok(()), |_| {
            Err(Error::input(format!("{model} has no layers to prune"))
                .hint("remove [prune], or set `prune = false`")
                .key("prune"))
        })
    }
}

/// Sizes that must fit those of other parts.
#[derive(Debug, Clone, Copy)]
pub struct Dimensions {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_positions: usize,
    /// Whether it cannot read past `max_positions` at all.
    pub learned_positions: bool,
}

/// How a model drafts, as far as other programs must know to load it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DraftMethod {
    /// A whole language model of a family that `transformers` has.
    Standalone,
    Eagle3 {
        norm_before_residual: bool,
    },
    Dflash {
        block_size: usize,
    },
    Dspark {
        block_size: usize,
    },
    /// Only runner reads it.
    Own,
}

pub trait ModelSpec {
    fn describe(&self) -> String;
    fn tensors(&self) -> Vec<ParamSpec>;
    fn dimensions(&self) -> Dimensions;
    /// Where its tokenizer comes from.
    fn files(&self) -> &Arc<ModelFiles>;
    fn generation(&self) -> &GenerationConfig;
    /// Where its frozen weights come from, unless it draws all of its own.
    fn base(&self) -> Option<&Arc<BaseModel>>;
    /// A hash of its sources and its architecture, but not of its seed. Stored runs depend on it, so nothing
    /// that only an export needs may enter it.
    fn identity(&self) -> String;
    /// Set if its weights are drawn, not read.
    fn seed(&self) -> Option<u64>;
    fn method(&self) -> DraftMethod;
    /// Its own estimate for one sample.
    fn footprint(&self, sample: SampleShape) -> Footprint;
    /// For a batch of so many tokens, the floats that a layer keeps on a GPU beyond that. It may be negative.
    fn gpu_surplus(&self, _tokens: usize) -> f64 {
        0.0
    }
    /// What a tensor of a warm start holds, by this model's names.
    fn unpack(&self, stored: Stored) -> Vec<(String, Stored)>;
    /// Whether checkpoints of its kind may hold a tensor of this name, which it does not read.
    fn ignores(&self, name: &str) -> bool;
    /// The `config.json` of its export, as far as that is known before it trains.
    fn config(&self) -> Value;
    fn build(&self, options: &BuildOptions) -> Result<Box<dyn Model>>;

    /// The values that it took for the keys of `[model]`, as an object. Those that the recipe has are passed over.
    fn resolved(&self) -> Value {
        Value::Null
    }
    /// Its own layers, if they are made of the shared sublayers.
    fn layers(&self) -> Vec<LayerSpec> {
        Vec::new()
    }
    fn pruning(&self) -> Pruning {
        Pruning::Listed(Vec::new())
    }
    fn lora(&self) -> Option<&LoraSpec> {
        None
    }
    fn drafting(&self) -> Drafting {
        Drafting::default()
    }
    /// Whether it takes a state from one batch to the next.
    fn is_recurrent(&self) -> bool {
        false
    }
    /// Whether it attends to an audio encoder's output, and so reads nothing without one.
    fn has_cross_attention(&self) -> bool {
        false
    }
    /// Refuses audio that it cannot read as `audio` encodes it.
    fn check_audio(&self, audio: &AudioSpec) -> Result<()> {
        let [frames, width] = audio.output_shape();
        let own_width = self.dimensions().hidden_size;
        let own_shape = self.base().and_then(|base| base.audio.as_ref()).map(AudioSpec::output_shape);
        if self.is_recurrent() {
            Err(Error::input("a recurrent model does not read audio embeddings"))
        } else if width != own_width {
            Err(Error::input(format!(
                "the audio embeddings have size {width}, but the model's hidden size is {own_width}"
            ))
            .hint("a draft of a speech model must have its target's hidden size"))
        } else if self.has_cross_attention()
            && (audio.token().is_some() || own_shape != Some([frames, width]))
        {
            Err(Error::input("the model's cross-attention expects the output of a different audio encoder")
                .hint("prune the draft from its own target"))
        } else {
            Ok(())
        }
    }
    /// What its forward pass gives beside the predictions.
    fn outputs(&self) -> Vec<NamedOutput> {
        Vec::new()
    }
    /// Raise it when the same settings give other results.
    fn revision(&self) -> u32 {
        1
    }
}
