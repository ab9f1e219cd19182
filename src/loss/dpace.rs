//! D-PACE's weights of a block's slots. A slot weighs as much as it adds to the block's expected acceptance length.

use candle_core::Tensor;

use crate::data::Rows;
use crate::error::Result;
use crate::models::{Head, Pass};
use crate::ops::{self, NONE, Objective, Truth};

/// How much of each slot's chance is taken for granted, so that late slots learn before early ones are right.
const SMOOTHING: f32 = 0.5;

/// From a pass through the head with no gradient. It waits for the device.
pub fn weights(head: &Head, hidden_states: &Tensor, pass: &Pass) -> Result<Vec<f32>> {
    let labels =
        Vec::from_iter(pass.rows.predicted.iter().map(|&at| head.column(pass.batch.tokens[at as usize])));
    let objective = [(Objective::CrossEntropy { target_labels: false }, 1.0)];
    let losses = head.chunks(labels.len()).map(|rows| {
        let truth = Truth { labels: &labels[rows.clone()], target: None };
        Ok(ops::score(&head.backend, head.logits(hidden_states, rows)?, &truth, &objective, None)?.losses)
    });
    let losses = Tensor::cat(&losses.collect::<Result<Vec<_>>>()?, 0)?.flatten_all()?.to_vec1::<f32>()?;
    // A draft has no chance at a label outside its vocabulary.
    let chances =
        losses.iter().zip(labels).map(|(loss, label)| if label == NONE { 0.0 } else { (-loss).exp() });
    Ok(from_chances(pass.rows, chances))
}

/// Σ over the chain's slots from a row's own on, of the product of the smoothed chances up to each.
fn from_chances(rows: &Rows, chances: impl Iterator<Item = f32>) -> Vec<f32> {
    // The rows of one chain come in the order of its slots.
    let mut products = vec![1.0; rows.anchors.len()];
    let each = rows.chains.iter().zip(chances).map(|(&chain, chance)| {
        products[chain as usize] *= SMOOTHING + (1.0 - SMOOTHING) * chance;
        products[chain as usize]
    });
    let mut weights = Vec::from_iter(each);
    let mut sums = vec![0.0; rows.anchors.len()];
    for (weight, &chain) in weights.iter_mut().zip(&rows.chains).rev() {
        sums[chain as usize] += *weight;
        *weight = sums[chain as usize];
    }
    weights
}
