//! The list of cases, with the op that each one checks.

use candle_core::{Result, Tensor};

use super::{layers, logits, mixers, optimizers, routing};
use crate::ops::Backend;
use crate::ops::cuda::Op;

/// Runs an op at a size, 0 for small or 1 for large, and returns its outputs and gradients.
pub type Case = fn(&Backend, usize) -> Result<Vec<Tensor>>;

pub const ALL: &[(Op, &str, Case)] = &[
    (Op::Linear, "linear", layers::linear),
    (Op::Fp8, "FP8 weights", layers::fp8),
    (Op::Int8, "int8 weights", layers::int8),
    (Op::Norms, "norms", layers::norms),
    (Op::Activations, "activations", layers::activations),
    (Op::Rope, "RoPE", layers::rope),
    (Op::Rows, "embedding and rows", layers::rows),
    (Op::Attention, "attention", mixers::attention),
    (Op::Losses, "head and losses", logits::losses),
    (Op::Sampling, "sampling", logits::sampling),
    (Op::Experts, "experts", routing::experts),
    (Op::DeltaNet, "Gated DeltaNet", mixers::delta_net),
    (Op::LinearAttention, "linear attention", mixers::linear_attention),
    (Op::Oscillators, "Fractus's router", routing::oscillators),
    (Op::Updates, "clipping, AdamW, SGD and EMA", optimizers::updates),
    (Op::Muon, "Muon", optimizers::muon),
];
