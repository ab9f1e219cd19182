//! What the kinds that start from random weights share.

use std::f64::consts::TAU;
use std::sync::Arc;

use candle_core::{Device, Tensor};
use rayon::prelude::*;
use serde_json::Value;

use super::pretrained::Pretrained;
use super::{Blueprint, Repository, Surroundings, WarmStart};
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

/// A decoder with this `config.json`.
pub fn blueprint(mut config: Value, init: Init, surroundings: &Surroundings) -> Result<Box<dyn Blueprint>> {
    let complete = |vocab: Option<usize>| {
        let missing = || {
            Error::input("`model.vocab_size` is missing")
                .hint("add it; only a tokenizer or a target can stand in for it")
                .key("model")
        };
        if config["vocab_size"].is_null() {
            config["vocab_size"] = vocab.ok_or_else(missing)?.into();
        }
        Ok(config)
    };
    Pretrained::plan(repository(complete, init, surroundings)?, None)
}

/// It takes the data's tokenizer, or else the target's, or that of the folder that it starts from.
/// `config` hears the size of that vocabulary.
pub fn repository(
    config: impl FnOnce(Option<usize>) -> Result<Value>,
    init: Init,
    surroundings: &Surroundings,
) -> Result<Arc<Repository>> {
    surroundings.refuse_pruning("a model from scratch")?;
    let Surroundings { store, target, tokenizer, warm, .. } = *surroundings;
    let source = tokenizer.or(target.map(|target| &target.source)).or(warm.and_then(WarmStart::folder));
    let source = source.cloned().unwrap_or_else(|| Source::empty(store));
    let words = tokenizer::open(&source)?;
    let mut config =
        config(target.map(|target| target.decoder.vocab).or(words.as_ref().map(|words| words.size())))?;
    config.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    // Left out, these would take the ids of another model's tokenizer.
    config["bos_token_id"] = Value::Null;
    config["eos_token_id"] = words.and_then(|words| words.end_token()).into();
    Repository::seeded(source, config, init).map_err(|error| error.key("model"))
}
