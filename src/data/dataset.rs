//! Samples by index, which need not fit in memory, and their split into training and held-out ones.

use std::ops::Range;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::Sample;
use crate::error::{Error, Result};
use crate::random::Key;

pub trait Samples: Send + Sync {
    fn len(&self) -> usize;
    fn get(&self, index: usize) -> Result<Sample>;
}

impl Samples for Vec<Sample> {
    fn len(&self) -> usize {
        self.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        Ok(self[index].clone())
    }
}

/// One long run of token ids.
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
    /// Any, which in a stream may start at any token.
    Any(Key),
}

impl From<usize> for Pick {
    fn from(index: usize) -> Self {
        Self::At(index)
    }
}

/// A stretch of some samples or of a stream, read in windows. Among samples, a window is one of them.
#[derive(Clone)]
pub struct Dataset {
    source: Source,
    range: Range<usize>,
    window: usize,
    stride: usize,
}

impl Dataset {
    pub fn new(samples: impl Samples + 'static) -> Self {
        Self { range: 0..samples.len(), source: Source::Samples(Arc::new(samples)), window: 1, stride: 1 }
    }

    /// Windows of `seq_len` inputs and as many labels.
    pub fn windows(stream: impl Stream + 'static, seq_len: usize, stride: usize) -> Self {
        Self { range: 0..stream.len(), source: Source::Stream(Arc::new(stream)), window: seq_len + 1, stride }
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
        match &self.source {
            Source::Samples(samples) => samples.get(start),
            Source::Stream(stream) => {
                Ok(Sample::new(stream.read(start..start + self.window)?, vec![true; self.window]))
            }
        }
    }

    pub fn gather<T: FromIterator<Sample>>(
        &self,
        picks: impl IntoIterator<Item = impl Into<Pick>>,
    ) -> Result<T> {
        picks.into_iter().map(|pick| self.get(pick)).collect()
    }

    /// The samples or tokens that so many windows cover.
    fn span(&self, count: usize) -> usize {
        (count - 1).saturating_mul(self.stride).saturating_add(self.window).min(self.range.len())
    }

    pub fn first(self, count: Option<usize>) -> Self {
        count.map_or(self.clone(), |count| Self {
            range: self.range.start..self.range.start + self.span(count),
            ..self
        })
    }

    /// The training part and the held-out part, which share no token.
    pub fn hold_out(&self, holdout: Holdout) -> Result<(Self, Self)> {
        let total = self.range.len();
        let kept = match holdout {
            Holdout::Count(count) => total - self.span(count),
            Holdout::Share(_) => holdout.remainder(total)?,
        };
        let middle = self.range.start + kept;
        let parts =
            [self.range.start..middle, middle..self.range.end].map(|range| Self { range, ..self.clone() });
        if parts.iter().any(|part| part.len() == 0) {
            return Err(Error::input(format!(
                "the holdout splits {total} tokens into {kept} and {}, and each part needs {}",
                total - kept,
                self.window
            ))
            .hint("change it, or lower `seq_len`")
            .key("data.holdout"));
        }
        Ok(parts.into())
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Holdout {
    Count(#[schemars(range(min = 1))] usize),
    Share(#[schemars(extend("exclusiveMinimum" = 0, "exclusiveMaximum" = 1))] f64),
}

impl Holdout {
    /// How many of `total` samples are left for training.
    pub fn remainder(self, total: usize) -> Result<usize> {
        let rest = match self {
            Self::Count(count) => total.saturating_sub(count),
            // The margin keeps 0.9 × 10 from rounding down to 8.
            Self::Share(share) => (((1.0 - share) * total as f64 + 1e-9) as usize).min(total - 1),
        };
        if rest == 0 {
            return Err(Error::input(format!("the holdout leaves none of the {total} samples to train on"))
                .hint("hold out fewer, or name separate data in `eval.path`")
                .key("data.holdout"));
        }
        Ok(rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each token is its own place.
    impl Stream for Range<u32> {
        fn len(&self) -> usize {
            self.end as usize
        }

        fn read(&self, range: Range<usize>) -> Result<Vec<u32>> {
            Ok(range.map(|place| place as u32).collect())
        }
    }

    #[test]
    fn windows_stay_inside_their_part_of_the_stream() {
        let all = Dataset::windows(0..20, 3, 3);
        assert_eq!(
            (all.len(), all.get(5).unwrap().tokens, all.clone().first(Some(2)).len()),
            (6, vec![15, 16, 17, 18], 2)
        );
        let (training, held_out) = all.hold_out(Holdout::Share(0.25)).unwrap();
        assert_eq!((training.len(), held_out.len(), held_out.get(0).unwrap().tokens[0]), (4, 1, 15));
        let starts = (0..200).map(|seed| training.get(Pick::Any(Key::new(seed))).unwrap().tokens[0]);
        assert!(starts.collect::<std::collections::BTreeSet<_>>().into_iter().eq(0..12));
        assert_eq!(all.hold_out(Holdout::Count(2)).unwrap().1.len(), 2);
        assert!(all.hold_out(Holdout::Share(0.1)).is_err());
    }
}
