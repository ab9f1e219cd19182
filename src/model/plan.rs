//! A `[model]` table, checked: its blueprint, what trains, and what it starts from.

use std::sync::Arc;

use globset::Glob;

use super::pretrained::PretrainedConfig;
use super::warm::{Mismatch, WarmConfig};
use super::{
    Blueprint, Build, Model, ModelConfig, ModelKind, Pruning, Repository, SourceName, Surroundings,
    Vocabulary, WarmStart,
};
use crate::error::{Error, Result, suggest};
use crate::ops::{Backend, ParamSpec};
use crate::store::{Source, Store};

pub struct Plan {
    pub blueprint: Box<dyn Blueprint>,
    pub trained: Vec<ParamSpec>,
    pub warm: Option<WarmStart>,
    /// Set if it predicts only some of the tokens.
    pub vocabulary_size: Option<usize>,
    /// The tokens that both it and its target have.
    pub vocab: usize,
}

impl ModelConfig {
    pub fn plan(&self, surroundings: &Surroundings) -> Result<Plan> {
        if let Some(config) = self.as_own_kind(surroundings.store)? {
            return config.plan(surroundings);
        }
        let (warm, target) = (self.warm.open(surroundings.store)?, surroundings.target);
        let whole = target.map(|target| target.decoder.vocab);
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
                    "add a [target], or remove this",
                );
            }
            (Some(size), Some(whole)) if size > whole => {
                return refuse(
                    format!("the target has only {whole} tokens"),
                    "lower it, or remove it to keep them all",
                );
            }
            _ => {}
        }
        let wanted = self.draft_vocab_size.or(inherited).filter(|&size| Some(size) < whole);
        if let Some(size) = inherited
            .filter(|&size| Some(size) != wanted.or(whole) && self.warm.init_mismatch == Mismatch::Error)
        {
            let hint = "remove this key to keep them, or set `init_mismatch = \"skip\"`";
            return refuse(format!("`init` was trained with a draft vocabulary of {size} tokens"), hint);
        }

        let blueprint = self.kind.blueprint(&Surroundings {
            warm: warm.as_ref(),
            vocabulary_size: wanted,
            ..*surroundings
        })?;
        target
            .iter()
            .try_for_each(|target| target.check_draft(blueprint.repository()))
            .map_err(|error| error.key("model.source"))?;
        let trained = match &self.trainable {
            Some(patterns) => {
                select(&blueprint.specs(), patterns).map_err(|error| error.key("model.trainable"))?
            }
            None => blueprint.specs(),
        };
        let vocab = blueprint.dimensions().vocab.min(whole.unwrap_or(usize::MAX));
        let own =
            whole.map(|_| Vocabulary::read(&blueprint.repository().source, vocab)).transpose()?.flatten();
        let wanted = wanted.or(own.filter(|_| self.draft_vocab_size.is_none()).map(|own| own.len()));
        Ok(Plan { blueprint, trained, warm, vocabulary_size: wanted.filter(|&size| size < vocab), vocab })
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

impl Plan {
    /// An exported model, frozen. It takes what its config does not hold from the kind that it was `trained_as`.
    pub fn exported(
        store: &Store,
        name: &str,
        target: Option<&Arc<Repository>>,
        trained_as: Option<&ModelKind>,
    ) -> Result<Self> {
        let kind =
            ModelKind::Pretrained(PretrainedConfig { source: Some(SourceName(name.into())), revision: None });
        let mut config = ModelConfig { kind, ..ModelConfig::default() };
        if let Some(own) = config.as_own_kind(store)? {
            let kind =
                trained_as.filter(|kind| std::mem::discriminant(*kind) == std::mem::discriminant(&own.kind));
            config = ModelConfig { kind: kind.cloned().unwrap_or(own.kind), ..own };
        }
        Ok(Self { trained: Vec::new(), ..config.plan(&Surroundings::new(store, target))? })
    }

    /// Builds an exported model.
    pub fn load(&self, backend: &Backend) -> Result<Box<dyn Model>> {
        let Pruning::Listed(layers) = self.blueprint.pruning() else {
            unreachable!("nothing asked for a ranking")
        };
        self.build(Build {
            vocabulary: self.inherited_vocabulary()?.as_ref(),
            ..Build::frozen(backend, layers)
        })
    }

    /// The draft vocabulary that its first weights were trained with, if it keeps that.
    pub fn inherited_vocabulary(&self) -> Result<Option<Vocabulary>> {
        let Some(size) = self.vocabulary_size else { return Ok(None) };
        let warm = self.warm.as_ref().map(|warm| warm.vocabulary(self.vocab)).transpose()?.flatten();
        Ok(warm
            .or(Vocabulary::read(&self.blueprint.repository().source, self.vocab)?)
            .filter(|own| own.len() == size))
    }

    /// Checks the tensors' headers, downloading the weights only if told to. The first check of a warm start gives its report.
    pub fn check_weights(&self, download: bool) -> Result<Option<String>> {
        let repository = self.blueprint.repository();
        if download || !repository.needs_download() {
            repository.tensors().map_err(|error| error.key("model.source"))?;
        }
        let warm = self.warm.as_ref().filter(|warm| download || !warm.needs_download());
        warm.map_or(Ok(None), |warm| warm.fit(&*self.blueprint).map_err(|error| error.key("model.init")))
    }

    /// Identifies the weights that a checkpoint does not hold.
    pub fn frozen_origin(&self) -> String {
        let frozen = self.trained.len() < self.blueprint.specs().len();
        let seed = self.blueprint.seed().filter(|_| frozen).map(|seed| format!(", seed {seed}"));
        let warm = self.warm.as_ref().filter(|_| frozen).map(|warm| format!(", init {}", warm.hash()));
        self.blueprint.hash() + &seed.unwrap_or_default() + &warm.unwrap_or_default()
    }

    /// `choices` says how; what trains and the warm start are its own.
    pub fn build(&self, choices: Build) -> Result<Box<dyn Model>> {
        self.check_weights(true)?;
        self.blueprint.build(&Build { trained: &self.trained, warm: self.warm.as_ref(), ..choices })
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
