//! The processes that train one model together, as `mpirun` or `srun` starts them.
//!
//! Every rank runs the same code on the same state, and only the first, the leader, writes and prints.
//! Each method here is collective: all ranks must call it, in the same order. On one rank they cost nothing.

#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "nccl")]
mod nccl;

use std::sync::OnceLock;

use candle_core::{Device, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Kind, Result};
use crate::monitor::Monitor;
use crate::ops;
use crate::types::Carry;

/// How ranks reach each other.
trait Link: Send + Sync {
    /// Every rank's bytes, in their order.
    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>>;
    /// Replaces each f32 tensor by its sum over the ranks, the same bits on all of them.
    fn sum(&self, tensors: &[Tensor]) -> Result<()>;
    /// Waits for the others to end too; or with an exit code, ends them all at once.
    fn close(&self, failure: Option<u8>);
}

pub struct Ranks {
    pub index: usize,
    pub count: usize,
    /// How many of them this machine has.
    pub neighbours: usize,
    /// With the only monitor that hears signals, so that no rank stops without the others.
    link: Option<(Box<dyn Link>, Monitor)>,
}

pub static ALONE: Ranks = Ranks { index: 0, count: 1, neighbours: 1, link: None };
static WORLD: OnceLock<Ranks> = OnceLock::new();

pub fn world() -> &'static Ranks {
    WORLD.get().unwrap_or(&ALONE)
}

/// What Open MPI, MPICH and Slurm say of the launch, whichever started this process.
fn launched(names: [&str; 3]) -> Option<usize> {
    names.into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

/// Joins the other ranks, if this process was launched as one of several. Gives the monitor to go on with.
pub fn join(monitor: Monitor) -> Result<Monitor> {
    let count = launched(["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"]).unwrap_or(1);
    if count == 1 {
        return Ok(monitor);
    }
    let (link, index) = connect(count)?;
    let hosts = link.gather(sysinfo::System::host_name().unwrap_or_default().as_bytes());
    let among = |hosts_so_far: &[Vec<u8>]| hosts_so_far.iter().filter(|host| **host == hosts[index]).count();
    ops::set_local_rank(among(&hosts[..index]));
    _ = WORLD.set(Ranks { index, count, neighbours: among(&hosts), link: Some((link, monitor.clone())) });
    Ok(if index == 0 { monitor.unstoppable() } else { Monitor::silent() })
}

/// The link, and this rank's number.
#[cfg(feature = "mpi")]
fn connect(count: usize) -> Result<(Box<dyn Link>, usize)> {
    let (link, index) = mpi::Mpi::start(count)?;
    #[cfg(feature = "nccl")]
    let link = nccl::Nccl::new(link);
    Ok((Box::new(link), index))
}

#[cfg(not(feature = "mpi"))]
fn connect(count: usize) -> Result<(Box<dyn Link>, usize)> {
    Err(Error::input(format!(
        "this was launched as {count} ranks, and this build of runner cannot join them"
    ))
    .hint("install it with `--features mpi`, or `--features nccl` for GPUs; or launch one task"))
}

/// Ends this process's part in the job, after `report`. A failure ends the whole job.
pub fn leave(error: Option<&Error>, report: impl FnOnce()) {
    let (ranks, failure) =
        (world(), error.map(|error| error.0.kind).filter(|kind| !matches!(kind, Kind::Stopped(_))));
    // All ranks meet most errors, and then the leader's message should be the only one.
    if !ranks.leads() && failure.is_some() {
        std::thread::sleep(std::time::Duration::from_secs(3));
    }
    (ranks.leads() || failure.is_some()).then(report);
    ranks.link.iter().for_each(|(link, _)| link.close(failure.map(Kind::exit_code)));
}

impl Ranks {
    pub fn leads(&self) -> bool {
        self.index == 0
    }

    /// Every rank's value, in their order.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let Some((link, _)) = &self.link else { return Ok(vec![own]) };
        let all = postcard::to_allocvec(&own)
            .and_then(|own| link.gather(&own).iter().map(|bytes| postcard::from_bytes(bytes)).collect());
        all.map_err(|error| {
            Error::failed(format!("the ranks do not understand each other: {error}"))
                .hint("run the same build on every node")
        })
    }

    /// The leader's value.
    pub fn announce<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<T> {
        Ok(self.gather(own)?.swap_remove(0))
    }

    /// Returns once every rank has come here.
    pub fn meet(&self) -> Result<()> {
        self.announce(())
    }

    /// Fails unless all ranks found the same of `what`.
    pub fn agree<T: Serialize + DeserializeOwned + PartialEq>(&self, what: &str, own: T) -> Result<()> {
        let all = self.gather(own)?;
        all.iter().position(|theirs| *theirs != all[0]).map_or(Ok(()), |rank| {
            Err(Error::failed(format!("ranks 0 and {rank} do not see the same {what}")).hint(
                "all nodes need the same recipe and inputs, and one shared file system, with working locks, for the run's folder and RUNNER_CACHE",
            ))
        })
    }

    /// Fails on every rank once a signal has asked any of them to stop.
    pub fn proceed(&self, monitor: &Monitor) -> Result<()> {
        let signals = self.gather(self.link.as_ref().map_or(monitor, |(_, hearing)| hearing).signal())?;
        signals.into_iter().flatten().next().map_or(Ok(()), |signal| Err(Error::stopped(signal)))
    }

    pub fn sum(&self, tensors: &[Tensor]) -> Result<()> {
        self.link.iter().try_for_each(|(link, _)| link.sum(tensors))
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
            let round: Vec<I> = items.by_ref().take(self.count).collect::<Result<_>>()?;
            if round.is_empty() {
                return Ok(());
            }
            self.proceed(monitor)?;
            let results = self.gather(round.get(self.index).map(&mut work).transpose()?)?;
            round
                .into_iter()
                .zip(results.into_iter().flatten())
                .try_for_each(|(item, result)| take(item, result))?;
        }
    }

    /// All ranks' carried state, with `rows` for each.
    pub fn join_carry(&self, own: &Carry, rows: usize) -> Result<Carry> {
        if self.count == 1 {
            return Ok(own.clone());
        }
        // The leader has the first samples, so it has every tensor that another has.
        let shapes = self.announce(Vec::from_iter(
            own.0.iter().map(|(name, held)| (name.clone(), held.dims().to_vec())),
        ))?;
        let each = shapes.into_iter().map(|(name, shape)| {
            let held = own.read(&name, &[&[rows], &shape[1..]].concat(), &Device::Cpu)?;
            let all = held.pad_with_zeros(0, self.index * rows, (self.count - 1 - self.index) * rows)?;
            self.sum(std::slice::from_ref(&all)).map(|()| (name, all))
        });
        each.collect::<Result<_>>().map(Carry)
    }

    /// This rank's part of that.
    pub fn split_carry(&self, all: Carry, rows: usize) -> Result<Carry> {
        if self.count == 1 {
            return Ok(all);
        }
        let each = all.0.iter().map(|(name, held)| {
            let padded = all.read(name, &[&[rows * self.count], &held.dims()[1..]].concat(), &Device::Cpu)?;
            Ok((name.clone(), padded.narrow(0, self.index * rows, rows)?))
        });
        each.collect::<Result<_>>().map(Carry)
    }
}
