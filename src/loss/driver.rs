//! Scores hidden states through the head, a chunk at a time, so that the full logits never exist.

use candle_core::Tensor;

use super::{Measure, Tally, Teacher};
use crate::error::Result;
use crate::model::Head;
use crate::ops::{self, Objective, Tape, Truth};
use crate::types::{Batch, Rows};

/// What each term measures, and its weight.
pub struct Losses(pub Vec<(Measure, f32)>);

#[derive(Clone, Copy)]
pub enum Purpose {
    /// Also find the gradient of the loss, which is a sum divided by the whole step's weight.
    Train {
        total_weight: f64,
    },
    Evaluate,
}

impl Losses {
    pub fn cross_entropy() -> Self {
        Self(vec![(Measure::Logits(Objective::CrossEntropy { target_labels: false }), 1.0)])
    }

    /// With the terms on the predictions multiplied by `factor`.
    pub fn scaled(&self, factor: f64) -> Self {
        let scale = |measure| if measure == Measure::Balance { 1.0 } else { factor as f32 };
        Self(self.0.iter().map(|&(measure, weight)| (measure, weight * scale(measure))).collect())
    }

    pub fn weight_of(&self, wanted: Measure) -> Option<f32> {
        self.0.iter().find(|(measure, _)| *measure == wanted).map(|(_, weight)| *weight)
    }

    /// Each term's unweighted loss.
    pub fn means(&self, tally: &Tally) -> Vec<f64> {
        let each = self.0.iter().enumerate();
        each.map(
            |(term, (measure, _))| {
                if *measure == Measure::Balance { tally.balance() } else { tally.mean(term) }
            },
        )
        .collect()
    }

    pub fn reads_target(&self) -> bool {
        self.0.iter().any(|(measure, _)| measure.reads_target())
    }

    /// The terms on logits. The accuracy needs a pass through the head even where there are none.
    fn objectives(&self) -> Vec<(Objective, f32)> {
        let own = self.0.iter().filter_map(|&(measure, weight)| match measure {
            Measure::Logits(objective) => Some((objective, weight)),
            _ => None,
        });
        let own: Vec<_> = own.collect();
        if own.is_empty() { vec![(Objective::CrossEntropy { target_labels: false }, 0.0)] } else { own }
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
        let objectives = self.objectives();
        let target_labels =
            objectives.iter().any(|(kind, _)| *kind == Objective::CrossEntropy { target_labels: true });
        let compares =
            objectives.iter().any(|(kind, _)| kind.reads_target()) || matches!(purpose, Purpose::Evaluate);
        let feature = self.0.iter().position(|(measure, _)| *measure == Measure::Feature).zip(teacher);
        let (mut tally, mut gradients) = (Tally::default(), Vec::new());
        for chunk in Head::chunks(rows.predicted.len()) {
            let labels =
                rows.predicted[chunk.clone()].iter().map(|&at| head.logit(batch.tokens[at as usize]));
            let (labels, weights) = (Vec::from_iter(labels), &rows.weights[chunk.clone()]);
            let scales: Option<Vec<f32>> = match purpose {
                Purpose::Train { total_weight } => {
                    Some(weights.iter().map(|&w| (f64::from(w) / total_weight) as f32).collect())
                }
                Purpose::Evaluate => None,
            };
            let taught = teacher.filter(|_| compares).map(|teacher| teacher.logits(chunk.clone(), head));
            let (target_logits, target_argmax) = taught.transpose()?.unzip();
            let target_argmax =
                Vec::from_iter(target_argmax.into_iter().flatten().map(|token| head.logit(token)));
            let truth = Truth {
                labels: &labels,
                target_argmax: &target_argmax,
                target_logits: target_logits.as_ref(),
            };

            let tape = Tape::new(&head.backend, scales.is_some());
            let input = tape.leaf(states.narrow(0, chunk.start, chunk.len())?);
            let logits = head.project(&tape, &input)?;
            let mut scored =
                ops::score(&head.backend, logits.detach(), &truth, &objectives, scales.as_deref())?;
            let mut seeds = Vec::from_iter(scored.gradient.map(|gradient| (logits, gradient)));
            if let Some((term, teacher)) = feature {
                let (losses, slopes) = ops::smooth_l1(&input.detach(), &teacher.states(chunk.clone())?)?;
                scored.losses.iter_mut().zip(losses).for_each(|(all, loss)| all.insert(term, loss));
                if let Some(scales) = &scales {
                    let scales =
                        (Tensor::new(scales.as_slice(), slopes.device())? * f64::from(self.0[term].1))?;
                    seeds.push((input.clone(), slopes.broadcast_mul(&scales.unsqueeze(1)?)?));
                }
            }
            gradients.extend(tape.backward(seeds, &[input])?.into_iter().flatten());

            tally.uncovered += labels.iter().filter(|label| label.is_none()).count();
            for (row, slot) in rows.slots[chunk].iter().enumerate() {
                let guess = Some(scored.argmax[row]);
                let agreed = target_argmax.get(row) == Some(&guess);
                let correct = if target_labels { agreed } else { guess == labels[row] };
                tally.add_row(*slot as usize, weights[row].into(), &scored.losses[row], correct, agreed);
            }
        }
        Ok((tally, (!gradients.is_empty()).then(|| Tensor::cat(&gradients, 0)).transpose()?))
    }
}
