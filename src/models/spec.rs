//! A model's spec: all that is known about it without loading weights.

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

/// What planning a model needs besides its own `[model]` keys.
#[derive(Clone, Copy)]
pub struct BuildContext<'a> {
    pub store: &'a Store,
    pub target: Option<&'a Arc<BaseModel>>,
    pub prune: Option<&'a PruneConfig>,
    pub lora: Option<&'a LoraConfig>,
    /// The precision of a pretrained model's frozen matrices.
    pub precision: WeightPrecision,
    /// The tokenizer that the data names.
    pub tokenizer: Option<&'a Source>,
    pub seed: u64,
    pub seq_len: Option<usize>,
    /// The files of `model.init`, and its `config.json`, which may be null.
    pub init: Option<(&'a Source, &'a Value)>,
    pub vocabulary_size: Option<usize>,
    /// Whether the model must match `init` exactly, and so inherits all its sizes.
    pub follows_init: bool,
    /// For a stored recipe, the keys that keep the defaults of the release that stored it.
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

    /// The `config.json` of `model.init` if `accepts` returns true for it, or else null.
    pub(super) fn init_config(&self, accepts: impl Fn(&Value) -> bool) -> &'a Value {
        self.init.map(|(_, config)| config).filter(|config| accepts(config)).unwrap_or(&Value::Null)
    }

    pub(super) fn is_as_released(&self, key: &str) -> bool {
        self.released_defaults.iter().any(|own| own == key)
    }

    pub(super) fn refuse_pruning(&self, model: &str) -> Result<()> {
        if self.prune.is_none() {
            return Ok(());
        }
        Err(Error::input(format!("{model} has no layers to prune"))
            .hint("remove [prune], or set `prune = false`")
            .key("prune"))
    }
}

/// Sizes that must fit those of other parts.
#[derive(Debug, Clone, Copy)]
pub struct Dimensions {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub max_positions: usize,
    /// Whether it has learned position embeddings, which make `max_positions` a hard limit.
    pub learned_positions: bool,
}

/// The drafting method, with the settings that servers need to load it.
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
    /// Only runner can load it.
    Own,
}

pub trait ModelSpec {
    fn describe(&self) -> String;
    fn tensors(&self) -> Vec<ParamSpec>;
    fn dimensions(&self) -> Dimensions;
    /// Where its tokenizer comes from.
    fn files(&self) -> &Arc<ModelFiles>;
    fn generation(&self) -> &GenerationConfig;
    /// The model that its frozen weights come from, if there is one.
    fn base(&self) -> Option<&Arc<BaseModel>>;
    /// A hash of its sources and its architecture, but not of its seed. Stored runs depend on it, so nothing
    /// that only an export needs may enter it.
    fn identity(&self) -> String;
    /// The seed of its weights, if they are randomly initialized.
    fn seed(&self) -> Option<u64>;
    fn method(&self) -> DraftMethod;
    /// The estimated compute and activations for one sample.
    fn footprint(&self, sample: SampleShape) -> Footprint;
    /// How many more floats than the footprint says a layer saves on a GPU, for a batch of `tokens` tokens. It may be
    /// negative.
    fn gpu_extra_floats(&self, _tokens: usize) -> f64 {
        0.0
    }
    /// Maps a tensor of `model.init` to this model's tensor names, splitting it if it is fused.
    fn unpack(&self, stored: Stored) -> Vec<(String, Stored)>;
    /// Whether a checkpoint tensor with this name is expected, but not used.
    fn ignores(&self, name: &str) -> bool;
    /// The `config.json` of its export, as far as that is known before it trains.
    fn config(&self) -> Value;
    fn build(&self, options: &BuildOptions) -> Result<Box<dyn Model>>;

    /// The resolved values of the `[model]` keys, as an object. Keys that the recipe sets are ignored.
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
    /// Whether it passes a recurrent state from one batch to the next.
    fn is_recurrent(&self) -> bool {
        false
    }
    /// Whether it has cross-attention, and so needs an audio encoder's output.
    fn has_cross_attention(&self) -> bool {
        false
    }
    /// Refuses an audio encoder whose output the model cannot take.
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
    /// The extra outputs of its forward pass, which loss terms can ask for.
    fn outputs(&self) -> Vec<NamedOutput> {
        Vec::new()
    }
    /// Raise it when the same settings give other results.
    fn revision(&self) -> u32 {
        1
    }
}
