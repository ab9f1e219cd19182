//! The terms in which each part estimates its own time, memory and disk space.
//!
//! Time is counted in FLOPs of a large matmul. Other work is converted at rates that were fitted to the
//! shipped recipes.

use std::iter::Sum;

/// The FLOP-equivalent time of one activation in a forward or a backward pass, of one logit, and of reading
/// one byte of weights at batch size 1.
pub const ACTIVATION_FLOPS: f64 = 60.0;
pub const LOGIT_FLOPS: f64 = 100.0;
pub const BYTE_FLOPS: f64 = 6.0;
/// A factor on the live activations, for the memory that the allocator holds beyond them.
pub const ALLOCATOR_SLACK: f64 = 1.3;
/// The CUDA context, cuBLAS's workspace and the kernels. This is a typical value, not a measured one.
pub const CONTEXT_BYTES: f64 = 6e8;

#[derive(Debug, Clone, Copy, Default)]
pub struct Cost {
    pub flops: f64,
    /// Bytes, at the peak.
    pub memory: f64,
    /// Bytes left on disk.
    pub disk: f64,
}

/// The cost of parts that run one after the other: time and disk add up, and memory is the peak.
impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), |all, next| Self {
            flops: all.flops + next.flops,
            memory: all.memory.max(next.memory),
            disk: all.disk + next.disk,
        })
    }
}

/// The lengths of a dataset's samples, in tokens.
#[derive(Debug, Clone, Copy)]
pub struct SampleShape {
    /// The mean numbers of tokens and of labelled tokens.
    pub tokens: f64,
    pub labels: f64,
    pub longest: f64,
}

/// The cost of running a model on samples of one shape. All zeros if there is no such model.
#[derive(Debug, Clone, Copy, Default)]
pub struct ModelCost {
    pub weight_bytes: f64,
    /// The peak memory while its frozen weights are loaded.
    pub loading_bytes: f64,
    /// GPU memory for temporary copies of one layer's weights.
    pub workspace_bytes: f64,
    /// The FLOPs of a forward pass over one sample.
    pub flops: f64,
    /// The size of one sequence's KV cache or recurrent state.
    pub state_bytes: f64,
    /// The rows of logits for one sample, and their width.
    pub outputs: f64,
    pub vocab_size: usize,
}

/// A model's work on one sample.
#[derive(Debug, Clone, Copy)]
pub struct Footprint {
    /// The rows that pass through its layers, and through its head.
    pub rows: f64,
    pub outputs: f64,
    pub layers: usize,
    pub hidden_size: usize,
    /// The multiply-adds with the weights of all its layers.
    pub multiply_adds: f64,
    /// The floats that one layer keeps for the backward pass.
    pub saved_per_layer: f64,
}

impl Footprint {
    /// The FLOPs of a forward pass in which each row attends to `tokens` tokens.
    pub fn flops(&self, tokens: f64, vocab_size: usize) -> f64 {
        let width = self.hidden_size as f64;
        let layer = 2.0 * self.rows * width * tokens + self.saved_per_layer * ACTIVATION_FLOPS;
        2.0 * self.multiply_adds
            + self.layers as f64 * layer
            + self.outputs * vocab_size as f64 * (2.0 * width + LOGIT_FLOPS)
    }

    /// The floats that are alive at the peak of a backward pass.
    pub fn activations(&self, recompute: bool) -> f64 {
        let layers = self.layers as f64;
        let kept = if recompute {
            self.saved_per_layer + layers * self.rows * self.hidden_size as f64
        } else {
            layers * self.saved_per_layer
        };
        kept + self.saved_per_layer / 2.0
    }
}
