//! The attention mask of a draft block. Its tokens attend to the context before the anchor, optionally through a
//! sliding window, and to the block itself.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Result;

use crate::ops::{Segment, Tape, Value};

/// The last known token, with which a block begins.
pub struct Anchor {
    pub token: u32,
    pub position: u32,
    /// Its row among the context's keys.
    pub key_row: u32,
}

type Bounds = Arc<[Range<u32>]>;

/// The attention op needs key ranges that never move backwards from one query to the next. A sliding window moves
/// forward within a block, but back again for the next block. So the few keys at the window's edge, which only some
/// of a block's queries see, are copied for each block.
pub struct BlockMask {
    /// The context that all the rows of a block see.
    context: Bounds,
    /// The rows of the context that are copied, and the bounds among the copies.
    edge_rows: Vec<u32>,
    edges: Bounds,
    own: Bounds,
}

impl BlockMask {
    /// `window` must be at least the block's `size`.
    pub fn new(anchors: &[Anchor], size: u32, window: Option<usize>, is_causal: bool) -> Self {
        let window = window.and_then(|window| u32::try_from(window).ok()).unwrap_or(u32::MAX);
        let mut context = Vec::new();
        let mut edge_rows = Vec::new();
        let mut edges = Vec::new();
        let mut own = Vec::new();
        for (block, Anchor { position, key_row, .. }) in (0..).zip(anchors) {
            let first_seen = |row: u32| key_row - position + (position + row + 1).saturating_sub(window);
            let copies = edge_rows.len() as u32;
            edge_rows.extend(first_seen(0)..first_seen(size - 1));
            for row in 0..size {
                context.push(first_seen(size - 1)..*key_row);
                edges.push(copies + first_seen(row) - first_seen(0)..edge_rows.len() as u32);
                own.push(block * size..block * size + if is_causal { row + 1 } else { size });
            }
        }
        Self { context: context.into(), edge_rows, edges: edges.into(), own: own.into() }
    }

    /// The attention segments, from the keys and values of the context and of the blocks.
    pub fn segments(&self, tape: &Tape, context: [Value; 2], own: [Value; 2]) -> Result<Vec<Segment>> {
        let segment =
            |[keys, values]: [Value; 2], bounds: &Bounds| Segment { keys, values, bounds: bounds.clone() };
        let mut all = vec![segment(context.clone(), &self.context), segment(own, &self.own)];
        if !self.edge_rows.is_empty() {
            let [keys, values] = context.map(|rows| tape.select_rows(&rows, &self.edge_rows));
            all.push(segment([keys?, values?], &self.edges));
        }
        Ok(all)
    }
}
