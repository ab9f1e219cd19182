//! A process's place among the ranks, and what they do together.
//!
//! Every rank runs the same code on the same state, and only the main rank writes and prints. Each method
//! that talks to the others is collective: all ranks must call it, in the same order. On one rank they cost nothing.

use std::sync::Arc;

use candle_core::Tensor;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::process_group::ProcessGroup;
use crate::error::{Error, Kind, Result};
use crate::monitor::Monitor;
use crate::ops;

#[derive(Clone)]
pub struct Ranks {
    pub rank: usize,
    pub world_size: usize,
    /// How many of them this machine has.
    pub local_world_size: usize,
    /// The process group, and the only monitor that receives signals, so that no rank stops without the others.
    group: Option<(Arc<dyn ProcessGroup>, Monitor)>,
}

/// The first of these environment variables that is set, to cover Open MPI, MPICH and Slurm.
fn launcher_variable(names: [&str; 3]) -> Option<usize> {
    names.into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

/// Returns the process group and this process's rank.
#[cfg(feature = "mpi")]
fn connect(count: usize) -> Result<(Arc<dyn ProcessGroup>, usize)> {
    let (group, index) = super::mpi::Mpi::start(count)?;
    #[cfg(feature = "nccl")]
    let group = super::nccl::Nccl::new(group, index, count);
    Ok((Arc::new(group), index))
}

#[cfg(not(feature = "mpi"))]
fn connect(count: usize) -> Result<(Arc<dyn ProcessGroup>, usize)> {
    Err(Error::input(format!(
        "this was launched as {count} ranks, and this build of runner has no support for distributed training"
    ))
    .hint("install it with `--features mpi`, or `--features nccl` for GPUs; or launch a single task"))
}

impl Ranks {
    pub fn single() -> Self {
        Self { rank: 0, world_size: 1, local_world_size: 1, group: None }
    }

    /// Joins the other ranks, if this process was launched as one of several. Also returns the monitor to use from
    /// then on.
    pub fn join(monitor: Monitor) -> Result<(Self, Monitor)> {
        let world_size =
            launcher_variable(["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]).unwrap_or(1);
        if world_size == 1 {
            return Ok((Self::single(), monitor));
        }
        let (group, rank) = connect(world_size)?;
        let hosts = group.all_gather(sysinfo::System::host_name().unwrap_or_default().as_bytes());
        let here = |some: &[Vec<u8>]| some.iter().filter(|host| **host == hosts[rank]).count();
        ops::set_local_rank(here(&hosts[..rank]));
        let own = if rank == 0 { monitor.unstoppable() } else { Monitor::silent() };
        Ok((Self { rank, world_size, local_world_size: here(&hosts), group: Some((group, monitor)) }, own))
    }

    /// Leaves the job, after calling `report` with this rank's error if it should be shown. A failure ends the whole
    /// job.
    pub fn leave(&self, error: Option<&Error>, report: impl FnOnce(&Error)) {
        let failure = error.map(|error| error.0.kind).filter(|kind| !matches!(kind, Kind::Stopped(_)));
        // Most errors hit all ranks. Waiting lets the main rank report it and end the job first.
        if !self.is_main() && failure.is_some() {
            std::thread::sleep(std::time::Duration::from_secs(3));
        }
        if let Some(error) = error.filter(|_| self.is_main() || failure.is_some()) {
            report(error);
        }
        if let Some((group, _)) = &self.group {
            group.close(failure.map(Kind::exit_code));
        }
    }

    pub fn is_main(&self) -> bool {
        self.rank == 0
    }

    /// Every rank's value, in their order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let Some((group, _)) = &self.group else { return Ok(vec![own]) };
        let all = postcard::to_allocvec(&own)
            .and_then(|own| group.all_gather(&own).iter().map(|bytes| postcard::from_bytes(bytes)).collect());
        all.map_err(|error| {
            Error::failed(format!("cannot decode a message from another rank: {error}"))
                .hint("run the same build of runner on every node")
        })
    }

    /// `all_gather` for a value that may have failed on some rank. Then all ranks fail.
    pub fn all_gather_results<T: Serialize + DeserializeOwned>(&self, own: Result<T>) -> Result<Vec<T>> {
        let failure = own.as_ref().err().cloned();
        let all = self.all_gather(own.map_err(|error| error.to_string()))?;
        all.into_iter().collect::<Result<_, String>>().map_err(|message| {
            let mut error = failure.unwrap_or_else(|| Error::failed(message));
            error.0.is_collective = true;
            error
        })
    }

    /// The main rank's value.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<T> {
        Ok(self.all_gather(own)?.swap_remove(0))
    }

    /// Returns once every rank has come here.
    pub fn barrier(&self) -> Result<()> {
        self.broadcast(())
    }

    /// Fails unless all ranks have the same value. `what` names it in the error.
    pub fn agree<T: Serialize + DeserializeOwned + PartialEq>(&self, what: &str, own: T) -> Result<()> {
        let all = self.all_gather(own)?;
        all.iter().position(|value| *value != all[0]).map_or(Ok(()), |rank| {
            Err(Error::failed(format!("ranks 0 and {rank} do not see the same {what}")).hint(
                "all nodes need the same recipe and inputs, and one shared file system, with working locks, for the run's folder and RUNNER_CACHE",
            ))
        })
    }

    /// Fails on every rank once a signal has asked any of them to stop.
    pub fn check_stop(&self, monitor: &Monitor) -> Result<()> {
        let signals =
            self.all_gather(self.group.as_ref().map_or(monitor, |(_, receiver)| receiver).signal())?;
        signals.into_iter().flatten().next().map_or(Ok(()), |signal| Err(Error::stopped(signal)))
    }

    /// Replaces each f32 tensor by its sum over the ranks.
    pub fn all_reduce(&self, tensors: &[Tensor]) -> Result<()> {
        self.group.as_ref().map_or(Ok(()), |(group, _)| group.all_reduce(tensors))
    }

    /// Runs `work` on the items round-robin over the ranks. Every rank then gets all results through `take`, in
    /// order.
    pub fn share<I, R: Serialize + DeserializeOwned>(
        &self,
        monitor: &Monitor,
        mut items: impl Iterator<Item = Result<I>>,
        mut work: impl FnMut(&I) -> Result<R>,
        mut take: impl FnMut(I, R) -> Result<()>,
    ) -> Result<()> {
        loop {
            let round: Vec<I> = items.by_ref().take(self.world_size).collect::<Result<_>>()?;
            if round.is_empty() {
                return Ok(());
            }
            self.check_stop(monitor)?;
            let results = self.all_gather_results(round.get(self.rank).map(&mut work).transpose())?;
            round
                .into_iter()
                .zip(results.into_iter().flatten())
                .try_for_each(|(item, result)| take(item, result))?;
        }
    }
}
