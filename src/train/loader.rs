//! Reading the next step's batches on another thread, while this one's are computed.

use std::sync::mpsc::{self, Receiver};
use std::thread::Scope;

use crate::data::{Batch, Dataset, Position, Sampler};
use crate::distributed::Ranks;
use crate::error::Result;

/// Its thread builds host data only, and ends when this is dropped.
pub struct DataLoader(Receiver<(Result<Vec<Batch>>, Position)>);

impl DataLoader {
    pub fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        data: &'scope Dataset,
        sampler: &'scope Sampler,
        batch_size: usize,
        ranks: &'scope Ranks,
        mut position: Position,
    ) -> Self {
        let (sender, receiver) = mpsc::sync_channel(0);
        scope.spawn(move || {
            loop {
                let (picks, next) = sampler.next(position);
                position = next;
                let own = picks.chunks(batch_size).skip(ranks.rank).step_by(ranks.world_size);
                let batches = own.map(|picks| data.gather(picks.iter().copied()));
                if sender.send((batches.collect(), position)).is_err() {
                    return;
                }
            }
        });
        Self(receiver)
    }

    /// This rank's micro-batches of a step, which are dealt out in turn; and the position after the step.
    pub fn next(&self) -> Result<(Vec<Batch>, Position)> {
        let (batches, position) = self.0.recv().expect("the thread lives as long as its receiver");
        Ok((batches?, position))
    }
}
