//! Compares every op on a backend with its reference implementation on the CPU, forwards and backwards, at sizes that
//! do not fill whole tiles.

pub(super) mod cases;
mod compare;

#[cfg(test)]
pub(super) use compare::quick_check;
pub use compare::{Finding, matmul_rate, native_matmuls, run};
