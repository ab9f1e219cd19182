//! How a recurrent mixer goes back, after a rejection or to a shared prefix.
//!
//! A recurrent state cannot be cut. So a sequence keeps the state after its settled tokens, and the mixer's inputs
//! for the tokens since, which the next pass reads again. A sequence that was forked also keeps the same for that prefix.

use std::collections::BTreeSet;
use std::ops::Range;

use candle_core::{Result, Tensor};

#[derive(Clone, Default)]
struct Memory {
    /// The tokens that its state has read.
    settled: usize,
    /// The rows of the log for the tokens from `first` on. Those before `settled` serve the convolution.
    first: usize,
    rows: Vec<u32>,
}

impl Memory {
    /// The most tokens, up to `length`, that it can go on from.
    fn reach(&self, length: usize) -> Option<usize> {
        (self.settled <= length).then(|| length.min(self.first + self.rows.len()))
    }

    fn truncate(&mut self, length: usize) {
        self.rows.truncate(length - self.first);
    }
}

#[derive(Clone, Default)]
struct Sequence {
    latest: Memory,
    /// With a copy of its state.
    prefix: Option<(Memory, Tensor)>,
    /// So many of its tokens will not be taken back.
    settles: usize,
}

/// What a pass reads for one sequence.
pub(super) struct Replay {
    /// Of the log. The first `context` of them serve only the convolution.
    pub rows: Vec<u32>,
    pub context: usize,
    /// After so many of the others, the state is to be kept.
    pub kept: usize,
}

pub(super) struct History {
    /// f32, with an entry for each sequence.
    pub states: Tensor,
    sequences: Vec<Sequence>,
    /// The earlier tokens that the convolution reads.
    context: usize,
}

impl History {
    pub fn new(states: Tensor, context: usize) -> Self {
        Self { sequences: vec![Sequence::default(); states.dims()[0]], states, context }
    }

    pub fn reach(&self, sequence: usize, length: usize) -> usize {
        let Sequence { latest, prefix, .. } = &self.sequences[sequence];
        latest.reach(length).max(prefix.as_ref().and_then(|(prefix, _)| prefix.reach(length))).unwrap_or(0)
    }

    /// A sequence after its first `length` tokens, which it can reach, and a copy of that state.
    fn recall(&self, sequence: usize, length: usize) -> Result<(Memory, Tensor)> {
        let Sequence { latest, prefix, .. } = &self.sequences[sequence];
        let state = self.states.narrow(0, sequence, 1)?;
        let (mut memory, state) = match prefix {
            Some(prefix) if prefix.0.reach(length) == Some(length) => prefix.clone(),
            _ if latest.reach(length) == Some(length) => (latest.clone(), state.force_contiguous()?),
            _ => (Memory::default(), state.zeros_like()?),
        };
        memory.truncate(length);
        Ok((memory, state))
    }

    pub fn commit(&mut self, sequence: usize, length: usize, settles: usize) -> Result<()> {
        if self.sequences[sequence].latest.reach(length) != Some(length) {
            let (memory, state) = self.recall(sequence, length)?;
            self.states.slice_set(&state, 0, sequence)?;
            self.sequences[sequence].latest = memory;
        }
        let own = &mut self.sequences[sequence];
        own.settles = settles;
        own.latest.truncate(length);
        own.prefix.take_if(|(prefix, _)| prefix.settled > length);
        own.prefix.iter_mut().for_each(|(prefix, _)| prefix.truncate(length));
        Ok(())
    }

    /// Of two prefixes it keeps the shorter, which more prompts begin with.
    pub fn fork(&mut self, from: usize, to: usize, length: usize) -> Result<()> {
        let (memory, state) = self.recall(from, length)?;
        self.states.slice_set(&state, 0, to)?;
        let earlier = self.sequences[from]
            .prefix
            .take()
            .filter(|(prefix, _)| prefix.first + prefix.rows.len() <= length);
        let prefix = Some(earlier.unwrap_or((memory.clone(), state)));
        self.sequences[from].prefix = prefix.clone();
        self.sequences[to] = Sequence { latest: memory, prefix, settles: 0 };
        Ok(())
    }

    /// Notes that these rows of the log continue a sequence, and that the pass settles what it may.
    pub fn extend(&mut self, sequence: usize, new: Range<u32>) -> Replay {
        let Sequence { latest, settles, .. } = &mut self.sequences[sequence];
        latest.rows.extend(new);
        let settled = (*settles).clamp(latest.settled, latest.first + latest.rows.len());
        let replay = Replay {
            rows: latest.rows.clone(),
            context: latest.settled - latest.first,
            kept: settled - latest.settled,
        };
        let first = settled.saturating_sub(self.context);
        latest.rows.drain(..first - latest.first);
        (latest.first, latest.settled) = (first, settled);
        replay
    }

    /// The rows of the log that are still needed. From here on it takes those to be the whole log.
    pub fn compact(&mut self) -> Vec<u32> {
        let each = self.sequences.iter_mut().flat_map(|Sequence { latest, prefix, .. }| {
            [Some(latest), prefix.as_mut().map(|(prefix, _)| prefix)].into_iter().flatten()
        });
        let rows = Vec::from_iter(each.flat_map(|memory| &mut memory.rows));
        let needed = Vec::from_iter(BTreeSet::from_iter(rows.iter().map(|row| **row)));
        for row in rows {
            *row = needed.partition_point(|other| other < row) as u32;
        }
        needed
    }
}
