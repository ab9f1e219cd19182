//! `kind = "pretrained"`: a checkpoint, whole or with some of its layers.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::decoder::DecoderConfig;
use super::pruned::Pruned;
use super::{
    Blueprint, Build, Dimensions, Model, PruneConfig, Pruning, Repository, SourceName, Surroundings,
};
use crate::error::{Error, Result};
use crate::ops::ParamSpec;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct PretrainedConfig {
    /// A folder or a hub id. Without it, the target's.
    pub source: Option<SourceName>,
    /// A branch, tag or commit of a hub source.
    #[schemars(extend("x-outside-id" = true))]
    pub revision: Option<String>,
}

pub struct Pretrained {
    repository: Arc<Repository>,
    pruning: Pruning,
    /// With the right number of layers, though perhaps not yet the right ones.
    config: DecoderConfig,
}

impl PretrainedConfig {
    pub fn blueprint(&self, surroundings: &Surroundings) -> Result<Box<dyn Blueprint>> {
        let repository = match (&self.source, surroundings.target) {
            (Some(source), target) => {
                let own = Repository::open(surroundings.store, &source.0, self.revision.as_deref());
                let own = own.map_err(|error| error.key("model.source"))?;
                // One repository lets the two models share their frozen weights.
                target.filter(|target| target.hash() == own.hash()).cloned().unwrap_or(own)
            }
            (None, Some(_)) if self.revision.is_some() => {
                return Err(Error::input("`revision` has no `source` beside it")
                    .hint("set `target.revision`, which the model follows")
                    .key("model.revision"));
            }
            (None, Some(target)) => target.clone(),
            (None, None) => {
                return Err(Error::input("the model has no source")
                    .hint("set `model.source`, or `target.source` to train a draft of a target")
                    .key("model"));
            }
        };
        Pretrained::plan(repository, surroundings.prune)
    }
}

impl Pretrained {
    pub fn plan(repository: Arc<Repository>, prune: Option<&PruneConfig>) -> Result<Box<dyn Blueprint>> {
        let depth = repository.decoder.windows.len();
        let pruning = prune.map_or(Ok(Pruning::Listed((0..depth).collect())), |prune| prune.plan(depth))?;
        let config = repository.decoder.keep(&(0..pruning.count()).collect::<Vec<_>>());
        Ok(Box::new(Self { repository, pruning, config }))
    }
}

impl Blueprint for Pretrained {
    fn describe(&self) -> String {
        let (name, depth) = (self.repository.short_name(), self.repository.decoder.windows.len());
        match &self.pruning {
            Pruning::Listed(layers) if layers.len() == depth => format!("{name}, {depth} layers"),
            Pruning::Listed(layers) => format!("{name}, layers {layers:?} of {depth}"),
            Pruning::Ranked { keep, .. } => format!("{name}, the {keep} most important of {depth} layers"),
        }
    }

    fn specs(&self) -> Vec<ParamSpec> {
        self.config.specs()
    }

    fn dimensions(&self) -> Dimensions {
        self.config.dimensions()
    }

    fn repository(&self) -> &Arc<Repository> {
        &self.repository
    }

    fn pruning(&self) -> &Pruning {
        &self.pruning
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Model>> {
        Ok(Box::new(Pruned::load(&self.repository, build)?))
    }
}
