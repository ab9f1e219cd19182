//! Differentiable operations over candle's tensors.
//!
//! An op's file checks its arguments and dispatches to one of three implementations. The fast CPU one is in that file,
//! with a hand-written backward pass, and is built from the pieces in `cpu`. `cuda` has the GPU's, and `reference` has
//! the one in plain candle, which defines the op. Activations are `[rows, width]`, with a row for each token.
//!
//! On the CPU every sum runs in an order that depends on neither the number of threads nor the
//! other rows. Exact resumes and lossless speculative decoding both depend on that.

mod activation;
mod args;
mod attention;
mod autograd;
mod backend;
pub mod check;
mod conv;
mod cpu;
mod cuda;
mod delta_rule;
mod experts;
mod grouped;
mod linear;
mod linear_attention;
mod muon;
mod norm;
mod objective;
mod oscillators;
mod param;
mod reference;
mod rope;
mod rows;
mod sampling;
mod storage;
#[cfg(test)]
pub mod tests;
mod update;
mod workspace;

pub use args::{
    Activation, DeltaHeads, DeltaRule, Draw, Gelu, Heads, Levels, Linear, Lora, MuonStep, NONE, Norm,
    Objective, Oscillators, Penalty, Proposal, Sampling, Segment, Span, TeacherLogits, Truth,
};
pub use autograd::{Tape, Value};
pub use backend::Backend;
#[cfg(feature = "mpi")]
pub use cpu::edit_on_host;
pub use cpu::paths::{bf16_path, int8_path, int8_time_share, matmul_rate};
pub use cpu::set_threads;
pub use cpu::simd::{check_simd_variable, instructions};
#[cfg(feature = "nccl")]
pub use cuda::Communicator;
#[cfg(test)]
pub use cuda::Traffic;
pub use cuda::{DeviceInfo, devices, padding_rows, set_local_rank};
pub use experts::Dispatch;
pub use objective::{argmax, score, smooth_l1};
pub use oscillators::Routes;
pub use param::{Param, ParamSpec, Role, WeakParam};
pub use rope::Rotation;
pub use rows::write_rows;
pub use sampling::{draw, penalise, probabilities};
pub use update::{AdamWStep, Clipping, SgdStep, blend};
