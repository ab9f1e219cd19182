//! Reading the next step's batches on another thread, while this one's are computed.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::Scope;

use crate::data::{Batch, Dataset, Pick, Position, Sampler};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::teacher::ReadAhead;

/// The most bytes of a step to prefetch. The rest is read when it is needed.
const READ_AHEAD_BYTES: usize = 4 << 20;

/// This rank's micro-batches of a step. They are assigned to the ranks round-robin.
pub struct StepData<'a> {
    data: &'a Dataset,
    picks: Vec<Pick>,
    batch_size: usize,
    /// The micro-batches that were prefetched.
    ready: Vec<Batch>,
}

impl StepData<'_> {
    pub fn len(&self) -> usize {
        self.picks.len().div_ceil(self.batch_size)
    }

    pub fn get(&self, index: usize) -> Result<Batch> {
        match self.ready.get(index) {
            Some(batch) => Ok(batch.clone()),
            None => {
                self.data.gather(self.picks[index * self.batch_size..].iter().copied().take(self.batch_size))
            }
        }
    }

    /// A batch that cannot be read fails again when the step asks for it.
    fn read_ahead(&mut self, teacher: Option<&ReadAhead>) {
        let mut bytes = 0;
        while self.ready.len() < self.len() && bytes < READ_AHEAD_BYTES {
            let Ok(batch) = self.get(self.ready.len()) else { return };
            if let Some(read_ahead) = teacher {
                read_ahead(&batch);
            }
            bytes += batch.memory();
            self.ready.push(batch);
        }
    }
}

/// Its thread builds host data only, and ends when this is dropped.
pub struct DataLoader<'a>(Receiver<(StepData<'a>, Position)>);

impl<'a> DataLoader<'a> {
    pub fn start(
        scope: &'a Scope<'a, '_>,
        data: &'a Dataset,
        sampler: &'a Sampler,
        batch_size: usize,
        ranks: &'a Ranks,
        teacher: Option<Arc<ReadAhead>>,
        mut position: Position,
    ) -> Self {
        let (sender, receiver) = mpsc::sync_channel(0);
        scope.spawn(move || {
            loop {
                let (picks, next) = sampler.next(position);
                position = next;
                let own = picks.chunks(batch_size).skip(ranks.rank).step_by(ranks.world_size);
                let mut step =
                    StepData { data, picks: own.flatten().copied().collect(), batch_size, ready: Vec::new() };
                step.read_ahead(teacher.as_deref());
                if sender.send((step, position)).is_err() {
                    return;
                }
            }
        });
        Self(receiver)
    }

    /// The next step's data, and the sampler's position after it.
    pub fn next(&self) -> (StepData<'a>, Position) {
        self.0.recv().expect("the thread lives as long as its receiver")
    }
}
