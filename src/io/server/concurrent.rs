//! Running many requests at once, with their results in order.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::monitor::Monitor;

/// How often the wait for a result checks for a stop signal.
const POLL: Duration = Duration::from_millis(50);
/// Jobs start at most this many times the concurrency ahead of the oldest unfinished one.
const MAX_AHEAD: usize = 16;

/// Runs up to `concurrency` of the `jobs` at once, and passes their results to `take` in order, in batches. After a
/// failure, the results before it are still passed on. A stop signal does not wait for running jobs.
pub fn concurrently<J: Send + 'static, R: Send + 'static>(
    concurrency: usize,
    monitor: &Monitor,
    jobs: impl Iterator<Item = Result<J>>,
    work: impl Fn(J) -> Result<R> + Send + Sync + 'static,
    mut take: impl FnMut(Vec<R>) -> Result<()>,
) -> Result<()> {
    let (sender, results) = mpsc::channel();
    let work = Arc::new(work);
    let mut jobs = jobs.fuse();
    // Results that wait for an earlier job to finish.
    let mut early: BTreeMap<usize, Result<R>> = BTreeMap::new();
    let mut started = 0;
    let mut taken = 0;
    loop {
        let has_failed = early.values().any(Result::is_err);
        while !has_failed
            && started - taken - early.len() < concurrency
            && started - taken < MAX_AHEAD * concurrency
        {
            let Some(job) = jobs.next().transpose()? else { break };
            let (work, sender, number) = (work.clone(), sender.clone(), started);
            let thread = std::thread::Builder::new().spawn(move || _ = sender.send((number, work(job))));
            thread.map_err(|error| {
                Error::failed(format!("cannot start a request: {error}")).hint("lower the concurrency")
            })?;
            started += 1;
        }
        if started == taken {
            return Ok(());
        }
        early.extend(results.recv_timeout(POLL).ok().into_iter().chain(results.try_iter()));
        let mut ready = Vec::new();
        let mut outcome = monitor.check_stop();
        while let Some(result) = early.remove(&(taken + ready.len())) {
            match result {
                Ok(result) => ready.push(result),
                Err(error) => outcome = Err(error),
            }
        }
        taken += ready.len();
        if !ready.is_empty() {
            take(ready)?;
        }
        outcome?;
    }
}
