//! Rolling back a recurrent mixer, after a rejected draft token or to a shared prefix.
//!
//! A recurrent state cannot be truncated. So each sequence keeps its state after the committed tokens, and a log of
//! the mixer's inputs for the tokens since then, which the next pass replays. A forked sequence also keeps such a
//! snapshot of the shared prefix.

use std::collections::BTreeSet;
use std::ops::Range;

use candle_core::{Result, Tensor};

#[derive(Clone, Default)]
struct Snapshot {
    /// The number of tokens that the recurrent state includes.
    state_length: usize,
    /// `rows` are the log rows of the tokens from position `first` on. Those before `state_length` are only context
    /// for the convolution.
    first: usize,
    rows: Vec<u32>,
}

impl Snapshot {
    /// The longest prefix, up to `length`, that can be continued from this snapshot.
    fn reusable_length(&self, length: usize) -> Option<usize> {
        (self.state_length <= length).then(|| length.min(self.first + self.rows.len()))
    }

    fn truncate(&mut self, length: usize) {
        self.rows.truncate(length - self.first);
    }
}

#[derive(Clone, Default)]
struct Sequence {
    latest: Snapshot,
    /// The snapshot of a shared prefix, with a copy of its recurrent state.
    prefix: Option<(Snapshot, Tensor)>,
    /// The number of tokens that will not be rolled back.
    committed: usize,
}

/// What a pass reads for one sequence.
pub(super) struct Replay {
    /// Rows of the log. The first `context` of them are only context for the convolution.
    pub rows: Vec<u32>,
    pub context: usize,
    /// The recurrent state is saved after this many of the other rows.
    pub kept: usize,
}

pub(super) struct History {
    /// f32, with an entry for each sequence.
    pub states: Tensor,
    sequences: Vec<Sequence>,
    /// The number of earlier tokens that the convolution reads.
    context: usize,
}

impl History {
    pub fn new(states: Tensor, context: usize) -> Self {
        Self { sequences: vec![Sequence::default(); states.dims()[0]], states, context }
    }

    pub fn reusable_length(&self, sequence: usize, length: usize) -> usize {
        let Sequence { latest, prefix, .. } = &self.sequences[sequence];
        latest
            .reusable_length(length)
            .max(prefix.as_ref().and_then(|(prefix, _)| prefix.reusable_length(length)))
            .unwrap_or(0)
    }

    /// A sequence's snapshot at a reusable `length`, and a copy of its recurrent state.
    fn snapshot_at(&self, sequence: usize, length: usize) -> Result<(Snapshot, Tensor)> {
        let Sequence { latest, prefix, .. } = &self.sequences[sequence];
        let state = self.states.narrow(0, sequence, 1)?;
        let (mut snapshot, state) = match prefix {
            Some(prefix) if prefix.0.reusable_length(length) == Some(length) => prefix.clone(),
            _ if latest.reusable_length(length) == Some(length) => {
                (latest.clone(), state.force_contiguous()?)
            }
            _ => (Snapshot::default(), state.zeros_like()?),
        };
        snapshot.truncate(length);
        Ok((snapshot, state))
    }

    pub fn commit(&mut self, sequence: usize, length: usize, committed: usize) -> Result<()> {
        if self.sequences[sequence].latest.reusable_length(length) != Some(length) {
            let (snapshot, state) = self.snapshot_at(sequence, length)?;
            self.states.slice_set(&state, 0, sequence)?;
            self.sequences[sequence].latest = snapshot;
        }
        let own = &mut self.sequences[sequence];
        own.committed = committed;
        own.latest.truncate(length);
        own.prefix.take_if(|(prefix, _)| prefix.state_length > length);
        if let Some((prefix, _)) = &mut own.prefix {
            prefix.truncate(length);
        }
        Ok(())
    }

    /// If `from` already has a prefix snapshot, the shorter one is kept, since more prompts share it.
    pub fn fork(&mut self, from: usize, to: usize, length: usize) -> Result<()> {
        let (snapshot, state) = self.snapshot_at(from, length)?;
        self.states.slice_set(&state, 0, to)?;
        let earlier = self.sequences[from]
            .prefix
            .take()
            .filter(|(prefix, _)| prefix.first + prefix.rows.len() <= length);
        let prefix = Some(earlier.unwrap_or((snapshot.clone(), state)));
        self.sequences[from].prefix = prefix.clone();
        self.sequences[to] = Sequence { latest: snapshot, prefix, committed: 0 };
        Ok(())
    }

    /// Appends these log rows to a sequence. The pass then advances the saved state up to the committed tokens.
    pub fn extend(&mut self, sequence: usize, new: Range<u32>) -> Replay {
        let Sequence { latest, committed, .. } = &mut self.sequences[sequence];
        latest.rows.extend(new);
        let state_length = (*committed).clamp(latest.state_length, latest.first + latest.rows.len());
        let replay = Replay {
            rows: latest.rows.clone(),
            context: latest.state_length - latest.first,
            kept: state_length - latest.state_length,
        };
        let first = state_length.saturating_sub(self.context);
        latest.rows.drain(..first - latest.first);
        (latest.first, latest.state_length) = (first, state_length);
        replay
    }

    /// Returns the log rows that are still needed, and renumbers all snapshots as if the log held only those.
    pub fn compact(&mut self) -> Vec<u32> {
        let each = self.sequences.iter_mut().flat_map(|Sequence { latest, prefix, .. }| {
            [Some(latest), prefix.as_mut().map(|(prefix, _)| prefix)].into_iter().flatten()
        });
        let rows = Vec::from_iter(each.flat_map(|snapshot| &mut snapshot.rows));
        let needed = Vec::from_iter(BTreeSet::from_iter(rows.iter().map(|row| **row)));
        for row in rows {
            *row = needed.partition_point(|other| other < row) as u32;
        }
        needed
    }
}
