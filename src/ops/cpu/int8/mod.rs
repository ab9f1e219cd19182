//! Matmuls in int8. Weights and rows of activations are both cut into blocks of 32 numbers, each with a scale.
//!
//! The sum of one block is a whole number, and so exact. An output adds those sums up in rising k, each times its
//! two scales. So every kernel gives the same bits, and no row depends on another.

mod blocks;
mod dots;
mod kernel;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use blocks::{BLOCK, Panels, from_panels, quantize, to_panels};
pub use kernel::Kernel;
