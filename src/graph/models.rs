//! The target and the model of a recipe, as far as their configs tell.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::wiring::{Phase, Port, Wiring};
use crate::data::tokenizer;
use crate::error::{Error, Result};
use crate::model::{self, Blueprint, Build, Model, Repository, Surroundings};
use crate::ops::{Backend, ParamSpec};
use crate::recipe::Recipe;
use crate::results::{Card, Summary};
use crate::store::{Source, Store};
use crate::types::Flow;

pub const TARGET: &str = "target";
const PROCESSOR: &str = "processor";

pub struct Models {
    pub target: Option<Arc<Repository>>,
    pub blueprint: Box<dyn Blueprint>,
    pub trained: Vec<ParamSpec>,
    /// The tokenizer that the data names, and its files' hashes.
    pub tokenizer: Option<(Source, BTreeMap<String, String>)>,
}

impl Models {
    pub fn open(recipe: &Recipe, store: &Store, tokenizer: Option<Source>) -> Result<Self> {
        let target = recipe
            .target
            .as_ref()
            .map(|target| Repository::open(store, &target.source.0, target.revision.as_deref()));
        let target = target.transpose().map_err(|error| error.key("target.source"))?;
        let blueprint = recipe.model.blueprint(&Surroundings {
            store,
            target: target.as_ref(),
            prune: recipe.prune.as_ref(),
            tokenizer: tokenizer.as_ref(),
            seed: recipe.seed,
        })?;
        target
            .iter()
            .try_for_each(|target| target.check_draft(blueprint.repository()))
            .map_err(|error| error.key("model.source"))?;
        let trained = match &recipe.model.trainable {
            Some(patterns) => {
                model::select(&blueprint.specs(), patterns).map_err(|error| error.key("model.trainable"))?
            }
            None => blueprint.specs(),
        };
        let tokenizer =
            tokenizer.map(|source| tokenizer::hashes(&source).map(|hashes| (source, hashes))).transpose()?;
        let models = Self { target, blueprint, trained, tokenizer };
        models.check_tokenizer()?;
        models.check_weights(false)?;
        Ok(models)
    }

    /// A tokenizer that the data names must agree with a pretrained model's own.
    fn check_tokenizer(&self) -> Result<()> {
        let (Some((source, _)), repository) = (&self.tokenizer, self.blueprint.repository()) else {
            return Ok(());
        };
        let Some((own, named)) =
            repository.tokenizer()?.zip(tokenizer::open(source)?).filter(|_| repository.init.is_none())
        else {
            return Ok(());
        };
        tokenizer::first_difference(&*own, &*named, repository.decoder.vocab).map_or(Ok(()), |difference| {
            Err(Error::input(format!("[model] and [data] have different tokenizers: {difference}"))
                .hint("remove `data.tokenizer`")
                .key("data.tokenizer"))
        })
    }

    /// Identifies the weights that a checkpoint does not hold.
    pub fn frozen_origin(&self) -> String {
        let repository = self.blueprint.repository();
        let seed = repository.init.filter(|_| self.trained.len() < self.blueprint.specs().len());
        repository.hash() + &seed.map(|init| format!(", seed {}", init.seed)).unwrap_or_default()
    }

    /// Checks the tensors' headers against the configs, downloading the weights only if told to.
    pub fn check_weights(&self, download: bool) -> Result<()> {
        let target = self.target.iter().map(|target| (target, "target.source"));
        let mut all = target.chain([(self.blueprint.repository(), "model.source")]);
        all.try_for_each(|(repository, key)| match download || !repository.needs_download() {
            true => repository.tensors().map(drop).map_err(|error| error.key(key)),
            false => Ok(()),
        })
    }

    /// The model whose form the samples take. A draft must read its target's prompts.
    pub fn reader(&self) -> &Arc<Repository> {
        let reads = |target: &&Arc<Repository>| tokenizer::exists(&target.source) || target.audio.is_some();
        self.target.as_ref().filter(reads).unwrap_or(self.blueprint.repository())
    }

    pub fn seq_len(&self, recipe: &Recipe) -> usize {
        recipe.data.seq_len.unwrap_or(self.blueprint.dimensions().max_positions)
    }

    pub fn wire(&self, wiring: &mut Wiring) -> Result<()> {
        if let Some(target) = &self.target {
            let config = &target.decoder;
            let states =
                Port { flow: Flow::TargetStates, width: Some(config.width), vocab: Some(config.vocab) };
            let detail = format!("{}, {} layers, frozen", target.short_name(), config.windows.len());
            wiring.add(TARGET, Phase::Source, detail, &[], &[states, Flow::TargetDecoding.into()])?;
        }
        let reader = self.reader();
        let tokens = tokenizer::exists(&reader.source).then_some(Flow::Tokenizer.into());
        let audio =
            reader.audio.as_ref().map(|audio| Port { width: Some(audio.width), ..Flow::AudioInput.into() });
        let gives = Vec::from_iter(tokens.into_iter().chain(audio));
        if !gives.is_empty() {
            wiring.add(PROCESSOR, Phase::Source, reader.short_name(), &[], &gives)?;
        }
        Ok(())
    }

    /// Audio embeddings are made for the reader's width, and the model must share it.
    pub fn check_audio(&self) -> Result<()> {
        let width = self.blueprint.dimensions().width;
        self.reader().audio.iter().find(|audio| audio.width != width).map_or(Ok(()), |audio| {
            Err(Error::input(format!(
                "[data] gives audio embeddings of width {}, and [model] reads width {width}",
                audio.width
            ))
            .hint("a draft for audio must be as wide as its target")
            .key("model.source"))
        })
    }

    pub fn build(&self, backend: &Backend, recompute: bool, layers: &[usize]) -> Result<Box<dyn Model>> {
        self.blueprint.build(&Build { backend, trained: &self.trained, recompute, layers })
    }

    pub fn card<'a>(&'a self, name: &'a str, step: u64, summary: Option<&'a Summary>) -> Card<'a> {
        let source = &self.blueprint.repository().source;
        let (base, target) = (
            source
                .commit()
                .filter(|_| self.blueprint.repository().init.is_none())
                .map(|_| source.name.as_str()),
            self.target.as_ref().map(|target| target.short_name()),
        );
        Card { name, model: self.blueprint.describe(), step, base, target, summary }
    }
}
