//! Models: what trains, and the frozen target that a draft imitates.

pub mod decoder;
mod export;
mod gpt2;
mod head;
mod layer;
mod layout;
mod llama;
mod pretrained;
mod prune;
mod pruned;
mod repository;
mod scratch;
pub mod voxtral;
mod weights;

use std::path::Path;
use std::sync::Arc;

use candle_core::DType;
use globset::Glob;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use export::{ExportType, carry_files};
pub use head::{CHUNK_ROWS, Head};
pub use prune::{PruneConfig, Pruning};
pub use repository::{Repository, SourceName, TargetConfig};

use crate::error::{Error, Result, suggest};
use crate::ops::{Backend, Param, ParamSpec, Tape, Value};
use crate::store::{Source, Store};
use crate::types::{Batch, Rows, Sample};

/// What is trained.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ModelConfig {
    #[serde(flatten)]
    pub kind: ModelKind,
    /// Globs over the names of the tensors that train, such as `layers.*` or `norm.weight`. Layers
    /// are numbered as they are after pruning. Without it, all of them train.
    #[schemars(length(min = 1))]
    pub trainable: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[schemars(extend("x-default-kind" = "pretrained"))]
pub enum ModelKind {
    /// A Llama, Mistral, Qwen2, Qwen3, Voxtral or GPT-2 checkpoint, with the layers that `[prune]` keeps.
    Pretrained(pretrained::PretrainedConfig),
    /// A Llama from seeded random weights.
    Llama(llama::LlamaConfig),
    /// A GPT-2 from seeded random weights.
    Gpt2(gpt2::Gpt2Config),
}

impl Default for ModelKind {
    fn default() -> Self {
        Self::Pretrained(Default::default())
    }
}

/// What a kind of model is planned from, besides its own keys.
pub struct Surroundings<'a> {
    pub store: &'a Store,
    pub target: Option<&'a Arc<Repository>>,
    pub prune: Option<&'a PruneConfig>,
    /// The tokenizer that the data names.
    pub tokenizer: Option<&'a Source>,
    pub seed: u64,
}

impl ModelConfig {
    pub fn blueprint(&self, surroundings: &Surroundings) -> Result<Box<dyn Blueprint>> {
        match &self.kind {
            ModelKind::Pretrained(config) => config.blueprint(surroundings),
            ModelKind::Llama(config) => config.blueprint(surroundings),
            ModelKind::Gpt2(config) => config.blueprint(surroundings),
        }
    }

    /// Holds a source of its own, if it has one, to a recorded revision.
    pub fn pin(&mut self, revision: impl Fn(&str) -> Option<String>) {
        if let ModelKind::Pretrained(config) = &mut self.kind {
            config.revision = config.source.as_ref().and_then(|source| revision(&source.0));
        }
    }
}

/// The tensors that `patterns` match, in the model's order. A pattern that matches none is an error.
pub fn select(specs: &[ParamSpec], patterns: &[String]) -> Result<Vec<ParamSpec>> {
    let mut chosen = vec![false; specs.len()];
    for pattern in patterns {
        let glob = Glob::new(pattern).map_err(|error| Error::input(error.to_string()))?.compile_matcher();
        let hits =
            specs.iter().map(|spec| spec.alias.iter().chain([&spec.name]).any(|name| glob.is_match(name)));
        let hits: Vec<bool> = hits.collect();
        if !hits.contains(&true) {
            let hint = suggest(pattern, specs.iter().map(|spec| &spec.name));
            return Err(Error::input(format!("`{pattern}` matches no tensor")).hint(hint));
        }
        chosen.iter_mut().zip(hits).for_each(|(chosen, hit)| *chosen |= hit);
    }
    Ok(specs.iter().zip(chosen).filter(|(_, chosen)| *chosen).map(|(spec, _)| spec.clone()).collect())
}

/// What it takes to turn a blueprint into a model.
pub struct Build<'a> {
    pub backend: &'a Backend,
    pub trained: &'a [ParamSpec],
    pub recompute: bool,
    /// The source's layers, once chosen.
    pub layers: &'a [usize],
}

/// Sizes for checks and estimates.
#[derive(Debug, Clone, Copy)]
pub struct Dimensions {
    pub vocab: usize,
    pub width: usize,
    pub layers: usize,
    pub max_positions: usize,
    /// Whether it cannot read past `max_positions` at all.
    pub learned_positions: bool,
    /// The floats that one layer keeps for each token until the backward pass.
    pub saved_per_layer: usize,
}

/// A model as far as it is known without any weights.
pub trait Blueprint {
    fn describe(&self) -> String;
    fn specs(&self) -> Vec<ParamSpec>;
    fn dimensions(&self) -> Dimensions;
    /// Where its frozen weights and its tokenizer come from.
    fn repository(&self) -> &Arc<Repository>;
    fn pruning(&self) -> &Pruning;
    fn build(&self, build: &Build) -> Result<Box<dyn Model>>;
}

pub trait Model {
    fn params(&self) -> Vec<Param>;
    /// What [`Model::forward`] will predict, without running it.
    fn rows(&self, batch: &Batch) -> Rows;
    /// A hidden state for each of `rows`, to be read by the head.
    fn forward(&self, tape: &Tape, batch: &Batch, rows: &Rows) -> Result<Value>;
    fn head(&self) -> &Head;
    /// Starts proposing continuations of these prompts, of at most `max_new_tokens` each.
    fn drafter<'a>(&'a self, prompts: &'a [Sample], max_new_tokens: usize) -> Result<Box<dyn Drafter + 'a>>;
    /// Writes a Hugging Face folder, in the source's type unless `dtype` says otherwise.
    fn export(&self, folder: &Path, dtype: Option<DType>) -> Result<()>;
}

/// Opens an exported model, frozen.
pub fn load(repository: &Arc<Repository>, backend: &Backend) -> Result<Box<dyn Model>> {
    let layers: Vec<usize> = (0..repository.decoder.windows.len()).collect();
    let build = Build { backend, trained: &[], recompute: false, layers: &layers };
    Ok(Box::new(pruned::Pruned::load(repository, &build)?))
}

/// One sequence's request for proposals.
pub struct Wanted<'a> {
    /// Which of the drafter's prompts it continues.
    pub sequence: usize,
    /// The prompt and all that has been committed since.
    pub tokens: &'a [u32],
    pub count: usize,
}

/// Chooses a token for each hidden state. Row i belongs to request `owners[i]`.
pub type Choose<'a> = dyn FnMut(&Head, &candle_core::Tensor, &[usize]) -> Result<Vec<u32>> + 'a;

pub trait Drafter {
    /// Calls `choose` for each request's next `count` tokens, in order.
    fn propose(&mut self, wanted: &[Wanted], choose: &mut Choose) -> Result<()>;
}
