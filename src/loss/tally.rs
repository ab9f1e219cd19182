//! Sums over predictions, which add up across chunks, micro-batches and ranks.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    losses: BTreeMap<String, Mean>,
    /// For each draft slot.
    slots: Vec<Hits>,
    /// The layers and experts that got a token.
    experts: BTreeSet<(usize, usize)>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Mean {
    sum: f64,
    normaliser: f64,
}

/// Counts of predictions, whatever their weights.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Hits {
    rows: f64,
    /// Predictions whose argmax is the label.
    correct: f64,
    /// Predictions whose argmax is the teacher's.
    agreed: f64,
    /// Predictions whose label is outside the model's vocabulary.
    uncovered: f64,
}

impl Tally {
    /// Takes pairs of a loss and its weight.
    pub(super) fn add_losses(&mut self, term: &str, losses: impl Iterator<Item = (f32, f32)>) {
        let mean = self.losses.entry(term.into()).or_default();
        for (loss, weight) in losses {
            mean.sum += f64::from(weight) * f64::from(loss);
        }
    }

    pub(super) fn add_normaliser(&mut self, term: &str, normaliser: f64) {
        self.losses.entry(term.into()).or_default().normaliser += normaliser;
    }

    pub(super) fn add_prediction(&mut self, slot: usize, correct: bool, agreed: bool, covered: bool) {
        let hits =
            Hits { rows: 1.0, correct: correct.into(), agreed: agreed.into(), uncovered: (!covered).into() };
        self.add_hits(slot, hits);
    }

    pub(super) fn add_expert_counts(&mut self, counts: &[Vec<u32>]) {
        for (layer, counts) in counts.iter().enumerate() {
            let used = (0..counts.len()).filter(|&expert| counts[expert] > 0);
            self.experts.extend(used.map(|expert| (layer, expert)));
        }
    }

    fn add_hits(&mut self, slot: usize, more: Hits) {
        self.slots.resize(self.slots.len().max(slot + 1), Hits::default());
        let hits = &mut self.slots[slot];
        hits.rows += more.rows;
        hits.correct += more.correct;
        hits.agreed += more.agreed;
        hits.uncovered += more.uncovered;
    }

    pub fn add(&mut self, other: &Self) {
        for (term, more) in &other.losses {
            let mean = self.losses.entry(term.clone()).or_default();
            mean.sum += more.sum;
            mean.normaliser += more.normaliser;
        }
        for (slot, &more) in other.slots.iter().enumerate() {
            self.add_hits(slot, more);
        }
        self.experts.extend(&other.experts);
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The unweighted loss of one term.
    pub fn loss(&self, term: &str) -> f64 {
        self.losses[term].sum / self.losses[term].normaliser
    }

    fn share(&self, pick: fn(&Hits) -> f64) -> f64 {
        self.slots.iter().map(pick).sum::<f64>() / self.slots.iter().map(|hits| hits.rows).sum::<f64>()
    }

    pub fn accuracy(&self) -> f64 {
        self.share(|hits| hits.correct)
    }

    pub fn agreement(&self) -> f64 {
        self.share(|hits| hits.agreed)
    }

    pub fn coverage(&self) -> f64 {
        1.0 - self.share(|hits| hits.uncovered)
    }

    /// Each draft slot that made a prediction, with its accuracy, if there are several.
    pub fn accuracy_by_slot(&self) -> impl Iterator<Item = (usize, f64)> {
        let used = self.slots.iter().enumerate().filter(|(_, hits)| self.slots.len() > 1 && hits.rows > 0.0);
        used.map(|(slot, hits)| (slot, hits.correct / hits.rows))
    }

    /// The mean number of experts per layer that got a token, if the model has experts.
    pub fn experts_in_use(&self) -> Option<f64> {
        self.experts.last().map(|(last, _)| self.experts.len() as f64 / (last + 1) as f64)
    }
}

impl FromIterator<Self> for Tally {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        let mut all = Self::default();
        parts.into_iter().for_each(|part| all.add(&part));
        all
    }
}

#[cfg(test)]
#[test]
fn a_loss_is_never_a_mean_of_means() {
    let batch = |losses: &[f32]| {
        let mut tally = Tally::default();
        tally.add_losses("term", losses.iter().map(|&loss| (loss, 1.0)));
        tally.add_normaliser("term", losses.len() as f64);
        tally
    };
    assert_eq!(Tally::from_iter([batch(&[4.0]), batch(&[2.0; 3])]).loss("term"), 2.5);
}
