//! The target and the model of a recipe, as far as their configs tell.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::wiring::{Phase, Port, Wiring};
use crate::data::tokenizer;
use crate::error::{Error, Result};
use crate::model::{Plan, Repository, Surroundings};
use crate::recipe::Recipe;
use crate::results::{Card, Summary, Usage};
use crate::store::{Source, Store};
use crate::types::Flow;

pub const TARGET: &str = "target";
const PROCESSOR: &str = "processor";

pub struct Models {
    pub target: Option<Arc<Repository>>,
    pub plan: Plan,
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
        let plan = recipe.model.plan(&Surroundings {
            prune: recipe.prune.as_ref(),
            tokenizer: tokenizer.as_ref(),
            seed: recipe.seed,
            seq_len: recipe.data.seq_len,
            ..Surroundings::new(store, target.as_ref())
        })?;
        let tokenizer =
            tokenizer.map(|source| tokenizer::hashes(&source).map(|hashes| (source, hashes))).transpose()?;
        let models = Self { target, plan, tokenizer };
        models.check_tokenizer()?;
        models.check_weights(false)?;
        Ok(models)
    }

    /// A tokenizer that the data names must agree with the one that the first weights were trained with.
    fn check_tokenizer(&self) -> Result<()> {
        let (Some((source, _)), repository) = (&self.tokenizer, self.plan.blueprint.repository()) else {
            return Ok(());
        };
        let own = match (repository.init, self.plan.warm.as_ref().and_then(|warm| warm.folder())) {
            (None, _) => repository.tokenizer()?,
            (Some(_), folder) => folder.map(tokenizer::open).transpose()?.flatten(),
        };
        let Some((own, named)) = own.zip(tokenizer::open(source)?) else { return Ok(()) };
        tokenizer::first_difference(&*own, &*named, repository.decoder.vocab).map_or(Ok(()), |difference| {
            Err(Error::input(format!("[model] and [data] have different tokenizers: {difference}"))
                .hint("remove `data.tokenizer`")
                .key("data.tokenizer"))
        })
    }

    /// Checks the tensors' headers against the configs, downloading the weights only if told to.
    pub fn check_weights(&self, download: bool) -> Result<()> {
        if let Some(target) = self.target.as_ref().filter(|target| download || !target.needs_download()) {
            target.tensors().map_err(|error| error.key("target.source"))?;
        }
        let monitor = &self.plan.blueprint.repository().source.store.monitor;
        self.plan
            .check_weights(download)
            .map(|report| report.into_iter().for_each(|report| monitor.note(report)))
    }

    /// The model whose form the samples take. A draft must read its target's prompts.
    pub fn reader(&self) -> &Arc<Repository> {
        let reads = |target: &&Arc<Repository>| tokenizer::exists(&target.source) || target.audio.is_some();
        self.target.as_ref().filter(reads).unwrap_or(self.plan.blueprint.repository())
    }

    pub fn seq_len(&self, recipe: &Recipe) -> usize {
        recipe.data.seq_len.unwrap_or(self.plan.blueprint.dimensions().max_positions)
    }

    pub fn wire(&self, wiring: &mut Wiring) -> Result<()> {
        if let Some(target) = &self.target {
            let config = &target.decoder;
            let states =
                Port { flow: Flow::TargetStates, width: Some(config.width), vocab: Some(config.vocab) };
            let detail = format!("{}, {} layers, frozen", target.short_name(), config.windows.len());
            let taps = self.plan.blueprint.drafting().taps.len();
            let features =
                (taps > 0).then(|| Port { width: Some(taps * config.width), ..Flow::TargetFeatures.into() });
            let gives = Vec::from_iter(features.into_iter().chain([states, Flow::TargetDecoding.into()]));
            wiring.add(TARGET, Phase::Source, detail, &[], &gives)?;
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
        if self.plan.blueprint.carries() {
            return Err(Error::input(
                "[data] gives audio embeddings, which a recurrent [model] does not read",
            )
            .key("model.kind"));
        }
        let width = self.plan.blueprint.dimensions().width;
        self.reader().audio.iter().find(|audio| audio.width != width).map_or(Ok(()), |audio| {
            Err(Error::input(format!(
                "[data] gives audio embeddings of width {}, and [model] reads width {width}",
                audio.width
            ))
            .hint("a draft for audio must be as wide as its target")
            .key("model.source"))
        })
    }

    pub fn card<'a>(&'a self, name: &'a str, step: u64, summary: Option<&'a Summary>) -> Card<'a> {
        let Plan { blueprint, vocabulary_size, .. } = &self.plan;
        let source = &blueprint.repository().source;
        let base =
            source.commit().filter(|_| blueprint.repository().init.is_none()).map(|_| source.name.as_str());
        let drafts_for = self.target.as_ref().map(|target| {
            // A hub id needs no quoting, and a folder's path means nothing elsewhere.
            let argument = target.source.commit().map_or("TARGET", |_| &target.source.name).to_owned();
            Usage {
                name: target.short_name(),
                elsewhere: blueprint.usage(&argument, vocabulary_size.is_some()),
                argument,
            }
        });
        Card { name, model: blueprint.describe(), step, base, drafts_for, summary }
    }
}
