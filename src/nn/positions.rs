//! The position ids of a forward pass, and its attention mask.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::Result;
use itertools::Itertools;

use super::rope::Rope;
use crate::ops::{Backend, Rotation};

/// Which tokens of its sequence a query attends to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mask {
    /// Itself and those before it; with a window, only so many of them.
    Causal { window: Option<usize> },
    /// All tokens of the forward pass.
    Bidirectional,
}

/// Each RoPE that some layer has used, with its cosines and sines.
type Rotations = RefCell<Vec<(Arc<Rope>, Rotation)>>;

#[derive(Clone)]
pub struct Positions {
    /// Each row's position in its own sequence.
    pub ids: Arc<[u32]>,
    /// Each row's index among the keys. A sequence's keys are contiguous.
    pub key_rows: Arc<[u32]>,
    rotations: Rc<Rotations>,
}

/// From each row's position id and its row among the keys.
impl FromIterator<(u32, u32)> for Positions {
    fn from_iter<I: IntoIterator<Item = (u32, u32)>>(rows: I) -> Self {
        let (ids, key_rows): (Vec<u32>, Vec<u32>) = rows.into_iter().unzip();
        Self { ids: ids.into(), key_rows: key_rows.into(), rotations: Rc::default() }
    }
}

impl Positions {
    /// The positions of packed samples, which lie end to end.
    pub fn packed(ids: &[u32]) -> Self {
        ids.iter().copied().zip(0..).collect()
    }

    pub fn select(&self, rows: &[u32]) -> Self {
        rows.iter().map(|&row| (self.ids[row as usize], self.key_rows[row as usize])).collect()
    }

    /// For each row, where its sequence begins among the keys.
    pub fn sequence_starts(&self) -> impl Iterator<Item = u32> {
        self.key_rows.iter().zip(&*self.ids).map(|(row, id)| row - id)
    }

    /// For each sequence of the pass, where it begins among the keys, and its rows.
    pub fn sequences(&self) -> impl Iterator<Item = (u32, Range<usize>)> {
        let runs = self.sequence_starts().dedup_with_count();
        let mut end = 0;
        runs.map(move |(count, start)| {
            end += count;
            (start, end - count..end)
        })
    }

    /// For each row, the keys that it attends to.
    pub fn bounds(&self, mask: Mask) -> Arc<[Range<u32>]> {
        let bounds = self.key_rows.iter().zip(&*self.ids).map(|(&row, &id)| match mask {
            Mask::Causal { window } => {
                row - window.map_or(id, |size| (size - 1).min(id as usize) as u32)..row + 1
            }
            Mask::Bidirectional => 0..self.ids.len() as u32,
        });
        bounds.collect()
    }

    /// The cosines and sines at these positions. They are computed once for all the layers that share `rope`.
    pub(super) fn rotation(&self, rope: &Arc<Rope>, backend: &Backend) -> Result<Rotation> {
        let mut known = self.rotations.borrow_mut();
        if let Some((_, rotation)) = known.iter().find(|(other, _)| Arc::ptr_eq(other, rope)) {
            return Ok(rotation.clone());
        }
        let rotation = Rotation::new(&self.ids, &rope.frequencies, rope.amplitude, rope.head_dim, backend)?;
        known.push((rope.clone(), rotation.clone()));
        Ok(rotation)
    }
}
