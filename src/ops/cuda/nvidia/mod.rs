//! The real driver: candle's device for memory, cudarc for launches, and cuBLAS for matmuls.

mod compile;
mod device;
#[cfg(feature = "nccl")]
mod nccl;
mod staging;

pub use device::{NvidiaDriver, devices};
#[cfg(feature = "nccl")]
pub use nccl::Communicator;
