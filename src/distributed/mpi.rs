//! The link over MPI. Its errors end the job, as is MPI's default.

use std::sync::Mutex;

use candle_core::Tensor;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::link::Link;
use crate::error::{Error, Result};
use crate::ops;

/// The numbers in one message, which bounds the memory that a sum takes.
const PIECE: usize = 1 << 20;

/// Dropping the universe finalizes MPI.
pub struct Mpi(Mutex<Option<Universe>>);

impl Mpi {
    /// With this rank's number, among the `count` that the launcher started.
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

impl Link for Mpi {
    fn all_gather(&self, own: &[u8]) -> Vec<Vec<u8>> {
        // With one byte more, since the address of an empty slice is also MPI's mark for "in place".
        let (world, own) = (SimpleCommunicator::world(), &[own, &[0]].concat()[..]);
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
        let (world, mut own) = (SimpleCommunicator::world(), Vec::new());
        Ok(tensors.iter().try_for_each(|tensor| {
            ops::edit_on_host(tensor, |numbers| {
                for piece in numbers.chunks_mut(PIECE) {
                    piece.clone_into(&mut own);
                    world.all_reduce_into(&own[..], piece, SystemOperation::sum());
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
