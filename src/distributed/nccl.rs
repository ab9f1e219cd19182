//! The process group for GPUs. NCCL does the all-reduce, and MPI carries everything else, including NCCL's unique
//! id.

use std::sync::OnceLock;

use candle_core::Tensor;

use super::mpi::Mpi;
use super::process_group::ProcessGroup;
use crate::error::Result;
use crate::ops::Communicator;

pub struct Nccl {
    host: Mpi,
    rank: usize,
    world_size: usize,
    /// Made at the first all-reduce, when the GPU is open.
    communicator: OnceLock<Communicator>,
}

impl Nccl {
    pub fn new(host: Mpi, rank: usize, world_size: usize) -> Self {
        Self { host, rank, world_size, communicator: OnceLock::new() }
    }
}

impl ProcessGroup for Nccl {
    fn all_gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        self.host.all_gather(own)
    }

    fn all_reduce(&self, tensors: &[Tensor]) -> Result<()> {
        let Some(device) = tensors.first().map(Tensor::device).filter(|device| !device.is_cpu()) else {
            return self.host.all_reduce(tensors);
        };
        if let Some(communicator) = self.communicator.get() {
            return Ok(communicator.sum(tensors)?);
        }
        let own = if self.rank == 0 { Communicator::new_id()? } else { Vec::new() };
        let id = self.host.all_gather(&own).swap_remove(0);
        let joined = Communicator::join(device, &id, self.rank, self.world_size)?;
        Ok(self.communicator.get_or_init(|| joined).sum(tensors)?)
    }

    fn close(&self, failure: Option<u8>) {
        self.host.close(failure);
    }
}
