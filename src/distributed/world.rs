//! A process's place among the ranks, and what they do together.
//!
//! Every rank runs the same code on the same state, and only the main rank writes and prints. Each method
//! that talks to the others is collective: all ranks must call it, in the same order. On one rank they cost nothing.

use std::sync::Arc;

use candle_core::Tensor;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::Link;
use crate::error::{Error, Kind, Result};
use crate::monitor::Monitor;
use crate::ops;

#[derive(Clone)]
pub struct Ranks {
    pub rank: usize,
    pub world_size: usize,
    /// How many of them this machine has.
    pub local_world_size: usize,
    /// With the only monitor that hears signals, so that no rank stops without the others.
    link: Option<(Arc<dyn Link>, Monitor)>,
}

/// What Open MPI, MPICH and Slurm say of the launch, whichever started this process.
fn launched(names: [&str; 3]) -> Option<usize> {
    names.into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

/// The link, and this rank's number.
#[cfg(feature = "mpi")]
fn connect(count: usize) -> Result<(Arc<dyn Link>, usize)> {
    let (link, index) = super::mpi::Mpi::start(count)?;
    #[cfg(feature = "nccl")]
    let link = super::nccl::Nccl::new(link, index, count);
    Ok((Arc::new(link), index))
}

#[cfg(not(feature = "mpi"))]
fn connect(count: usize) -> Result<(Arc<dyn Link>, usize)> {
    Err(Error::input(format!(
        "this was launched as {count} ranks, and this build of runner cannot join them"
    ))
    .hint("install it with `--features mpi`, or `--features nccl` for GPUs; or launch one task"))
}

impl Ranks {
    pub fn single() -> Self {
        Self { rank: 0, world_size: 1, local_world_size: 1, link: None }
    }

    /// Joins the other ranks, if this process was launched as one of several. Gives the monitor to go on with.
    pub fn join(monitor: Monitor) -> Result<(Self, Monitor)> {
        let world_size = launched(["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]).unwrap_or(1);
        if world_size == 1 {
            return Ok((Self::single(), monitor));
        }
        let (link, rank) = connect(world_size)?;
        let hosts = link.all_gather(sysinfo::System::host_name().unwrap_or_default().as_bytes());
        let here = |some: &[Vec<u8>]| some.iter().filter(|host| **host == hosts[rank]).count();
        ops::set_local_rank(here(&hosts[..rank]));
        let own = if rank == 0 { monitor.unstoppable() } else { Monitor::silent() };
        Ok((Self { rank, world_size, local_world_size: here(&hosts), link: Some((link, monitor)) }, own))
    }

    /// Ends this process's part in the job, after it has had the chance to `report` its error. A failure
    /// ends the whole job.
    pub fn leave(&self, error: Option<&Error>, report: impl FnOnce(&Error)) {
        let failure = error.map(|error| error.0.kind).filter(|kind| !matches!(kind, Kind::Stopped(_)));
        // All ranks meet most errors, and then the main rank's message should be the only one.
        if !self.is_main() && failure.is_some() {
            std::thread::sleep(std::time::Duration::from_secs(3));
        }
        if let Some(error) = error.filter(|_| self.is_main() || failure.is_some()) {
            report(error);
        }
        if let Some((link, _)) = &self.link {
            link.close(failure.map(Kind::exit_code));
        }
    }

    pub fn is_main(&self) -> bool {
        self.rank == 0
    }

    /// Every rank's value, in their order.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let Some((link, _)) = &self.link else { return Ok(vec![own]) };
        let all = postcard::to_allocvec(&own)
            .and_then(|own| link.all_gather(&own).iter().map(|bytes| postcard::from_bytes(bytes)).collect());
        all.map_err(|error| {
            Error::failed(format!("the ranks do not understand each other: {error}"))
                .hint("run the same build on every node")
        })
    }

    /// The same, where a rank may have failed to get its value. Then all of them fail.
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

    /// Fails unless all ranks found the same of `what`.
    pub fn agree<T: Serialize + DeserializeOwned + PartialEq>(&self, what: &str, own: T) -> Result<()> {
        let all = self.all_gather(own)?;
        all.iter().position(|theirs| *theirs != all[0]).map_or(Ok(()), |rank| {
            Err(Error::failed(format!("ranks 0 and {rank} do not see the same {what}")).hint(
                "all nodes need the same recipe and inputs, and one shared file system, with working locks, for the run's folder and RUNNER_CACHE",
            ))
        })
    }

    /// Fails on every rank once a signal has asked any of them to stop.
    pub fn proceed(&self, monitor: &Monitor) -> Result<()> {
        let signals = self.all_gather(self.link.as_ref().map_or(monitor, |(_, hearing)| hearing).signal())?;
        signals.into_iter().flatten().next().map_or(Ok(()), |signal| Err(Error::stopped(signal)))
    }

    /// Replaces each f32 tensor by its sum over the ranks.
    pub fn all_reduce(&self, tensors: &[Tensor]) -> Result<()> {
        self.link.as_ref().map_or(Ok(()), |(link, _)| link.all_reduce(tensors))
    }

    /// Deals the items out in rounds, of one for each rank. Every rank then takes all the results, in order.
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
            self.proceed(monitor)?;
            let results = self.all_gather_results(round.get(self.rank).map(&mut work).transpose())?;
            round
                .into_iter()
                .zip(results.into_iter().flatten())
                .try_for_each(|(item, result)| take(item, result))?;
        }
    }
}
