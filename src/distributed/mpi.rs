//! The process group over MPI. An MPI error ends the job, which is MPI's default.

use std::sync::Mutex;

use candle_core::Tensor;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::process_group::ProcessGroup;
use crate::error::{Error, Result};
use crate::ops;

/// The floats in one message, which bounds the extra memory of an all-reduce.
const BUCKET: usize = 1 << 20;

/// Dropping the universe finalizes MPI.
pub struct Mpi(Mutex<Option<Universe>>);

impl Mpi {
    /// Also returns this process's rank. `count` is the number of ranks that the launcher started.
    pub fn start(count: usize) -> Result<(Self, usize)> {
        let (universe, _) =
            mpi::initialize_with_threading(mpi::Threading::Funneled).expect("a process joins once");
        let world = universe.world();
        if world.size() as usize != count {
            return Err(Error::input(format!(
                "this was launched as {count} ranks, and MPI found {}",
                world.size()
            ))
            .hint("use the `mpirun` of the MPI that runner was built with, or `srun --mpi=pmix`"));
        }
        Ok((Self(Mutex::new(Some(universe))), world.rank() as usize))
    }
}

impl ProcessGroup for Mpi {
    fn all_gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        // Append a byte, since the address of an empty slice can equal `MPI_IN_PLACE`.
        let own = &[own, &[0]].concat()[..];
        let world = SimpleCommunicator::world();
        let mut lengths = vec![0; world.size() as usize];
        world.all_gather_into(&(own.len() as i32), &mut lengths[..]);
        let starts =
            Vec::from_iter(lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))));
        let mut all = vec![0u8; lengths.iter().sum::<i32>() as usize];
        world.all_gather_varcount_into(own, &mut PartitionMut::new(&mut all[..], &lengths[..], &starts[..]));
        starts
            .iter()
            .zip(&lengths)
            .map(|(&start, &length)| all[start as usize..][..length as usize - 1].into())
            .collect()
    }

    /// A GPU's tensors pass through the host.
    fn all_reduce(&self, tensors: &[Tensor]) -> Result<()> {
        let world = SimpleCommunicator::world();
        let mut own = Vec::new();
        Ok(tensors.iter().try_for_each(|tensor| {
            ops::edit_on_host(tensor, |numbers| {
                for bucket in numbers.chunks_mut(BUCKET) {
                    bucket.clone_into(&mut own);
                    world.all_reduce_into(&own[..], bucket, SystemOperation::sum());
                }
            })
        })?)
    }

    fn close(&self, failure: Option<u8>) {
        match failure {
            Some(code) => SimpleCommunicator::world().abort(code.into()),
            None => drop(self.0.lock().map(|mut universe| universe.take())),
        }
    }
}
