//! D-PACE's weights of a block's slots. A slot weighs as much as it adds to the block's expected acceptance length.

use candle_core::{DType, Device, Tensor};

use crate::data::Rows;
use crate::error::Result;
use crate::models::{Head, Pass};
use crate::ops::{self, Backend, NONE, Objective, Truth};

/// How much of each slot's chance is taken for granted, so that late slots learn before early ones are right.
const SMOOTHING: f64 = 0.5;

/// From a pass through the head with no gradient. They stay on the device.
pub fn weights(head: &Head, hidden_states: &Tensor, pass: &Pass) -> Result<Tensor> {
    let labels =
        Vec::from_iter(pass.rows.predicted.iter().map(|&at| head.column(pass.batch.tokens[at as usize])));
    let objective = [(Objective::CrossEntropy { target_labels: false }, 1.0)];
    let losses = head.chunks(labels.len()).map(|rows| {
        let truth = Truth { labels: &labels[rows.clone()], target: None };
        Ok(ops::score(&head.backend, head.logits(hidden_states, rows)?, &truth, &objective, None)?.losses)
    });
    let losses = Tensor::cat(&losses.collect::<Result<Vec<_>>>()?, 0)?.flatten_all()?;
    // A draft has no chance at a label outside its vocabulary.
    let is_known = Tensor::from_iter(labels.iter().map(|&label| f32::from(label != NONE)), &Device::Cpu)?;
    let chances = (losses.neg()?.exp()? * head.backend.send(is_known)?)?;
    from_chances(&head.backend, pass.rows, &chances)
}

/// Σ over the chain's slots from a row's own on, of the product of the smoothed chances up to each.
fn from_chances(backend: &Backend, rows: &Rows, chances: &Tensor) -> Result<Tensor> {
    // A grid has a line for each chain. A slot that is no row has a factor of 1, and adds nothing.
    let slots = rows.slots.iter().max().map_or(1, |&last| last as usize + 1);
    let cells =
        Vec::from_iter(rows.chains.iter().zip(&rows.slots).map(|(chain, slot)| chain * slots as u32 + slot));
    let mut sources = vec![0u32; rows.anchors.len() * slots];
    let mut is_row = vec![0f32; sources.len()];
    for (row, &cell) in (0..).zip(&cells) {
        sources[cell as usize] = row;
        is_row[cell as usize] = 1.0;
    }
    let [sources, is_row, cells, earlier] = [
        Tensor::new(sources, &Device::Cpu),
        Tensor::new(is_row, &Device::Cpu),
        Tensor::new(cells, &Device::Cpu),
        Tensor::tril2(slots, DType::F32, &Device::Cpu),
    ]
    .map(|tensor| backend.send(tensor?));
    let is_row = is_row?;
    let earlier = earlier?;
    let sums_over = |grid: Tensor, mask: &Tensor| {
        grid.reshape(((), 1, slots))?.broadcast_mul(mask)?.sum(2)?.flatten_all()
    };
    let logs = (chances.affine(1.0 - SMOOTHING, SMOOTHING)?.log()?.index_select(&sources?, 0)? * &is_row)?;
    let products = (sums_over(logs, &earlier)?.exp()? * is_row)?;
    Ok(sums_over(products, &earlier.t()?)?.index_select(&cells?, 0)?)
}
