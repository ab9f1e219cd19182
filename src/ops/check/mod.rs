//! Every op on a backend against its reference form on the CPU, forwards and backwards, at awkward sizes.

pub(super) mod cases;
mod compare;

#[cfg(test)]
pub(super) use compare::quick_check;
pub use compare::{Finding, matmul_rate, run, twins};
