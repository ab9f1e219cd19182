//! The reference implementations, in plain candle. They define the ops and run on any device. The tests and
//! `runner doctor` compare the CPU's and the GPU's kernels with them.
//!
//! They avoid candle's fused ops, which cut the gradient, so `Tape::plain` can differentiate them.

pub mod attention;
pub mod delta_rule;
pub mod layers;
pub mod linear_attention;
pub mod objective;
pub mod optim;
pub mod oscillators;
