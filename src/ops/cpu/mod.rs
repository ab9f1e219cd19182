//! What the fast CPU paths are made of: threads, vector instructions and views of tensors' memory.

pub mod attention;
pub mod bf16;
pub mod curves;
pub mod delta_rule;
pub mod gemm;
pub mod int8;
mod kernel;
pub mod linear_attention;
pub mod math;
pub mod matrix;
mod memory;
mod pack;
pub mod paths;
pub mod simd;
mod tasks;
#[cfg(test)]
mod tests;
mod threads;

#[cfg(feature = "mpi")]
pub use memory::edit_on_host;
pub use memory::{Read, assume_init, filled, map_rows, read, row, tensor, uninit, write};
pub use threads::{GRAIN, set_threads};
