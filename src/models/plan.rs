//! A validated `[model]` table: the model's spec, its trainable tensors, and its initial weights.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use candle_core::DType;
use globset::Glob;

use super::build::{BuildOptions, WeightPrecision};
use super::config::{ModelConfig, ModelKind};
use super::decoder::{EMBEDDING, HEAD};
use super::kinds::pretrained::PretrainedConfig;
use super::loading::{BaseModel, LoadedWeights, Mismatch, ModelLayout, SourceName, WarmConfig, WarmStart};
use super::lora::LoraSpec;
use super::prune::{Pruning, placeholder_layers};
use super::spec::{BuildContext, DraftMethod, ModelSpec};
use super::traits::Model;
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result, once, suggest};
use crate::io::weights::{Pending, Stored};
use crate::io::{Source, Store};
use crate::monitor::Monitor;
use crate::ops::{Backend, ParamSpec, Role};

pub struct ModelPlan {
    pub spec: Box<dyn ModelSpec>,
    pub trained: Vec<ParamSpec>,
    pub warm: Option<WarmStart>,
    /// The size of the draft vocabulary, if there is one.
    pub vocabulary_size: Option<usize>,
    /// The number of token ids that both the model and its target have.
    pub vocab: usize,
    /// Whether a mismatch with `model.init` is an error, and whether the report on its tensors has been given.
    is_strict: bool,
    is_reported: Cell<bool>,
    /// Whether the layers of `model.init` must be renumbered to match the pruned model's.
    renumbers: bool,
    /// The embedding of a draft's `model.init`, if it differs from the target's. It is read lazily.
    own_embedding: OnceLock<Option<Stored>>,
}

impl ModelConfig {
    pub fn plan(&self, context: &BuildContext) -> Result<ModelPlan> {
        if let Some(config) = self.as_own_kind(context.store)? {
            return config.plan(context);
        }
        if context.lora.is_some() && !matches!(self.kind, ModelKind::Pretrained(_)) {
            return Err(Error::input(
                "[lora] adapts a pretrained model, but this [model] has another `kind`",
            )
            .hint("remove [lora], or set `lora = false`")
            .key("lora"));
        }
        let warm = self.warm.open(context.store)?;
        let target = context.target;
        let target_vocab_size = target.map(|target| target.decoder.vocab_size);
        let wanted = self.wanted_vocabulary_size(warm.as_ref(), target_vocab_size)?;
        let spec = self.kind.plan(&BuildContext {
            init: warm.as_ref().map(|warm| (&warm.source, &warm.config)),
            vocabulary_size: wanted,
            follows_init: self.warm.init_mismatch == Mismatch::Error,
            ..*context
        })?;
        if let Some(target) = target {
            let shared = target.files.check_draft(spec.files(), target.decoder.vocab_size);
            shared.map_err(|error| error.key("model.source"))?;
        }
        let mut weights = spec.lora().map_or_else(|| spec.tensors(), LoraSpec::tensors);
        weights.retain(|tensor| tensor.role != Role::Buffer);
        let explain = |error: Error| {
            match spec.lora() {
            Some(_) => error
                .hint("with [lora] only the adapters train, and `trainable` selects among their tensors; remove `trainable`"),
            None => error,
        }
        };
        let trained = match &self.trainable {
            Some(patterns) => {
                select(&weights, patterns).map_err(|error| explain(error).key("model.trainable"))?
            }
            None => weights,
        };
        // A source that was exported with a draft vocabulary keeps it.
        let vocab = spec.dimensions().vocab_size.min(target_vocab_size.unwrap_or(usize::MAX));
        let own =
            target_vocab_size.map(|_| Vocabulary::read(&spec.files().source, vocab)).transpose()?.flatten();
        let wanted = wanted.or(own.filter(|_| self.draft_vocab_size.is_none()).map(|own| own.len()));
        let mut plan = ModelPlan {
            spec,
            trained,
            warm,
            vocabulary_size: wanted.filter(|&size| size < vocab),
            vocab,
            is_strict: self.warm.init_mismatch == Mismatch::Error
                && !context.is_as_released("model.init_mismatch"),
            is_reported: Cell::new(false),
            renumbers: false,
            own_embedding: OnceLock::new(),
        };
        plan.renumbers = plan.warm_start_renumbers_layers()?;
        if context.is_as_released("model.init_mismatch") {
            plan.own_embedding = None.into();
        } else if plan.warm.as_ref().is_some_and(|warm| !warm.needs_download()) {
            plan.own_embedding().map_err(|error| error.key("model.init"))?;
        }
        Ok(plan)
    }

    /// The size of the draft vocabulary: the recipe's, or else that of the warm start. `None` means the target's
    /// full vocabulary.
    fn wanted_vocabulary_size(
        &self,
        warm: Option<&WarmStart>,
        target_vocab_size: Option<usize>,
    ) -> Result<Option<usize>> {
        let inherited = match warm.zip(target_vocab_size) {
            Some((warm, _)) if warm.needs_download() => {
                warm.config["draft_vocab_size"].as_u64().map(|size| size as usize)
            }
            Some((warm, target_vocab_size)) => warm
                .vocabulary(target_vocab_size)
                .map_err(|error| error.key("model.init"))?
                .map(|own| own.len()),
            None => None,
        };
        let refuse =
            |message: String, hint: &str| Err(Error::input(message).hint(hint).key("model.draft_vocab_size"));
        match (self.draft_vocab_size, target_vocab_size) {
            (Some(_), None) => {
                return refuse(
                    "only a draft has a draft vocabulary".into(),
                    "add a [target], or remove `draft_vocab_size`",
                );
            }
            (Some(size), Some(target_vocab_size)) if size > target_vocab_size => {
                return refuse(
                    format!("the target has only {target_vocab_size} tokens"),
                    "lower `draft_vocab_size`, or remove it to keep the full vocabulary",
                );
            }
            _ => {}
        }
        let wanted = self.draft_vocab_size.or(inherited).filter(|&size| Some(size) < target_vocab_size);
        if let Some(size) = inherited.filter(|&size| {
            Some(size) != wanted.or(target_vocab_size) && self.warm.init_mismatch == Mismatch::Error
        }) {
            let hint = "remove `draft_vocab_size` to keep that vocabulary, or set `init_mismatch = \"skip\"`";
            return refuse(format!("`init` was trained with a draft vocabulary of {size} tokens"), hint);
        }
        Ok(wanted)
    }

    /// If `source` is a draft or a Fractus model, the equivalent config: that `kind`, with the source as `init`.
    fn as_own_kind(&self, store: &Store) -> Result<Option<Self>> {
        let ModelKind::Pretrained(PretrainedConfig { source: Some(name), revision }) = &self.kind else {
            return Ok(None);
        };
        let source =
            Source::open(store, &name.0, revision.as_deref()).map_err(|error| error.key("model.source"))?;
        let kind =
            source.json("config.json")?.as_ref().and_then(ModelKind::of).filter(|_| self.warm.init.is_none());
        let warm =
            WarmConfig { init: Some(name.clone()), init_revision: revision.clone(), ..self.warm.clone() };
        Ok(kind.map(|kind| Self { kind, warm, ..self.clone() }))
    }
}

impl ModelPlan {
    /// Plans an exported model, frozen. Settings that its `config.json` lacks come from `trained_as`, its run's
    /// recipe.
    pub fn exported(
        store: &Store,
        name: &str,
        target: Option<&Arc<BaseModel>>,
        trained_as: Option<&ModelKind>,
    ) -> Result<Self> {
        let kind =
            ModelKind::Pretrained(PretrainedConfig { source: Some(SourceName(name.into())), revision: None });
        let mut config = ModelConfig { kind, ..ModelConfig::default() };
        let mut store = store.clone();
        if let Some(own) = config.as_own_kind(&store)? {
            let kind =
                trained_as.filter(|kind| std::mem::discriminant(*kind) == std::mem::discriminant(&own.kind));
            // The recipe's warnings were shown in training, and warnings about an `init` that the user never set
            // would confuse.
            if kind.is_some() {
                store = store.with_monitor(Monitor::silent());
            }
            config = ModelConfig { kind: kind.cloned().unwrap_or(own.kind), ..own };
        }
        Ok(Self { trained: Vec::new(), ..config.plan(&BuildContext::new(&store, target))? })
    }

    /// An exported model that needs no target, with its matrices in this precision.
    pub fn for_decoding(store: &Store, name: &str, precision: WeightPrecision) -> Result<Self> {
        let exact = Self::exported(store, name, None, None)?;
        match exact.spec.base() {
            _ if precision == WeightPrecision::Source => Ok(exact),
            Some(base) => Self::of_base(&base.in_precision(precision)),
            None => {
                Err(Error::input("a recurrent model cannot be quantized to int8").hint("remove --precision"))
            }
        }
    }

    /// A whole base model, frozen.
    pub fn of_base(base: &Arc<BaseModel>) -> Result<Self> {
        let context = BuildContext {
            precision: base.precision,
            ..BuildContext::new(&base.files.source.store, Some(base))
        };
        Ok(Self { trained: Vec::new(), ..ModelConfig::default().plan(&context)? })
    }

    /// Builds an exported model.
    pub fn load(&self, backend: &Backend) -> Result<Box<dyn Model>> {
        let Pruning::Listed(layers) = self.spec.pruning() else {
            unreachable!("nothing asked for a ranking")
        };
        self.build(BuildOptions {
            vocabulary: self.inherited_vocabulary()?.as_ref(),
            ..BuildOptions::frozen(backend, &layers)
        })
    }

    /// An exported model's tensors under runner's names, each read lazily from its file. A draft with a draft
    /// vocabulary always gets an LM head.
    pub fn stored_tensors(&self) -> Result<Vec<Pending<'_>>> {
        let base = self
            .spec
            .base()
            .ok_or_else(|| Error::input("this model has no checkpoint to read its weights from"))?;
        let mut matched =
            self.match_weights(&self.expected_layers())?.map(|loaded| loaded.matched).unwrap_or_default();
        let mut specs = self.spec.tensors();
        if let Some(embedding) = self.own_embedding()?.clone() {
            matched.insert(EMBEDDING.into(), embedding);
            specs.push(base.decoder.table(EMBEDDING));
        }
        let borrowed = self.inherited_vocabulary()?.filter(|_| specs.iter().all(|spec| spec.name != HEAD));
        let own = specs.into_iter().map(|spec| {
            let name = spec.name.clone();
            let shape = spec.shape.clone();
            let stored = matched.remove(&spec.name);
            let produce = Box::new(move || {
                base.files.source.store.monitor.check_stop()?;
                stored.as_ref().map_or_else(|| base.read(&spec), Stored::read_finite)
            });
            Pending { name, shape, dtype: DType::F32, produce }
        });
        let head = borrowed.map(|vocabulary| Pending {
            name: HEAD.into(),
            shape: vec![vocabulary.len(), base.decoder.hidden_size],
            dtype: DType::F32,
            produce: Box::new(move || {
                vocabulary.rows_of(&base.read(&base.decoder.table(base.decoder.head_name()))?)
            }),
        });
        Ok(own.chain(head).collect())
    }

    /// The draft vocabulary of the initial weights, if the model keeps it.
    pub fn inherited_vocabulary(&self) -> Result<Option<Vocabulary>> {
        let Some(size) = self.vocabulary_size else { return Ok(None) };
        let warm = self.warm.as_ref().map(|warm| warm.vocabulary(self.vocab)).transpose()?.flatten();
        Ok(warm.or(Vocabulary::read(&self.spec.files().source, self.vocab)?).filter(|own| own.len() == size))
    }

    /// Checks the tensors' names and shapes. It downloads weights only if `download` is set. The first check of
    /// `model.init` returns a report of what was loaded.
    pub fn check_weights(&self, download: bool) -> Result<Option<String>> {
        if let Some(base) = self.spec.base().filter(|base| download || !base.files.needs_download()) {
            base.stored().map_err(|error| error.key("model.source"))?;
        }
        let is_available = self.warm.as_ref().is_some_and(|warm| download || !warm.needs_download());
        if !is_available || self.is_reported.replace(true) {
            return Ok(None);
        }
        self.own_embedding().map_err(|error| error.key("model.init"))?;
        Ok(self.match_weights(&self.expected_layers())?.map(|loaded| loaded.report))
    }

    /// The layers to keep, or placeholders if they have not been ranked yet.
    fn expected_layers(&self) -> Vec<usize> {
        match self.spec.pruning() {
            Pruning::Listed(layers) => layers,
            Pruning::Ranked { keep, .. } => {
                let stored =
                    self.warm.as_ref().and_then(WarmStart::kept_layers).filter(|own| own.len() >= keep);
                let placeholders = || {
                    self.spec.base().map(|base| placeholder_layers(&base.decoder, keep)).unwrap_or_default()
                };
                stored.map_or_else(placeholders, |own| own[..keep].into())
            }
        }
    }

    /// It uses the config of `model.init` if there is one, which avoids downloading the weights.
    fn warm_start_renumbers_layers(&self) -> Result<bool> {
        let layers = self.expected_layers();
        let is_pruned =
            self.spec.base().is_some_and(|base| (1..base.decoder.layers.len()).contains(&layers.len()));
        let Some(warm) = self.warm.as_ref().filter(|_| is_pruned) else { return Ok(false) };
        match warm.is_deeper_than(layers.len()) {
            Some(is_deeper) => Ok(is_deeper),
            None => Ok(self.match_weights(&layers)?.is_some_and(|loaded| loaded.renumbers)),
        }
    }

    fn match_weights(&self, layers: &[usize]) -> Result<Option<LoadedWeights>> {
        let spec = &*self.spec;
        let source = spec.base().filter(|_| spec.method() == DraftMethod::Standalone);
        let layout = ModelLayout {
            identity: spec.identity(),
            tensors: spec.tensors(),
            decoder: source.map(|base| (&base.decoder, layers)),
            is_random_init: spec.seed().is_some(),
            has_draft_head: !spec.drafting().target_layers.is_empty(),
            is_strict: self.is_strict,
            unpack: &|stored| spec.unpack(stored),
            ignores: &|name| spec.ignores(name),
        };
        self.warm
            .as_ref()
            .map(|warm| warm.match_weights(&layout))
            .transpose()
            .map_err(|error| error.key("model.init"))
    }

    /// Some trainers train a draft's embedding too. It then stays with the draft, frozen.
    fn own_embedding(&self) -> Result<&Option<Stored>> {
        let is_draft = !self.spec.drafting().target_layers.is_empty();
        once(&self.own_embedding, || match self.warm.as_ref().zip(self.spec.base()).filter(|_| is_draft) {
            Some((warm, target)) => warm.own_embedding(target),
            None => Ok(None),
        })
    }

    fn has_own_embedding(&self) -> bool {
        self.own_embedding.get().is_some_and(Option::is_some)
    }

    /// One higher than the spec's if `model.init` is loaded differently than in the first release. It enters the
    /// run's id, so it cannot depend on weights that may not be downloaded yet.
    pub fn revision(&self) -> u32 {
        let is_local = self.warm.as_ref().is_some_and(|warm| warm.source.commit().is_none());
        let loads_differently = self.renumbers || (is_local && self.has_own_embedding());
        if loads_differently { self.spec.revision() + 1 } else { self.spec.revision() }
    }

    /// Identifies the weights that a checkpoint does not hold.
    pub fn frozen_origin(&self) -> String {
        let frozen = self.trained.len() < self.spec.tensors().len() || self.has_own_embedding();
        let seed = self.spec.seed().filter(|_| frozen).map(|seed| format!(", seed {seed}"));
        let warm = self.warm.as_ref().filter(|_| frozen).map(|warm| format!(", init {}", warm.hash()));
        // A frozen A matrix is not in the checkpoint, so its seed matters.
        let lora = self.spec.lora().map(|lora| {
            let seed = (self.trained.len() < lora.tensors().len()).then_some(lora.seed);
            format!(", LoRA of rank {} and alpha {}, seed {seed:?}", lora.rank, lora.alpha)
        });
        let renumbered = if frozen && self.renumbers { ", renumbered" } else { "" };
        self.spec.identity()
            + &seed.unwrap_or_default()
            + &warm.unwrap_or_default()
            + renumbered
            + &lora.unwrap_or_default()
    }

    /// Builds the model. The plan supplies the `trained` and `initial` of `options`.
    pub fn build(&self, options: BuildOptions) -> Result<Box<dyn Model>> {
        self.check_weights(true)?;
        let mut loaded = self.match_weights(options.layers)?;
        if let Some((loaded, embedding)) = loaded.as_mut().zip(self.own_embedding()?.clone()) {
            loaded.matched.insert(EMBEDDING.into(), embedding);
        }
        self.spec.build(&BuildOptions {
            trained: &self.trained,
            initial: loaded.as_ref().map(|loaded| &loaded.matched),
            ..options
        })
    }
}

/// The tensors that `patterns` match, in the model's order. A pattern that matches none is an error.
pub fn select(specs: &[ParamSpec], patterns: &[String]) -> Result<Vec<ParamSpec>> {
    let mut chosen = vec![false; specs.len()];
    for pattern in patterns {
        let glob = Glob::new(pattern).map_err(|error| Error::input(error.to_string()))?.compile_matcher();
        let mut has_match = false;
        for (spec, chosen) in specs.iter().zip(&mut chosen) {
            if glob.is_match(&spec.name) || spec.alias.as_ref().is_some_and(|alias| glob.is_match(alias)) {
                *chosen = true;
                has_match = true;
            }
        }
        if !has_match {
            let hint = suggest(pattern, specs.iter().map(|spec| &spec.name));
            return Err(Error::input(format!("`{pattern}` matches no tensor")).hint(hint));
        }
    }
    Ok(specs.iter().zip(chosen).filter(|(_, chosen)| *chosen).map(|(spec, _)| spec.clone()).collect())
}
