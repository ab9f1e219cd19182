//! The target and the model of a recipe, as far as their configs tell.

use std::sync::Arc;

use super::wiring::{Flow, Phase, Port, Wiring};
use crate::data::Tokenizer;
use crate::error::Result;
use crate::model::{self, Blueprint, Build, Model, Repository, Surroundings};
use crate::ops::{Backend, ParamSpec};
use crate::recipe::Recipe;
use crate::results::{Card, Summary};
use crate::store::Store;
use crate::types::Need;

pub const TARGET: &str = "target";

pub struct Models {
    pub target: Option<Arc<Repository>>,
    pub blueprint: Box<dyn Blueprint>,
    pub trained: Vec<ParamSpec>,
}

impl Models {
    pub fn open(recipe: &Recipe, store: &Store) -> Result<Self> {
        let target = recipe
            .target
            .as_ref()
            .map(|target| Repository::open(store, &target.source.0, target.revision.as_deref()));
        let target = target.transpose().map_err(|error| error.key("target.source"))?;
        let blueprint = recipe.model.blueprint(&Surroundings {
            store,
            target: target.as_ref(),
            prune: recipe.prune.as_ref(),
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
        let models = Self { target, blueprint, trained };
        models.check_weights(false)?;
        Ok(models)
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

    /// A draft must read its target's prompts, so the target's chat template comes first.
    pub fn tokenizer_source(&self) -> &Arc<Repository> {
        self.target
            .as_ref()
            .filter(|target| Tokenizer::exists(&target.source))
            .unwrap_or(self.blueprint.repository())
    }

    pub fn wire(&self, wiring: &mut Wiring) -> Result<()> {
        if let Some(target) = &self.target {
            let config = &target.decoder;
            let states = Port {
                flow: Need::TargetStates.into(),
                width: Some(config.width),
                vocab: Some(config.vocab),
            };
            let detail = format!("{}, {} layers, frozen", target.short_name(), config.windows.len());
            wiring.add(TARGET, Phase::Source, detail, &[], &[states, Flow::TargetDecoding.into()])?;
        }
        let source = self.tokenizer_source();
        if Tokenizer::exists(&source.source) {
            wiring.add("tokenizer", Phase::Source, source.short_name(), &[], &[Flow::Tokenizer.into()])?;
        }
        Ok(())
    }

    pub fn build(&self, backend: &Backend, recompute: bool, layers: &[usize]) -> Result<Box<dyn Model>> {
        self.blueprint.build(&Build { backend, trained: &self.trained, recompute, layers })
    }

    pub fn card<'a>(&'a self, name: &'a str, step: u64, summary: Option<&'a Summary>) -> Card<'a> {
        let source = &self.blueprint.repository().source;
        let (base, target) = (
            source.commit().map(|_| source.name.as_str()),
            self.target.as_ref().map(|target| target.short_name()),
        );
        Card { name, model: self.blueprint.describe(), step, base, target, summary }
    }
}
