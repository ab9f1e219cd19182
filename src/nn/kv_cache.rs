//! The KV cache of a batch. Each sequence has a contiguous range of rows.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::positions::Positions;
use crate::ops::{Backend, Tape, Value, write_rows};

pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Which rows of a cache belong to which sequence. All the layers of a model share it.
#[derive(Clone)]
pub struct CacheLayout {
    /// Sequence i has the rows from `starts[i]` to `starts[i + 1]`.
    starts: Arc<[usize]>,
}

impl CacheLayout {
    /// `capacities` are the sequences' maximum lengths.
    pub fn new(capacities: impl IntoIterator<Item = usize>) -> Self {
        let mut starts = vec![0];
        for capacity in capacities {
            starts.push(starts[starts.len() - 1] + capacity);
        }
        Self { starts: starts.into() }
    }

    pub fn total_rows(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    pub fn sequences(&self) -> usize {
        self.starts.len() - 1
    }

    /// The sequence that owns this row.
    pub fn sequence_at(&self, row: u32) -> usize {
        self.starts.partition_point(|&start| start <= row as usize) - 1
    }

    pub fn start(&self, sequence: usize) -> u32 {
        self.starts[sequence] as u32
    }

    pub fn row(&self, sequence: usize, position: usize) -> u32 {
        let row = self.starts[sequence] + position;
        assert!(row < self.starts[sequence + 1], "the cache is full");
        row as u32
    }

    /// The positions of the tokens in these (sequence, token range) spans.
    pub fn positions(&self, spans: &[(usize, Range<usize>)]) -> Positions {
        let each = spans.iter().flat_map(|(sequence, span)| {
            span.clone().map(|position| (position as u32, self.row(*sequence, position)))
        });
        each.collect()
    }

    /// In a tensor with this layout, copies the first rows of one sequence to another.
    pub fn copy_prefix(&self, rows: &Tensor, from: usize, to: usize, length: usize) -> Result<()> {
        rows.slice_set(&rows.narrow(0, self.starts[from], length)?.force_contiguous()?, 0, self.starts[to])
    }
}

/// The KV cache of one attention layer. Clones share their memory.
#[derive(Clone)]
pub struct KvCache {
    pub layout: CacheLayout,
    pub keys_and_values: [Tensor; 2],
}

impl KvCache {
    pub fn new(layout: &CacheLayout, width: usize, backend: &Backend) -> Result<Self> {
        let empty = || backend.zeros((layout.total_rows(), width));
        Ok(Self { layout: layout.clone(), keys_and_values: [empty()?, empty()?] })
    }

    /// Writes the keys and values of the rows at `positions`, and gives all that it then holds.
    pub fn update(&self, tape: &Tape, positions: &Positions, new: [Value; 2]) -> Result<[Value; 2]> {
        for (all, new) in self.keys_and_values.iter().zip(new) {
            write_rows(tape.backend(), all, &positions.key_rows, &new.detach())?;
        }
        Ok(self.keys_and_values.clone().map(Value::constant))
    }
}

/// The tokens that each sequence's cached rows were computed from.
pub struct CachedTokens(Vec<Vec<u32>>);

impl CachedTokens {
    pub fn new(sequences: usize) -> Self {
        Self(vec![Vec::new(); sequences])
    }

    pub fn get(&self, sequence: usize) -> &[u32] {
        &self.0[sequence]
    }

    /// Forgets all but a sequence's first tokens.
    pub fn truncate(&mut self, sequence: usize, length: usize) {
        self.0[sequence].truncate(length);
    }

    /// Records that the sequence will hold `tokens`, and returns how many of them are already cached.
    pub fn replace(&mut self, sequence: usize, tokens: &[u32]) -> usize {
        let kept = common_prefix(&self.0[sequence], tokens);
        self.0[sequence].splice(kept.., tokens[kept..].iter().copied());
        kept
    }
}
