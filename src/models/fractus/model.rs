//! Fractus as a kind of model: its spec, and its export.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::DType;
use serde_json::{Value, json};

use super::config::{FractusConfig, MODEL_TYPE, Routing, Shape};
use super::network::Network;
use crate::cost::{Footprint, SampleShape};
use crate::data::Sample;
use crate::error::Result;
use crate::flow::NamedOutput;
use crate::io::hash;
use crate::io::weights::Stored;
use crate::models::build::BuildOptions;
use crate::models::checks::with_defaults;
use crate::models::decoding::{Autoregressive, CausalLm, Drafter};
use crate::models::head::Head;
use crate::models::kinds::scratch::ScratchTokenizer;
use crate::models::loading::{BaseModel, GenerationConfig, Init, ModelFiles};
use crate::models::spec::{BuildContext, Dimensions, DraftMethod, ModelSpec};
use crate::models::state_dict::{StateDict, pending};
use crate::models::traits::{Model, Pass, Predictions, ROUTER_STATISTICS};
use crate::ops::{Param, ParamSpec, Role, Tape, padding_rows};

const PUBLISHED_CHUNK: usize = 128;
/// Tensors in the original's checkpoints that are not weights: recurrent state, logs and constants.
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
struct FractusSpec {
    /// The settings that decide what it computes. Its identity hashes them, and its export starts from a copy.
    architecture: Value,
    shape: Shape,
    files: Arc<ModelFiles>,
    generation: GenerationConfig,
    init: Init,
    chunk: usize,
}

/// The floats per token that an expert saves for the backward pass.
fn expert_floats(shape: Shape) -> usize {
    2 * shape.d_model + 2 * shape.expert_d_ff + 4 * shape.siren_rank
}

/// The floats per token that the router saves, on a CPU.
fn router_floats(shape: Shape) -> usize {
    100 * shape.n_oscillators + 10 * shape.n_experts
}

impl FractusConfig {
    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        let init_config = context.init_config(|config| config["model_type"] == MODEL_TYPE);
        if self.embedding_std.is_some() && context.init.is_some() {
            context.store.monitor.warn("`embedding_std` does not change an embedding that `init` gives");
        }
        let deviation = self.embedding_std.unwrap_or(1.0);
        let tokens = ScratchTokenizer::find(context)?;
        let mut architecture = self.merge_config(init_config, tokens.vocab_size);
        tokens.set_special_tokens(&mut architecture);
        let inherited = init_config["chunk_size"].as_u64().map(|size| size.max(1) as usize);
        Ok(Box::new(FractusSpec {
            shape: Shape::parse(&architecture).map_err(|error| error.within("[model]").key("model"))?,
            generation: GenerationConfig::read(&tokens.source, &architecture)?,
            files: ModelFiles::from_scratch(MODEL_TYPE, tokens.source)?,
            architecture,
            init: Init { seed: context.seed, deviation, residual_deviation: deviation },
            chunk: context.seq_len.or(inherited).unwrap_or(PUBLISHED_CHUNK),
        }))
    }
}

impl ModelSpec for FractusSpec {
    fn describe(&self) -> String {
        let flaw = if self.shape.routing == Routing::Last {
            " (not causal: it sees the tokens that it predicts)"
        } else {
            ""
        };
        format!("Fractus, {} blocks of {} experts{flaw}", self.shape.n_layers, self.shape.n_experts)
    }

    fn config(&self) -> serde_json::Value {
        let mut config = self.architecture.clone();
        config["chunk_size"] = self.chunk.into();
        config
    }

    fn tensors(&self) -> Vec<ParamSpec> {
        self.shape.tensors().into_iter().map(|(spec, _)| spec).collect()
    }

    fn dimensions(&self) -> Dimensions {
        let Shape { vocab_size, d_model: hidden_size, .. } = self.shape;
        Dimensions { vocab_size, hidden_size, max_positions: self.chunk, learned_positions: false }
    }

    fn files(&self) -> &Arc<ModelFiles> {
        &self.files
    }

    fn generation(&self) -> &GenerationConfig {
        &self.generation
    }

    fn base(&self) -> Option<&Arc<BaseModel>> {
        None
    }

    fn identity(&self) -> String {
        hash::of_json(&self.architecture)
    }

    fn seed(&self) -> Option<u64> {
        Some(self.init.seed)
    }

    fn method(&self) -> DraftMethod {
        DraftMethod::Own
    }

    fn resolved(&self) -> Value {
        with_defaults(&self.architecture, json!({ "embedding_std": self.init.deviation }))
    }

    fn is_recurrent(&self) -> bool {
        true
    }

    fn outputs(&self) -> Vec<NamedOutput> {
        vec![ROUTER_STATISTICS]
    }

    fn footprint(&self, SampleShape { tokens, labels, .. }: SampleShape) -> Footprint {
        let Shape { d_model: width, n_layers, n_heads, n_levels, n_oscillators, top_k, n_experts, .. } =
            self.shape;
        let states = 3 * n_levels * width * (self.shape.d_head + 1) / self.chunk;
        let saved = 7 * width + top_k * expert_floats(self.shape) + states + router_floats(self.shape);
        let matrices = self.tensors().into_iter().filter(|spec| spec.role == Role::Matrix);
        let share = |spec: &ParamSpec| {
            if spec.name.contains(".moe.") { top_k as f64 / n_experts as f64 } else { 1.0 }
        };
        let weights: f64 = matrices.map(|spec| spec.count() as f64 * share(&spec)).sum();
        // The router, and each head's scans of a chunk, take a time that hardly depends on the width.
        let small = 1e4 * n_oscillators as f64 + 3e5 * (n_heads * n_levels) as f64 / self.chunk as f64;
        Footprint {
            rows: tokens,
            outputs: labels,
            layers: n_layers,
            hidden_size: width,
            multiply_adds: tokens * (weights + n_layers as f64 * small),
            saved_per_layer: tokens * saved as f64,
        }
    }

    fn gpu_extra_floats(&self, tokens: usize) -> f64 {
        let padding = padding_rows(tokens * self.shape.top_k, self.shape.n_experts);
        // The fused router keeps only its gates, in f32.
        let saving = router_floats(self.shape) - 2 * self.shape.n_experts;
        (padding * expert_floats(self.shape)) as f64 - (tokens * saving) as f64
    }

    fn unpack(&self, stored: Stored) -> Vec<(String, Stored)> {
        vec![(stored.name.clone(), stored)]
    }

    fn ignores(&self, name: &str) -> bool {
        name.rsplit('.').next().is_some_and(|last| BUFFERS.contains(&last))
    }

    fn build(&self, options: &BuildOptions) -> Result<Box<dyn Model>> {
        let params = self.shape.tensors().into_iter().map(|(spec, initializer)| {
            self.files.source.store.monitor.check_stop()?;
            options.param(&spec, || initializer.draw(&spec, self.init))
        });
        let network = Network::new(self.shape, self.chunk, params.collect::<Result<_>>()?, options)?;
        Ok(Box::new(Fractus { spec: self.clone(), network: network.into() }))
    }
}

struct Fractus {
    spec: FractusSpec,
    network: Rc<Network>,
}

impl Model for Fractus {
    fn params(&self) -> Vec<Param> {
        self.network.params.clone()
    }

    fn forward(&self, tape: &Tape, pass: &Pass) -> Result<Predictions> {
        self.network.forward(tape, pass)
    }

    fn head(&self) -> &Head {
        &self.network.head
    }

    fn causal_lm(&self) -> Option<Rc<dyn CausalLm>> {
        Some(self.network.clone())
    }

    fn drafter<'a>(&'a self, prompts: &[Sample], capacities: &[usize]) -> Result<Box<dyn Drafter + 'a>> {
        Autoregressive::start(&*self.network, prompts, capacities)
    }

    fn state_dict(&self, dtype: Option<DType>) -> Result<StateDict<'_>> {
        let dtype = dtype.unwrap_or(DType::F32);
        let config = self.spec.config();
        let tensors = self.network.params.iter().map(|param| pending(param.name(), param, dtype)).collect();
        let vocabulary = self.network.head.vocabulary.as_ref();
        Ok(StateDict {
            config,
            generation_config: None,
            dtype,
            tensors,
            vocabulary,
            source: &self.spec.files.source,
        })
    }
}
