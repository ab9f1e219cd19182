//! `kind = "fractus"`: a recurrent language model with linear attention, and low-rank experts that
//! oscillators' phases choose (AFKmoney/fractus-cte).

mod block;
mod config;
mod network;
mod router;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::Value;

pub use config::FractusConfig;
use config::Shape;

use super::decoder::DecoderConfig;
use super::layout::Layout;
use super::scratch::{self, Init};
use super::{Blueprint, Build, Dimensions, Model, Pruning, Repository, Surroundings};
use crate::error::Result;
use crate::ops::{ParamSpec, Role};
use crate::store::weights::{Pending, Stored};

pub const MODEL_TYPE: &str = "fractus";
const PUBLISHED_CHUNK: usize = 128;
/// What the original stores beside its weights: carried state, logs, and what follows from the sizes.
const BUFFERS: [&str; 7] = [
    "thought_state",
    "last_lb_loss",
    "attn_S",
    "attn_z",
    "kuramoto_phases",
    "level_offsets",
    "expert_phases",
];

#[derive(Clone)]
struct Design {
    shape: Shape,
    /// Holds its config and its tokenizer.
    repository: Arc<Repository>,
    init: Init,
    /// The tokens after which decoding carries its state over, as training did.
    chunk: usize,
    pruning: Pruning,
}

impl FractusConfig {
    pub fn blueprint(&self, surroundings: &Surroundings) -> Result<Box<dyn Blueprint>> {
        let earlier = surroundings
            .earlier()
            .filter(|config| config["model_type"] == MODEL_TYPE)
            .unwrap_or(&Value::Null);
        if self.embedding_std.is_some() && surroundings.warm.is_some() {
            surroundings.store.monitor.warn("`embedding_std` does not change an embedding that `init` gives");
        }
        let deviation = self.embedding_std.unwrap_or(1.0);
        let init = Init { seed: surroundings.seed, deviation, residual_deviation: deviation };
        let repository = scratch::repository(|vocab| Ok(self.settle(earlier, vocab)), init, surroundings)?;
        let inherited = earlier["chunk_size"].as_u64().map(|size| size.max(1) as usize);
        let (shape, chunk) = (
            Shape::parse(&repository.config)?,
            surroundings.seq_len.or(inherited).unwrap_or(PUBLISHED_CHUNK),
        );
        Ok(Box::new(Design { shape, repository, init, chunk, pruning: Pruning::Listed(Vec::new()) }))
    }
}

impl Blueprint for Design {
    fn describe(&self) -> String {
        format!("Fractus, {} blocks of {} experts", self.shape.n_layers, self.shape.n_experts)
    }

    fn specs(&self) -> Vec<ParamSpec> {
        self.shape.tensors().into_iter().map(|(spec, _)| spec).collect()
    }

    fn dimensions(&self) -> Dimensions {
        let Shape {
            vocab_size: vocab, d_model: width, n_layers: layers, top_k, expert_d_ff, siren_rank, ..
        } = self.shape;
        let states = 3 * self.shape.n_levels * width * (self.shape.d_head + 1) / self.chunk;
        let router = 100 * self.shape.n_oscillators + 10 * self.shape.n_experts;
        let saved_per_layer =
            7 * width + top_k * (2 * width + 2 * expert_d_ff + 4 * siren_rank) + states + router;
        Dimensions {
            vocab,
            width,
            layers,
            max_positions: self.chunk,
            learned_positions: false,
            saved_per_layer,
        }
    }

    fn repository(&self) -> &Arc<Repository> {
        &self.repository
    }

    fn pruning(&self) -> &Pruning {
        &self.pruning
    }

    fn carries(&self) -> bool {
        true
    }

    fn routes(&self) -> bool {
        true
    }

    /// The router, and each head's scans of a chunk, take a time that hardly depends on the width.
    fn row_work(&self) -> f64 {
        let Shape { n_layers, n_heads, n_levels, n_oscillators, top_k, n_experts, .. } = self.shape;
        let matrices = self.specs().into_iter().filter(|spec| spec.role == Role::Matrix);
        let share = |spec: &ParamSpec| {
            if spec.name.contains(".moe.") { top_k as f64 / n_experts as f64 } else { 1.0 }
        };
        let small = 1e4 * n_oscillators as f64 + 3e5 * (n_heads * n_levels) as f64 / self.chunk as f64;
        matrices.map(|spec| spec.count() as f64 * share(&spec)).sum::<f64>() + n_layers as f64 * small
    }

    fn has_no_use_for(&self, name: &str) -> bool {
        name.rsplit('.').next().is_some_and(|last| BUFFERS.contains(&last))
    }

    fn usage(&self, _: &str, _: bool) -> String {
        "Only runner reads it.\n".into()
    }

    fn build(&self, build: &Build) -> Result<Box<dyn Model>> {
        Ok(Box::new(network::Fractus::new(self, build)?))
    }
}

/// Of a decoder, it has only the tied embedding.
pub struct Plain;

impl Layout for Plain {
    fn decoder(&self, config: &Value) -> Result<DecoderConfig> {
        Shape::parse(config).map(|shape| DecoderConfig::without_layers(shape.vocab_size, shape.d_model))
    }

    fn write_layers(&self, _: &DecoderConfig, _: &mut Value) {}

    fn unpack(&self, stored: Stored) -> Vec<(String, Stored)> {
        vec![(stored.name.clone(), stored)]
    }

    fn pack<'a>(&self, tensors: Vec<Pending<'a>>) -> Vec<Pending<'a>> {
        tensors
    }
}
