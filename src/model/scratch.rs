//! What the kinds that start from random weights share.

use std::f64::consts::TAU;

use candle_core::{Device, Tensor};
use rayon::prelude::*;
use serde_json::Value;

use super::pretrained::Pretrained;
use super::{Blueprint, Repository, Surroundings};
use crate::data::tokenizer;
use crate::error::{Error, Result};
use crate::ops::{ParamSpec, Role};
use crate::store::Source;
use crate::types::Key;

/// Matrices are normal, norms' weights 1 and biases 0.
#[derive(Debug, Clone, Copy)]
pub struct Init {
    pub seed: u64,
    pub deviation: f64,
    /// Of the two projections in each layer that write to the residual stream.
    pub residual_deviation: f64,
}

impl Init {
    pub fn draw(&self, spec: &ParamSpec) -> Result<Tensor> {
        let residual = spec.name.ends_with("o_proj.weight") || spec.name.ends_with("down_proj.weight");
        let deviation = if residual { self.residual_deviation } else { self.deviation };
        let key = Key::new(self.seed).purpose("init").purpose(&spec.name);
        // Box and Muller's transform.
        let normal = |key: Key| {
            (-2.0 * (1.0 - key.with(0).uniform()).ln()).sqrt() * (TAU * key.with(1).uniform()).cos()
        };
        let values = match spec.role {
            Role::Vector => vec![f32::from(spec.name.ends_with(".weight")); spec.count()],
            _ => (0..spec.count())
                .into_par_iter()
                .map(|index| (deviation * normal(key.with(index))) as f32)
                .collect(),
        };
        Ok(Tensor::from_vec(values, spec.shape.as_slice(), &Device::Cpu)?)
    }
}

/// A model with this `config.json`, which takes the data's tokenizer, or else the target's.
pub fn blueprint(mut config: Value, init: Init, surroundings: &Surroundings) -> Result<Box<dyn Blueprint>> {
    surroundings.refuse_pruning("a model from scratch")?;
    let source = surroundings.tokenizer.or(surroundings.target.map(|target| &target.source));
    let source = source.cloned().unwrap_or_else(|| Source::empty(surroundings.store));
    let words = tokenizer::open(&source)?;
    if config["vocab_size"].is_null() {
        let size = surroundings
            .target
            .map(|target| target.decoder.vocab)
            .or(words.as_ref().map(|words| words.size()));
        let missing = || {
            Error::input("`model.vocab_size` is missing")
                .hint("add it; only a tokenizer or a target can stand in for it")
                .key("model")
        };
        config["vocab_size"] = size.ok_or_else(missing)?.into();
    }
    config.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    // Left out, these would take the ids of another model's tokenizer.
    config["bos_token_id"] = Value::Null;
    config["eos_token_id"] = words.and_then(|words| words.end_token()).into();
    let repository = Repository::seeded(source, config, init).map_err(|error| error.key("model"))?;
    Pretrained::plan(repository, None)
}
