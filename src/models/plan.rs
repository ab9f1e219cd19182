//! A `[model]` table, checked: its spec, what trains, and what it starts from.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use candle_core::DType;
use globset::Glob;

use super::build::{BuildOptions, WeightPrecision};
use super::config::{ModelConfig, ModelKind};
use super::decoder::{EMBEDDING, HEAD, in_layer};
use super::kinds::pretrained::PretrainedConfig;
use super::loading::{BaseModel, Fit, Fitting, Mismatch, SourceName, WarmConfig, WarmStart};
use super::lora::LoraSpec;
use super::prune::{Pruning, stand_ins};
use super::spec::{BuildContext, DraftMethod, ModelSpec};
use super::traits::Model;
use super::vocabulary::Vocabulary;
use crate::cost::{ModelCost, SampleShape};
use crate::error::{Error, Result, once, suggest};
use crate::io::weights::{Pending, Stored};
use crate::io::{Source, Store};
use crate::monitor::Monitor;
use crate::ops::{Backend, ParamSpec, Role};

pub struct ModelPlan {
    pub spec: Box<dyn ModelSpec>,
    pub trained: Vec<ParamSpec>,
    pub warm: Option<WarmStart>,
    /// Set if it predicts only some of the tokens.
    pub vocabulary_size: Option<usize>,
    /// The tokens that both it and its target have.
    pub vocab: usize,
    /// Whether its warm start must fit in every way, and whether that has been reported.
    is_strict: bool,
    is_reported: Cell<bool>,
    /// Whether its warm start's layers have other numbers than its own.
    renumbers: bool,
    /// The embedding of a draft's warm start, once that is known, if it is not the target's.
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
        let whole = target.map(|target| target.decoder.vocab_size);
        let inherited = match warm.as_ref().zip(whole) {
            Some((warm, _)) if warm.needs_download() => {
                warm.config["draft_vocab_size"].as_u64().map(|size| size as usize)
            }
            Some((warm, whole)) => {
                warm.vocabulary(whole).map_err(|error| error.key("model.init"))?.map(|own| own.len())
            }
            None => None,
        };
        let refuse =
            |message: String, hint: &str| Err(Error::input(message).hint(hint).key("model.draft_vocab_size"));
        match (self.draft_vocab_size, whole) {
            (Some(_), None) => {
                return refuse(
                    "only a draft has a draft vocabulary".into(),
                    "add a [target], or remove `draft_vocab_size`",
                );
            }
            (Some(size), Some(whole)) if size > whole => {
                return refuse(
                    format!("the target has only {whole} tokens"),
                    "lower `draft_vocab_size`, or remove it to keep the full vocabulary",
                );
            }
            _ => {}
        }
        let wanted = self.draft_vocab_size.or(inherited).filter(|&size| Some(size) < whole);
        if let Some(size) = inherited
            .filter(|&size| Some(size) != wanted.or(whole) && self.warm.init_mismatch == Mismatch::Error)
        {
            let hint = "remove `draft_vocab_size` to keep that vocabulary, or set `init_mismatch = \"skip\"`";
            return refuse(format!("`init` was trained with a draft vocabulary of {size} tokens"), hint);
        }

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
        let vocab = spec.dimensions().vocab_size.min(whole.unwrap_or(usize::MAX));
        let own = whole.map(|_| Vocabulary::read(&spec.files().source, vocab)).transpose()?.flatten();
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
        plan.renumbers = plan.finds_other_numbers()?;
        if context.is_as_released("model.init_mismatch") {
            plan.own_embedding = None.into();
        } else if plan.warm.as_ref().is_some_and(|warm| !warm.needs_download()) {
            plan.own_embedding().map_err(|error| error.key("model.init"))?;
        }
        Ok(plan)
    }

    /// A `source` that is no ordinary decoder stands for its own kind, started from it.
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
    /// An exported model, frozen. It takes what its config does not hold from the kind that it was `trained_as`.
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
            // The recipe's keys have had their warnings, and the export is no `init` that the user wrote.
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

    /// An exported model's tensors under its own names, each of which is read from its file when it is asked for.
    /// A draft with a vocabulary of its own always has a head.
    pub fn stored_tensors(&self) -> Result<Vec<Pending<'_>>> {
        let base = self
            .spec
            .base()
            .ok_or_else(|| Error::input("this model has no checkpoint to read its weights from"))?;
        let mut matched = self.fit(&self.foreseen_layers())?.map(|fit| fit.matched).unwrap_or_default();
        let mut specs = self.spec.tensors();
        if let Some(embedding) = self.own_embedding()?.clone() {
            matched.insert(EMBEDDING.into(), embedding);
            specs.push(base.decoder.table(EMBEDDING));
        }
        let borrowed = self.inherited_vocabulary()?.filter(|_| specs.iter().all(|spec| spec.name != HEAD));
        let own = specs.into_iter().map(|spec| {
            let (name, shape, stored) = (spec.name.clone(), spec.shape.clone(), matched.remove(&spec.name));
            let produce = Box::new(move || {
                base.files.source.store.monitor.proceed()?;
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

    /// The draft vocabulary that its first weights were trained with, if it keeps that.
    pub fn inherited_vocabulary(&self) -> Result<Option<Vocabulary>> {
        let Some(size) = self.vocabulary_size else { return Ok(None) };
        let warm = self.warm.as_ref().map(|warm| warm.vocabulary(self.vocab)).transpose()?.flatten();
        Ok(warm.or(Vocabulary::read(&self.spec.files().source, self.vocab)?).filter(|own| own.len() == size))
    }

    /// Checks the tensors' headers, downloading the weights only if told to. The first check of a warm start gives its report.
    pub fn check_weights(&self, download: bool) -> Result<Option<String>> {
        if let Some(base) = self.spec.base().filter(|base| download || !base.files.needs_download()) {
            base.stored().map_err(|error| error.key("model.source"))?;
        }
        let is_here = self.warm.as_ref().is_some_and(|warm| download || !warm.needs_download());
        if !is_here || self.is_reported.replace(true) {
            return Ok(None);
        }
        self.own_embedding().map_err(|error| error.key("model.init"))?;
        Ok(self.fit(&self.foreseen_layers())?.map(|fit| fit.report))
    }

    /// The layers that it keeps; or while those have yet to be ranked, some that it might.
    fn foreseen_layers(&self) -> Vec<usize> {
        match self.spec.pruning() {
            Pruning::Listed(layers) => layers,
            Pruning::Ranked { keep, .. } => {
                let stored =
                    self.warm.as_ref().and_then(WarmStart::kept_layers).filter(|own| own.len() >= keep);
                let stand_ins =
                    || self.spec.base().map(|base| stand_ins(&base.decoder, keep)).unwrap_or_default();
                stored.map_or_else(stand_ins, |own| own[..keep].into())
            }
        }
    }

    /// A config tells that without a download.
    fn finds_other_numbers(&self) -> Result<bool> {
        let layers = self.foreseen_layers();
        let is_pruned =
            self.spec.base().is_some_and(|base| (1..base.decoder.layers.len()).contains(&layers.len()));
        let Some(warm) = self.warm.as_ref().filter(|_| is_pruned) else { return Ok(false) };
        match warm.is_deeper_than(layers.len()) {
            Some(is_deeper) => Ok(is_deeper),
            None => Ok(self.fit(&layers)?.is_some_and(|fit| fit.renumbers)),
        }
    }

    fn fit(&self, layers: &[usize]) -> Result<Option<Fit>> {
        let spec = &*self.spec;
        let source = spec.base().filter(|_| spec.method() == DraftMethod::Standalone);
        let fitting = Fitting {
            identity: spec.identity(),
            tensors: spec.tensors(),
            decoder: source.map(|base| (&base.decoder, layers)),
            is_drawn: spec.seed().is_some(),
            has_draft_head: !spec.drafting().target_layers.is_empty(),
            is_strict: self.is_strict,
            unpack: &|stored| spec.unpack(stored),
            ignores: &|name| spec.ignores(name),
        };
        self.warm.as_ref().map(|warm| warm.fit(&fitting)).transpose().map_err(|error| error.key("model.init"))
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

    /// It is raised where a warm start is read otherwise than it was at first. What only a download tells cannot count.
    pub fn revision(&self) -> u32 {
        let is_local = self.warm.as_ref().is_some_and(|warm| warm.source.commit().is_none());
        self.spec.revision() + u32::from(self.renumbers || is_local && self.has_own_embedding())
    }

    /// Identifies the weights that a checkpoint does not hold.
    pub fn frozen_origin(&self) -> String {
        let frozen = self.trained.len() < self.spec.tensors().len() || self.has_own_embedding();
        let seed = self.spec.seed().filter(|_| frozen).map(|seed| format!(", seed {seed}"));
        let warm = self.warm.as_ref().filter(|_| frozen).map(|warm| format!(", init {}", warm.hash()));
        // An A that does not train is in no checkpoint.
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

    /// Of a forward pass, with its weights as training holds them.
    pub fn cost(&self, sample: SampleShape, backend: &Backend) -> Result<ModelCost> {
        let trained = count(&self.trained);
        let names = BTreeSet::from_iter(self.trained.iter().map(|spec| &spec.name));
        let frozen =
            Vec::from_iter(self.spec.tensors().into_iter().filter(|spec| !names.contains(&spec.name)));
        let frozen_bytes =
            self.spec.base().map_or(Ok(4.0 * count(&frozen)), |base| base.frozen_bytes(&frozen, backend))?;
        let vocab_size = self.vocabulary_size.unwrap_or(self.spec.dimensions().vocab_size);
        let footprint = self.spec.footprint(sample);
        Ok(ModelCost {
            weight_bytes: frozen_bytes + trained * if backend.bf16 && backend.is_gpu() { 6.0 } else { 4.0 },
            loading_bytes: self.spec.base().map_or(Ok(0.0), |base| base.loading_bytes(&frozen, backend))?,
            workspace_bytes: self
                .trained
                .iter()
                .map(|spec| backend.copy_bytes(spec, false, true))
                .chain(self.spec.base().map(|base| base.workspace_bytes(&frozen, backend)))
                .fold(0.0, f64::max),
            flops: footprint.flops(sample.tokens, vocab_size),
            state_bytes: 0.0,
            outputs: footprint.outputs,
            vocab_size,
        })
    }

    /// How many of its first layers no gradient reaches, so that they keep no activations.
    pub fn untouched_layers(&self) -> usize {
        let first = |spec: &ParamSpec| match in_layer(&spec.name) {
            Some((layer, _)) => layer,
            None if spec.name == HEAD || spec.name.starts_with("norm.") => usize::MAX,
            None => 0,
        };
        self.trained.iter().map(first).min().unwrap_or(0)
    }

    /// The share of the weights that a pass reads which get a gradient. A borrowed head is among those read.
    pub fn trained_share(&self) -> f64 {
        let tensors = self.spec.tensors();
        let size = self.spec.dimensions();
        let has_head =
            tensors.iter().any(|spec| spec.role == Role::Table && spec.shape[1] == size.hidden_size);
        let borrowed =
            if has_head { 0 } else { self.vocabulary_size.unwrap_or(size.vocab_size) * size.hidden_size };
        count(&self.trained) / (count(&tensors) + borrowed as f64)
    }

    /// The size of its exported weights.
    pub fn export_bytes(&self) -> Result<f64> {
        let Some(base) = self.spec.base() else { return Ok(4.0 * count(&self.spec.tensors())) };
        let encoder =
            if self.spec.method() == DraftMethod::Standalone { count(&base.encoder_tensors()) } else { 0.0 };
        Ok((count(&self.spec.tensors()) + encoder) * base.dtype()?.size_in_bytes() as f64)
    }

    /// The size of its `adapter/`, with the base model that a pruned or warm-started one holds.
    pub fn adapter_bytes(&self) -> Result<f64> {
        let Some((lora, base)) = self.spec.lora().zip(self.spec.base()) else { return Ok(0.0) };
        let is_pruned = self.spec.layers().len() < base.decoder.layers.len();
        let own_base = if is_pruned || self.warm.is_some() || base.files.source.is_adapter() {
            self.export_bytes()?
        } else {
            0.0
        };
        Ok(4.0 * count(&lora.tensors()) + own_base)
    }

    /// `choices` says how; what trains and the warm start are its own.
    pub fn build(&self, choices: BuildOptions) -> Result<Box<dyn Model>> {
        self.check_weights(true)?;
        let mut fit = self.fit(choices.layers)?;
        if let Some((fit, embedding)) = fit.as_mut().zip(self.own_embedding()?.clone()) {
            fit.matched.insert(EMBEDDING.into(), embedding);
        }
        self.spec.build(&BuildOptions {
            trained: &self.trained,
            initial: fit.as_ref().map(|fit| &fit.matched),
            ..choices
        })
    }
}

fn count(specs: &[ParamSpec]) -> f64 {
    specs.iter().map(|spec| spec.count() as f64).sum()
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
