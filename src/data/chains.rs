//! Which tokens of a batch a model predicts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::batch::Batch;
use crate::random::Key;

/// One entry for each row of a model's output, in the order of the predicted tokens.
///
/// A chain starts at an anchor, the last known token. Its slot (draft position) s predicts the token s + 1 positions
/// after the anchor. An ordinary decoder's chains have one slot.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rows {
    /// The index in the batch of the token that each row predicts.
    pub predicted: Vec<u32>,
    pub weights: Vec<f32>,
    pub chains: Vec<u32>,
    pub slots: Vec<u32>,
    /// For each chain, its anchor's index in the batch. They never decrease.
    pub anchors: Vec<u32>,
    pub weighting: SlotWeighting,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SlotWeighting {
    // Each row keeps its fixed weight.
    #[default]
    Decay,
    // In training, the weights are computed from the predictions (D-PACE).
    Dpace,
}

impl Rows {
    /// One row of weight 1 for each labelled token.
    pub fn next_token(batch: &Batch) -> Self {
        let is_predicted = |&at: &u32| batch.labelled[at as usize] && batch.positions[at as usize] > 0;
        let predicted = Vec::from_iter((0..batch.tokens.len() as u32).filter(is_predicted));
        let count = predicted.len();
        Self {
            weights: vec![1.0; count],
            chains: (0..count as u32).collect(),
            slots: vec![0; count],
            anchors: predicted.iter().map(|at| at - 1).collect(),
            predicted,
            weighting: SlotWeighting::default(),
        }
    }

    /// One chain for each anchor, with a slot for each of `weights`. Only slots that predict a labelled token of the
    /// anchor's sample are kept, and a chain with none is dropped.
    pub fn chains(batch: &Batch, anchors: impl IntoIterator<Item = u32>, weights: &[f32]) -> Self {
        let mut rows = Self::default();
        let mut found = Vec::new();
        for anchor in anchors {
            let inside = (anchor as usize + 1..batch.tokens.len()).take_while(|&at| batch.positions[at] > 0);
            let labelled = (0..weights.len() as u32).zip(inside).filter(|(_, at)| batch.labelled[*at]);
            let before = found.len();
            let chain = rows.anchors.len() as u32;
            found.extend(labelled.map(|(slot, at)| (at as u32, chain, slot)));
            if found.len() > before {
                rows.anchors.push(anchor);
            }
        }
        found.sort_unstable();
        (rows.predicted, rows.chains, rows.slots) = found.into_iter().collect();
        rows.weights = rows.slots.iter().map(|&slot| weights[slot as usize]).collect();
        rows
    }

    /// Without the slots that come after a gap in their chain's labels.
    pub fn unbroken(self, batch: &Batch) -> Self {
        let is_kept = |row: usize| {
            let after_anchor = self.anchors[self.chains[row] as usize] as usize + 1;
            batch.labelled[after_anchor..self.predicted[row] as usize].iter().all(|&is_label| is_label)
        };
        let kept = Vec::from_iter((0..self.predicted.len()).filter(|&row| is_kept(row)));
        let [predicted, chains, slots] = [&self.predicted, &self.chains, &self.slots]
            .map(|all| kept.iter().map(|&row| all[row]).collect());
        Self {
            predicted,
            chains,
            slots,
            weights: kept.iter().map(|&row| self.weights[row]).collect(),
            ..self
        }
    }

    /// The index of the token before each predicted one. A decoder predicts from that token's hidden state.
    pub fn preceding(&self) -> Vec<u32> {
        self.predicted.iter().map(|index| index - 1).collect()
    }

    /// Each row's chain and slot.
    pub fn chains_and_slots(&self) -> impl Iterator<Item = (usize, usize)> {
        self.chains.iter().zip(&self.slots).map(|(&chain, &slot)| (chain as usize, slot as usize))
    }

    pub fn is_empty(&self) -> bool {
        self.predicted.is_empty()
    }

    pub fn total_weight(&self) -> f64 {
        self.weights.iter().copied().map(f64::from).sum()
    }

    /// A random key for each row, which does not depend on the other samples of the batch.
    pub fn keys(&self, batch: &Batch, draws: Draws) -> Vec<Key> {
        let each = draws.samples(batch).flat_map(|(span, key)| {
            let [first, last] =
                [span.start, span.end].map(|edge| self.predicted.partition_point(|&at| at < edge));
            (0..last - first).map(move |row| key.with(row))
        });
        each.collect()
    }
}

/// Random keys for a batch's samples, which do not depend on how a step is split into micro-batches.
#[derive(Debug, Clone, Copy)]
pub struct Draws {
    pub key: Key,
    /// The index of the batch's first sample, counted across micro-batches.
    pub first: usize,
}

impl Draws {
    pub fn purpose(self, name: &str) -> Self {
        Self { key: self.key.purpose(name), ..self }
    }

    /// Each sample's tokens in the batch, and its key.
    pub fn samples(self, batch: &Batch) -> impl Iterator<Item = (std::ops::Range<u32>, Key)> {
        batch.samples().zip(self.first..).map(move |(span, number)| (span, self.key.with(number)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::Sample;

    #[test]
    fn chains_skip_what_is_not_labelled_and_end_with_their_sample() {
        let sample = |mask: &[u8]| Sample::new(vec![0; mask.len()], mask.iter().map(|&on| on == 1).collect());
        let batch: Batch = [sample(&[0, 1, 0, 1, 1]), sample(&[0, 1])].into_iter().collect();
        let rows = Rows::chains(&batch, [0, 3, 4, 5], &[1.0, 0.5, 0.25]);
        assert_eq!((&rows.anchors[..], &rows.predicted[..]), (&[0, 3, 5][..], &[1, 3, 4, 6][..]));
        assert!(rows.chains_and_slots().eq([(0, 0), (0, 2), (1, 0), (2, 0)]));
        assert_eq!(rows.weights, [1.0, 0.25, 1.0, 1.0]);
    }
}
