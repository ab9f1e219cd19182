//! D-PACE's loss weights. Each draft slot is weighted by its contribution to the block's expected acceptance length.

use candle_core::{DType, Device, Tensor};

use crate::data::Rows;
use crate::error::Result;
use crate::models::{Head, Pass};
use crate::ops::{self, Backend, NONE, Objective, Truth};

/// Each slot's probability p is smoothed to `SMOOTHING + (1 − SMOOTHING)·p`, so that late slots learn before early
/// ones are right.
const SMOOTHING: f64 = 0.5;

/// Each row's weight, from a pass through the LM head without gradients. The result stays on the device.
pub fn weights(head: &Head, hidden_states: &Tensor, pass: &Pass) -> Result<Tensor> {
    let labels =
        Vec::from_iter(pass.rows.predicted.iter().map(|&at| head.column(pass.batch.tokens[at as usize])));
    let objective = [(Objective::CrossEntropy { target_labels: false }, 1.0)];
    let losses = head.chunks(labels.len()).map(|rows| {
        let truth = Truth { labels: &labels[rows.clone()], target: None };
        Ok(ops::score(&head.backend, head.logits(hidden_states, rows)?, &truth, &objective, None)?.losses)
    });
    let losses = Tensor::cat(&losses.collect::<Result<Vec<_>>>()?, 0)?.flatten_all()?;
    // A label outside the draft's vocabulary has probability 0.
    let is_known = Tensor::from_iter(labels.iter().map(|&label| f32::from(label != NONE)), &Device::Cpu)?;
    let probabilities = (losses.neg()?.exp()? * head.backend.send(is_known)?)?;
    from_probabilities(&head.backend, pass.rows, &probabilities)
}

/// A row's weight is the sum, over its own slot and the later ones of its chain, of the cumulative product of the
/// smoothed probabilities.
fn from_probabilities(backend: &Backend, rows: &Rows, probabilities: &Tensor) -> Result<Tensor> {
    // Lay the rows out as a `[chains, slots]` grid. An empty cell has a factor of 1, and adds nothing to the sum.
    let slots = rows.slots.iter().max().map_or(1, |&last| last as usize + 1);
    let cells =
        Vec::from_iter(rows.chains.iter().zip(&rows.slots).map(|(chain, slot)| chain * slots as u32 + slot));
    let mut sources = vec![0u32; rows.anchors.len() * slots];
    let mut is_row = vec![0f32; sources.len()];
    for (row, &cell) in (0..).zip(&cells) {
        sources[cell as usize] = row;
        is_row[cell as usize] = 1.0;
    }
    let sources = backend.send(Tensor::new(sources, &Device::Cpu)?)?;
    let is_row = backend.send(Tensor::new(is_row, &Device::Cpu)?)?;
    let cells = backend.send(Tensor::new(cells, &Device::Cpu)?)?;
    let earlier = backend.send(Tensor::tril2(slots, DType::F32, &Device::Cpu)?)?;
    let sums_over = |grid: Tensor, mask: &Tensor| {
        grid.reshape(((), 1, slots))?.broadcast_mul(mask)?.sum(2)?.flatten_all()
    };
    let logs =
        (probabilities.affine(1.0 - SMOOTHING, SMOOTHING)?.log()?.index_select(&sources, 0)? * &is_row)?;
    let products = (sums_over(logs, &earlier)?.exp()? * is_row)?;
    Ok(sums_over(products, &earlier.t()?)?.index_select(&cells, 0)?)
}
