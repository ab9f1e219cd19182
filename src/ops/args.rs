//! The arguments and results that an op shares between its CPU, CUDA and reference implementations.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Tensor;

use super::{Param, Value};

/// The index of a row or a token that does not exist.
pub const NONE: u32 = u32::MAX;

#[derive(Clone)]
pub struct Linear {
    /// `[out, in]`
    pub weight: Param,
    pub bias: Option<Param>,
    pub lora: Option<Lora>,
}

/// A LoRA adapter, which adds `scale·x·Aᵀ·Bᵀ` to a linear layer's output.
#[derive(Clone)]
pub struct Lora {
    /// `[rank, in]` and `[out, rank]`
    pub a: Param,
    pub b: Param,
    pub scale: f32,
}

impl Linear {
    pub fn new(weight: Param, bias: Option<Param>) -> Self {
        Self { weight, bias, lora: None }
    }

    pub fn params(&self) -> impl Iterator<Item = &Param> {
        let adapter = self.lora.iter().flat_map(|lora| [&lora.a, &lora.b]);
        [&self.weight].into_iter().chain(&self.bias).chain(adapter)
    }
}

/// An RMS norm or a layer norm. Its gain is `weight + offset`, or just `offset` if it has no weight.
#[derive(Clone)]
pub struct Norm {
    pub size: usize,
    pub weight: Option<Param>,
    pub offset: f32,
    pub bias: Option<Param>,
    pub eps: f32,
    /// Whether the mean is subtracted first: a layer norm, rather than an RMS norm.
    pub layer_norm: bool,
}

impl Norm {
    pub fn new(weight: Param, bias: Option<Param>, eps: f32, layer_norm: bool) -> Self {
        Self { size: weight.spec().count(), weight: Some(weight), offset: 0.0, bias, eps, layer_norm }
    }

    /// An RMS norm that multiplies by a constant.
    pub fn fixed(size: usize, gain: f32, eps: f32) -> Self {
        Self { size, weight: None, offset: gain, bias: None, eps, layer_norm: false }
    }

    pub fn params(&self) -> impl Iterator<Item = &Param> {
        self.weight.iter().chain(&self.bias)
    }
}

/// x·Φ(x), with the normal distribution's Φ or with its tanh approximation.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Gelu {
    Erf,
    Tanh,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    Silu,
    Sigmoid,
    Gelu(Gelu),
    /// cap·tanh(x / cap)
    SoftCap(f32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

impl Heads {
    /// The number of query heads that share each KV head.
    pub fn group(&self) -> usize {
        self.query / self.kv
    }

    pub fn scale(&self) -> f32 {
        (self.dim as f32).powf(-0.5)
    }
}

/// Keys and values, `[keys, kv heads · dim]`, and the range of them that each query attends to.
/// Neither end of the ranges may decrease from one query to the next.
#[derive(Clone)]
pub struct Segment {
    pub keys: Value,
    pub values: Value,
    pub bounds: Arc<[Range<u32>]>,
}

/// What linear attention needs beside its queries, keys and values.
#[derive(Clone)]
pub struct Levels {
    /// For each level, what is added to the queries and keys before the feature map.
    pub offsets: Arc<[f32]>,
    /// The rows of each sequence. They follow each other, from row 0.
    pub spans: Arc<[Range<usize>]>,
    /// The recurrent state before those rows, as `[sequences, heads, levels, dim, dim + 1]`. No gradient reaches it.
    pub state: Tensor,
}

/// A Kuramoto router. The experts are points on a circle. After one step of the coupled oscillators, a token goes to
/// the experts that are nearest to their mean phase.
#[derive(Clone)]
pub struct Oscillators {
    /// The frequencies, and the coupling's two factors: `[count]`, `[count, rank]` and `[rank]`.
    pub params: [Param; 3],
    /// The cosines and the sines of the experts' angles, as two rows.
    pub directions: Tensor,
    /// Multiplies the cosine between the mean phase and an expert, which gives that expert's logit.
    pub sharpness: f64,
    pub top_k: usize,
}

/// The heads of a Gated DeltaNet. Each key head serves consecutive value heads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeltaHeads {
    pub key: usize,
    pub value: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl DeltaHeads {
    pub fn group(&self) -> usize {
        self.value / self.key
    }
}

/// The shape and the parameters of the gated delta rule.
#[derive(Clone)]
pub struct DeltaRule {
    pub heads: DeltaHeads,
    /// This and `dt_bias` have one element for each value head.
    pub a_log: Param,
    pub dt_bias: Param,
}

/// The rows of one sequence in a scan.
#[derive(Debug, Clone)]
pub struct Span {
    pub rows: Range<usize>,
    /// The index of the stored state that it starts from. That is overwritten with the state after the first `kept` rows.
    pub state: usize,
    pub kept: usize,
}

/// A loss on one row of logits. Below, q is the model's distribution and p the target's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Objective {
    /// −ln q at the data's label, or at the target's argmax.
    CrossEntropy { target_labels: bool },
    /// T²·KL(p ‖ q) at temperature T, or KL(q ‖ p) in reverse.
    Kl { temperature: f32, reverse: bool },
    /// ½·Σ|p − q|
    TotalVariation,
    /// With the overlap α = Σ min(p, q): −ln α; or else λ·KL(p ‖ q) + (1 − λ)(1 − α), where λ = exp(−3α) passes no gradient.
    Lk { log: bool },
}

/// The 3 in LK's λ = exp(−3α).
pub const LK_DECAY: f32 = 3.0;
/// The overlap is clamped to at least this before its logarithm is taken.
pub const LK_FLOOR: f32 = 1e-5;

impl Objective {
    pub fn reads_target(self) -> bool {
        self != Self::CrossEntropy { target_labels: false }
    }
}

/// What the rows of a chunk are compared with. A token that the model's vocabulary lacks is [`NONE`],
/// and an objective that needs that token is zero in that row.
pub struct Truth<'a> {
    pub labels: &'a [u32],
    pub target: Option<&'a TeacherLogits>,
}

/// The target's logits for the rows of a chunk.
pub struct TeacherLogits {
    /// Where two vocabularies differ in size, the tokens that only one has are padding, and are left out.
    pub logits: Tensor,
    pub argmax: Tensor,
}

/// What `score` compares a chunk of logits with, on the host.
pub(super) struct ScoreArgs<'a> {
    pub truth: &'a Truth<'a>,
    pub target_argmax: Vec<u32>,
    pub objectives: &'a [(Objective, f32)],
    /// The number of columns that both vocabularies have.
    pub shared: usize,
}

impl ScoreArgs<'_> {
    /// For each row, the objective's label: the data's token or the target's argmax.
    pub fn tokens(&self, objective: Objective) -> &[u32] {
        if objective.reads_target() { &self.target_argmax } else { self.truth.labels }
    }
}

/// The results of `score`, which stay on the device.
pub struct Scored {
    /// `[rows, objectives]`
    pub losses: Tensor,
    pub argmax: Tensor,
    /// The gradient of Σ scale·weight·loss, summed over rows and objectives, with respect to the logits.
    pub gradient: Option<Tensor>,
}

#[derive(Debug, Clone, Copy)]
pub enum Penalty {
    /// Divides a positive logit by this, and multiplies a negative one.
    Repetition(f32),
    Ban,
}

/// Far enough below any logit to get no probability, at any temperature.
pub const BANNED: f32 = -1e30;

/// How logits become probabilities. `top_k`, `top_p` and `min_p` apply in that order, as in `transformers`.
#[derive(Debug, Clone, Copy)]
pub struct Sampling {
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
}

impl Sampling {
    /// With no truncation.
    pub fn at(temperature: f32) -> Self {
        Self { temperature, top_k: 0, top_p: 1.0, min_p: 0.0 }
    }
}

/// A draft's token.
#[derive(Debug, Clone, Copy)]
pub struct Proposal {
    pub token: u32,
    /// The row of the draft's probabilities that it was sampled from, or [`NONE`] if it was chosen deterministically.
    pub row: u32,
}

/// The random numbers, from 0 to 1, that choose one token.
#[derive(Debug, Clone, Copy)]
pub struct Draw {
    /// The point of the cumulative distribution at which the token is taken.
    pub point: f64,
    /// A draft's proposal for this position, and the random number that accepts or rejects it.
    pub against: Option<(Proposal, f64)>,
}

/// Muon's update of one tensor. The last two axes are a matrix's, so a stack updates as its separate matrices.
pub struct MuonStep<'a> {
    pub param: &'a Param,
    /// The momentum buffer: the gradient's running mean.
    pub mean: &'a Tensor,
    /// The learning rate, times the scale for the matrix's shape.
    pub rate: f64,
    /// The factor that weight decay multiplies the weight by.
    pub keep: f64,
    pub momentum: f64,
}
