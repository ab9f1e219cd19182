//! The processes that train one model together, as `mpirun` or `srun` starts them.

#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
mod nccl;
mod process_group;
mod world;

pub use world::Ranks;
