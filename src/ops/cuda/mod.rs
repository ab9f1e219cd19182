//! The ops on a GPU: launches of the kernels in `kernels/`, and matmuls by cuBLAS.
//!
//! They reach the GPU through a [`driver::Driver`]. Only the real one, `nvidia`, needs CUDA. In tests `host`
//! runs the same kernels on the CPU, so all the rest is compiled and tested in every build. No op here reads
//! a result back.

mod attention;
mod delta_net;
mod devices;
#[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code, reason = "this build has no driver"))]
mod driver;
mod experts;
mod gpu;
#[cfg(test)]
pub mod host;
#[cfg(test)]
mod host_memory;
mod linear;
mod linear_attention;
#[cfg(feature = "cuda")]
mod nvidia;
mod objective;
mod oscillators;
mod pointwise;
mod rows;
mod sampling;
mod traffic;
mod update;

pub use devices::{devices, set_local_rank};
pub use driver::{DeviceInfo, DeviceMemory, Op};
pub use experts::{Tiles, padding_rows};
pub use gpu::Gpu;
#[cfg(feature = "nccl")]
pub use nvidia::Communicator;
pub use traffic::Traffic;
pub use update::muon_workspace_bytes;
