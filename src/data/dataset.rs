//! Samples by index, which need not fit in memory.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use crate::data::{Contents, Sample, SampleId};
use crate::error::Result;
use crate::monitor::Monitor;
use crate::random::Key;

pub trait Samples: Send + Sync {
    fn len(&self) -> usize;
    fn get(&self, index: usize) -> Result<Sample>;

    fn contents(&self, index: usize) -> Result<Contents> {
        Ok(Contents::of(&self.get(index)?))
    }
}

/// Some of a dataset's samples, by their indices.
struct Subset(Dataset, Vec<usize>);

impl Samples for Subset {
    fn len(&self) -> usize {
        self.1.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        self.0.get(self.1[index])
    }
}

impl Samples for Vec<Sample> {
    fn len(&self) -> usize {
        self.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        Ok(self[index].clone())
    }
}

/// One long sequence of token ids.
pub trait Stream: Send + Sync {
    fn len(&self) -> usize;
    fn read(&self, range: Range<usize>) -> Result<Vec<u32>>;
}

#[derive(Clone)]
enum Source {
    Samples(Arc<dyn Samples>),
    Stream(Arc<dyn Stream>),
}

/// Which sample to read.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pick {
    At(usize),
    /// A random one. In a stream it may start at any token.
    Any(Key),
}

impl From<usize> for Pick {
    fn from(index: usize) -> Self {
        Self::At(index)
    }
}

/// A range of samples, or a range of a token stream that is read in windows. For samples, the window and the stride are
/// 1.
#[derive(Clone)]
pub struct Dataset {
    source: Source,
    range: Range<usize>,
    window: usize,
    stride: usize,
    /// Where a stream's held-out part starts, if that was fixed before tokenizing.
    pub holdout_start: Option<usize>,
    /// The `source` of its samples' ids, if it assigns ids.
    id: Option<u64>,
}

impl Dataset {
    pub fn new(samples: impl Samples + 'static) -> Self {
        Self {
            range: 0..samples.len(),
            source: Source::Samples(Arc::new(samples)),
            window: 1,
            stride: 1,
            id: None,
            holdout_start: None,
        }
    }

    /// Windows of `seq_len` inputs and as many labels.
    pub fn windows(stream: impl Stream + 'static, seq_len: usize, stride: usize) -> Self {
        Self {
            range: 0..stream.len(),
            source: Source::Stream(Arc::new(stream)),
            window: seq_len + 1,
            stride,
            id: None,
            holdout_start: None,
        }
    }

    pub fn len(&self) -> usize {
        self.range.len().checked_sub(self.window).map_or(0, |spare| spare / self.stride + 1)
    }

    pub fn get(&self, pick: impl Into<Pick>) -> Result<Sample> {
        let offset = match pick.into() {
            Pick::At(index) => index * self.stride,
            Pick::Any(key) => key.below(self.range.len() - self.window + 1),
        };
        let start = self.range.start + offset;
        let sample = match &self.source {
            Source::Samples(samples) => samples.get(start)?,
            Source::Stream(stream) => {
                Sample::new(stream.read(start..start + self.window)?, vec![true; self.window])
            }
        };
        let source = self.id.filter(|_| start.is_multiple_of(self.stride));
        let id = source.map(|source| SampleId { source, index: start / self.stride });
        Ok(Sample { id: id.or(sample.id), ..sample })
    }

    /// Gives its samples ids, which they keep in every subset.
    pub fn with_ids(self, source: u64) -> Self {
        Self { id: Some(source), ..self }
    }

    pub fn gather<T: FromIterator<Sample>>(
        &self,
        picks: impl IntoIterator<Item = impl Into<Pick>>,
    ) -> Result<T> {
        picks.into_iter().map(|pick| self.get(pick)).collect()
    }

    /// How many samples or tokens `count` windows cover.
    pub(super) fn span(&self, count: usize) -> usize {
        (count - 1).saturating_mul(self.stride).saturating_add(self.window).min(self.range.len())
    }

    pub fn first(self, count: Option<usize>) -> Self {
        let Some(count) = count else { return self };
        Self { range: self.range.start..self.range.start + self.span(count), ..self }
    }

    /// The number of samples, or of tokens in a stream.
    pub fn extent(&self) -> usize {
        self.range.len()
    }

    /// The first `count` samples or tokens, and the rest.
    pub(super) fn split_at(&self, count: usize) -> [Self; 2] {
        let middle = self.range.start + count;
        [self.range.start..middle, middle..self.range.end].map(|range| Self { range, ..self.clone() })
    }

    pub(super) fn select(&self, indices: Vec<usize>) -> Self {
        Self::new(Subset(self.clone(), indices))
    }

    /// The content hashes of each sample. `None` for a stream.
    pub fn contents(&self, monitor: &Monitor) -> Result<Option<Vec<Contents>>> {
        let Source::Samples(samples) = &self.source else { return Ok(None) };
        let mut all = Vec::with_capacity(self.range.len());
        for start in self.range.clone().step_by(1 << 12) {
            monitor.check_stop()?;
            let indices = (start..self.range.end.min(start + (1 << 12))).into_par_iter();
            all.extend(indices.map(|index| samples.contents(index)).collect::<Result<Vec<_>>>()?);
        }
        Ok(Some(all))
    }
}
