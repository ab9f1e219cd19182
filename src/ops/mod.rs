//! Differentiable operations over candle's tensors.
//!
//! Each op's file holds its reference form in plain candle ops, which defines it and runs on any
//! device, and its fast CPU path with a hand-written backward. `gpu` has its launches. Activations are
//! `[rows, width]`.
//!
//! On the CPU every sum runs in an order that depends on neither the number of threads nor the
//! other rows. Exact resumes and lossless speculative decoding both rest on that.

mod activation;
mod attention;
mod backend;
pub mod check;
mod cpu;
mod experts;
mod gpu;
mod grouped;
mod linear;
mod linear_attention;
mod muon;
mod norm;
mod objective;
mod param;
mod rope;
mod rows;
mod tape;
#[cfg(test)]
pub mod tests;
mod update;

pub use activation::Gelu;
pub use attention::{Heads, Segment};
pub use backend::Backend;
#[cfg(feature = "mpi")]
pub use cpu::edit_on_host;
pub use cpu::{instructions, matmul_rate, set_threads};
pub use experts::Dispatch;
#[cfg(feature = "nccl")]
pub use gpu::Communicator;
pub use gpu::{DeviceInfo, devices, set_local_rank};
pub use linear::Linear;
pub use linear_attention::Levels;
pub use muon::MuonStep;
pub use norm::Norm;
pub use objective::{Objective, TeacherLogits, Truth, argmax, probabilities, score, smooth_l1};
pub use param::{Param, ParamSpec, Role, WeakParam};
pub use rope::Rotation;
pub use rows::write_rows;
pub use tape::{Tape, Value};
pub use update::{AdamWStep, Clipping, SgdStep, blend};

/// The index of a row or a token that does not exist.
pub const NONE: u32 = u32::MAX;
