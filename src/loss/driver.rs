//! Scores hidden states through the head, a chunk at a time, so that the full logits never exist.

use candle_core::Tensor;

use crate::error::Result;
use crate::model::Head;
use crate::model::decoder::Decoder;
use crate::ops::{self, Objective, Tape, Truth};
use crate::types::{Batch, Rows};

/// Weighted objectives.
pub struct Losses(pub Vec<(Objective, f32)>);

/// The target's view of the predicted positions.
pub struct Teacher<'a> {
    head: &'a Head,
    states: Tensor,
}

impl<'a> Teacher<'a> {
    pub fn read(target: &'a Decoder, batch: &Batch, rows: &Rows) -> Result<Self> {
        Ok(Self { head: &target.head, states: target.states(batch, &rows.preceding())? })
    }
}

#[derive(Clone, Copy)]
pub enum Purpose {
    /// Also find the gradient of the loss, which is a sum divided by the whole step's weight.
    Train {
        total_weight: f64,
    },
    Evaluate,
}

/// Weighted sums over rows, which add up across chunks and micro-batches.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    weight: f64,
    losses: Vec<f64>,
    /// Rows whose argmax is the label.
    correct: f64,
    /// Rows whose argmax is the target's.
    agreed: f64,
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.losses.resize(other.losses.len(), 0.0);
        self.losses.iter_mut().zip(&other.losses).for_each(|(sum, more)| *sum += more);
        self.weight += other.weight;
        self.correct += other.correct;
        self.agreed += other.agreed;
    }

    /// The unweighted loss of one objective.
    pub fn mean(&self, objective: usize) -> f64 {
        self.losses[objective] / self.weight
    }

    pub fn accuracy(&self) -> f64 {
        self.correct / self.weight
    }

    pub fn agreement(&self) -> f64 {
        self.agreed / self.weight
    }
}

impl Losses {
    pub fn cross_entropy() -> Self {
        Self(vec![(Objective::CrossEntropy { target_labels: false }, 1.0)])
    }

    pub fn reads_target(&self) -> bool {
        self.0.iter().any(|(objective, _)| objective.reads_target())
    }

    /// In training, this adds to a trained head's gradient, and returns that of `states`.
    pub fn score(
        &self,
        head: &Head,
        states: &Tensor,
        batch: &Batch,
        rows: &Rows,
        teacher: Option<&Teacher>,
        purpose: Purpose,
    ) -> Result<(Tally, Option<Tensor>)> {
        let target_labels =
            self.0.iter().any(|(kind, _)| *kind == Objective::CrossEntropy { target_labels: true });
        let mut tally = Tally { losses: vec![0.0; self.0.len()], ..Tally::default() };
        let mut gradients = Vec::new();
        for chunk in Head::chunks(rows.predicted.len()) {
            let labels: Vec<u32> =
                rows.predicted[chunk.clone()].iter().map(|&at| batch.tokens[at as usize]).collect();
            let weights = &rows.weights[chunk.clone()];
            let scales: Option<Vec<f32>> = match purpose {
                Purpose::Train { total_weight } => {
                    Some(weights.iter().map(|&w| (f64::from(w) / total_weight) as f32).collect())
                }
                Purpose::Evaluate => None,
            };
            let target_logits =
                teacher.map(|teacher| teacher.head.logits(&teacher.states, chunk.clone())).transpose()?;
            let truth = Truth { labels: &labels, target_logits: target_logits.as_ref() };

            let tape = Tape::new(&head.backend, scales.is_some());
            let input = tape.leaf(states.narrow(0, chunk.start, chunk.len())?);
            let logits = head.project(&tape, &input)?;
            let scored = ops::score(&head.backend, logits.detach(), &truth, &self.0, scales.as_deref())?;
            if let Some(gradient) = scored.gradient {
                gradients.extend(tape.backward(vec![(logits, gradient)], &[input])?.into_iter().flatten());
            }

            for (row, weight) in weights.iter().copied().map(f64::from).enumerate() {
                let correct = scored.argmax[row] == labels[row];
                let agreed =
                    scored.target_argmax.as_ref().is_some_and(|target| target[row] == scored.argmax[row]);
                tally.weight += weight;
                tally.correct += weight * f64::from(if target_labels { agreed } else { correct });
                tally.agreed += weight * f64::from(agreed);
                for (sum, &loss) in tally.losses.iter_mut().zip(&scored.losses[row]) {
                    *sum += weight * f64::from(loss);
                }
            }
        }
        Ok((tally, (!gradients.is_empty()).then(|| Tensor::cat(&gradients, 0)).transpose()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_is_never_a_mean_of_means() {
        let mut step = Tally::default();
        step.add(&Tally { weight: 1.0, losses: vec![4.0], ..Tally::default() });
        step.add(&Tally { weight: 3.0, losses: vec![3.0 * 2.0], ..Tally::default() });
        assert_eq!(step.mean(0), 2.5);
    }
}
