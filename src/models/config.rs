//! `[model]` and `[target]`

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::build::WeightPrecision;
use super::drafts::{self, blocks, dflash, dspark, eagle_lite, eagle3};
use super::fractus;
use super::kinds::{gpt2, llama, pretrained};
use super::loading::{BaseModel, SourceName, WarmConfig};
use super::spec::{BuildContext, ModelSpec};
use crate::error::{Error, Result};
use crate::io::server::ServerConfig;
use crate::io::{Source, Store};

/// The frozen model that a draft imitates.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TargetConfig {
    /// A model folder or a hub id. A run, a sweep or a `.toml` recipe also works, and means the model that it
    /// exports.
    pub source: SourceName,
    /// A branch, tag or commit of a hub source.
    #[schemars(extend("x-outside-id" = true))]
    pub revision: Option<String>,
    /// `false` ignores the penalties, banned tokens and sampling cut-offs in the target's `generation_config.json`.
    pub generation_config: Option<bool>,
    /// How training gets the target's hidden states. `stored` computes them once and caches them on disk, for all
    /// epochs and all runs on the same samples. `live` runs the target in every step. `auto`, the default, stores
    /// them if that saves time and the disk has room to spare.
    #[schemars(extend("x-outside-id" = true))]
    pub states: Option<StatesMode>,
    /// `bf16` rounds the hidden states that training reads, stored or live, and halves their size on disk. By default
    /// they keep the dtype that the run computes in.
    pub states_dtype: Option<StatesDtype>,
    /// `int8` quantizes the target's weight matrices to 8 bits. That halves their memory, and on a CPU makes
    /// labelling and decoding faster. The draft then imitates the quantized target, and the metric
    /// `target.agreement` says how close that is to the original.
    #[serde(default)]
    pub precision: WeightPrecision,
    pub server: Option<ServerConfig>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StatesMode {
    #[default]
    Auto,
    Live,
    Stored,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StatesDtype {
    Bf16,
}

impl TargetConfig {
    pub fn open(&self, store: &Store) -> Result<Arc<BaseModel>> {
        let source = Source::open(store, &self.source.0, self.revision.as_deref())?;
        if source.json("config.json")?.as_ref().and_then(ModelKind::of).is_some() {
            return Err(Error::input(format!(
                "{} is not a standard decoder model, so it cannot be a target",
                source.name
            ))
            .hint("use it as `model.init`, or pass it to `--draft`"));
        }
        Ok(BaseModel::open(source)?.in_precision(self.precision))
    }
}

/// The model to train.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ModelConfig {
    #[serde(flatten)]
    pub kind: ModelKind,
    /// Globs for the names of the tensors to train, such as `layers.*` or `norm.weight`. Layers are numbered as they
    /// are after pruning. By default all tensors train.
    #[schemars(length(min = 1))]
    pub trainable: Option<Vec<String>>,
    /// Limits a draft's output vocabulary to this many tokens: the most frequent labels in the training data.
    #[schemars(range(min = 1))]
    pub draft_vocab_size: Option<usize>,
    #[serde(flatten)]
    pub warm: WarmConfig,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[schemars(extend("x-default-kind" = "pretrained"))]
pub enum ModelKind {
    /// A Llama, Mistral, Qwen, Gemma, GPT-2, Voxtral or Whisper checkpoint, with the layers that `[prune]` keeps.
    Pretrained(pretrained::PretrainedConfig),
    /// A Llama with random initial weights.
    Llama(llama::LlamaConfig),
    /// A GPT-2 with random initial weights.
    Gpt2(gpt2::Gpt2Config),
    /// A recurrent mixture-of-experts model with random initial weights.
    Fractus(fractus::FractusConfig),
    /// A draft that reads the target's final hidden state and a window of recent tokens.
    EagleLite(eagle_lite::EagleLiteConfig),
    /// A draft that reads the hidden states of three target layers, and has its own LM head.
    Eagle3(eagle3::Eagle3Config),
    /// A draft that reads the hidden states of several target layers, and proposes a whole block of tokens in one
    /// forward pass.
    Dflash(blocks::BlocksConfig),
    /// DFlash with a bigram head, which conditions each token on the previous one, and a confidence head.
    Dspark(dspark::DsparkConfig),
}

impl Default for ModelKind {
    fn default() -> Self {
        Self::Pretrained(Default::default())
    }
}

impl ModelKind {
    /// The kind that a `config.json` describes, or `None` for a standard decoder.
    pub(super) fn of(config: &Value) -> Option<Self> {
        let is_fractus = config["model_type"] == fractus::MODEL_TYPE;
        let kind = drafts::method_of(config).or(is_fractus.then_some(fractus::MODEL_TYPE))?;
        serde_json::from_value(json!({ "kind": kind })).ok()
    }

    pub(super) fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        match self {
            Self::Pretrained(config) => config.plan(context),
            Self::Llama(config) => config.plan(context),
            Self::Gpt2(config) => config.plan(context),
            Self::Fractus(config) => config.plan(context),
            Self::EagleLite(config) => config.plan(context),
            Self::Eagle3(config) => config.plan(context),
            Self::Dflash(config) => dflash::plan(config, context),
            Self::Dspark(config) => config.plan(context),
        }
    }
}

impl ModelConfig {
    /// Writes settings that `spec` inherited from `init` into the recipe, where the run's id would otherwise miss
    /// them.
    pub fn settle(&mut self, spec: &dyn ModelSpec) {
        if let ModelKind::Eagle3(config) = &mut self.kind {
            config.settle_depth(spec.drafting().slots);
        }
    }

    /// The settings that decide the weights which start at random, or `None` if all of them are loaded. A run's
    /// lineage hashes this, so its form must not change.
    pub fn random_init(&self, seed: u64, has_init: bool) -> Option<Value> {
        if has_init && self.warm.requires_every_tensor() {
            return None;
        }
        Some(match &self.kind {
            ModelKind::Pretrained(_) => return None,
            ModelKind::Llama(config) => json!([seed, config.initializer_range, null, null]),
            ModelKind::Gpt2(config) => json!([seed, config.initializer_range, null, null]),
            ModelKind::Fractus(config) => json!([seed, null, config.embedding_std, null]),
            ModelKind::Eagle3(config) => json!([seed, null, null, config.head_from_target]),
            _ => json!([seed, null, null, null]),
        })
    }

    /// The models that this table refers to, with their keys.
    pub fn sources_mut(&mut self) -> impl Iterator<Item = (&str, &mut String)> {
        let source =
            if let ModelKind::Pretrained(config) = &mut self.kind { config.source.as_mut() } else { None };
        [("source", source), ("init", self.warm.init.as_mut())]
            .into_iter()
            .filter_map(|(key, name)| Some((key, &mut name?.0)))
    }

    /// Pins its hub sources to their recorded revisions.
    pub fn pin(&mut self, revision: impl Fn(&str) -> Option<String>) {
        self.warm.init_revision = self.warm.init.as_ref().and_then(|source| revision(&source.0));
        if let ModelKind::Pretrained(config) = &mut self.kind {
            config.revision = config.source.as_ref().and_then(|source| revision(&source.0));
        }
    }
}
