//! The processes that train one model together, as `mpirun` or `srun` starts them.

mod link;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
mod nccl;
mod world;

pub use world::Ranks;
