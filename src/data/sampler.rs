//! Which samples each step reads, as a function of the position in the data.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Pick;
use crate::error::{Error, Result};
use crate::random::Key;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    #[default]
    Shuffled,
    Sequential,
    Random,
    Streams,
}

impl Order {
    /// The sample at `place` in one pass over `count` samples. `key` seeds the pass.
    pub(super) fn pick(self, key: Key, place: usize, count: usize) -> Pick {
        match self {
            Self::Shuffled => Pick::At(key.permute(place, count)),
            Self::Random => Pick::Any(key.with(place)),
            Self::Sequential | Self::Streams => Pick::At(place),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub epoch: usize,
    /// The samples read so far in this epoch.
    pub offset: usize,
}

pub struct Sampler {
    order: Order,
    pub count: usize,
    batch: usize,
    /// How many contiguous parts of the data [`Order::Streams`] reads in parallel.
    streams: usize,
    drop_last: bool,
    /// Set if the dataset orders its own samples, and takes only the running index of each draw.
    numbers_draws: bool,
    key: Key,
}

impl Sampler {
    /// Reads `count` samples, `batch` at a time.
    pub fn new(order: Order, count: usize, batch: usize, drop_last: Option<bool>, key: Key) -> Result<Self> {
        if drop_last == Some(true) && count < batch && order != Order::Random {
            return Err(Error::input(format!(
                "the {count} samples do not fill one batch of {batch}, so `drop_last` would drop them all"
            ))
            .hint("lower `train.batch_size`, or set `drop_last = false`")
            .key("data.drop_last"));
        }
        Ok(Self {
            order,
            count,
            batch,
            streams: batch,
            drop_last: drop_last.unwrap_or(count >= batch),
            numbers_draws: false,
            key,
        })
    }

    pub fn in_streams(self, streams: usize) -> Self {
        Self { streams, ..self }
    }

    /// For a mixture, whose sources do not start again with each epoch.
    pub fn with_running_index(self) -> Self {
        Self { numbers_draws: true, ..self }
    }

    pub fn steps_per_epoch(&self) -> usize {
        if self.drop_last { (self.count / self.batch).max(1) } else { self.count.div_ceil(self.batch) }
    }

    /// The samples of the step at `position`, and the position after it.
    pub fn next(&self, mut position: Position) -> (Vec<Pick>, Position) {
        let Self { order, count, batch, streams, .. } = *self;
        let needed = if self.drop_last { batch } else { 1 };
        if position.offset > 0 && position.offset + needed > count {
            position = Position { epoch: position.epoch + 1, offset: 0 };
        }
        let end =
            if order == Order::Random { position.offset + batch } else { count.min(position.offset + batch) };
        let key = self.key.with(position.epoch);
        let per_epoch = count.min(self.steps_per_epoch() * batch);
        let stream_len = count / streams;
        let indices = (position.offset..end).map(|place| match order {
            _ if self.numbers_draws => Pick::At(position.epoch * per_epoch + place),
            Order::Streams if place < stream_len * streams => {
                Pick::At(place % streams * stream_len + place / streams)
            }
            _ => order.pick(key, place, count),
        });
        (indices.collect(), Position { offset: end, ..position })
    }

    /// The steps' samples from the beginning, without end.
    pub fn batches(&self) -> impl Iterator<Item = Vec<Pick>> {
        std::iter::successors(Some(self.next(Position::default())), |(_, position)| {
            Some(self.next(*position))
        })
        .map(|(batch, _)| batch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batches(order: Order, count: usize, drop_last: Option<bool>, steps: usize) -> Vec<Vec<usize>> {
        let index = |pick| match pick {
            Pick::At(index) => index,
            Pick::Any(key) => key.below(count),
        };
        let sampler = Sampler::new(order, count, 2, drop_last, Key::new(0)).unwrap();
        sampler.batches().take(steps).map(|batch| batch.into_iter().map(index).collect()).collect()
    }

    #[test]
    fn epochs_end_as_the_recipe_says() {
        assert_eq!(batches(Order::Sequential, 5, None, 3), [[0, 1], [2, 3], [0, 1]]);
        assert_eq!(batches(Order::Sequential, 3, Some(false), 3), [vec![0, 1], vec![2], vec![0, 1]]);
        assert_eq!(batches(Order::Sequential, 1, None, 2), [[0], [0]]);
        assert_eq!(batches(Order::Streams, 7, None, 4), [[0, 3], [1, 4], [2, 5], [0, 3]]);
        assert_eq!(batches(Order::Random, 1, None, 2), [[0, 0], [0, 0]]);
        assert!(Sampler::new(Order::Sequential, 1, 2, Some(true), Key::new(0)).is_err());
    }

    #[test]
    fn each_shuffled_epoch_is_whole_and_new() {
        let mut read = batches(Order::Shuffled, 20, None, 20).concat();
        assert_ne!(read[..20], read[20..]);
        for epoch in read.chunks_mut(20) {
            epoch.sort_unstable();
            assert!(epoch.iter().copied().eq(0..20));
        }
    }
}
