//! Scores hidden states through the head, a chunk at a time, so that the full logits never exist.

use candle_core::Tensor;

use super::scores::{Chunk, Scores};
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
    ) -> Result<(Scores, Option<Tensor>)> {
        let objectives = self.objectives();
        let target_labels =
            objectives.iter().any(|(kind, _)| *kind == Objective::CrossEntropy { target_labels: true });
        let compares =
            objectives.iter().any(|(kind, _)| kind.reads_target()) || matches!(purpose, Purpose::Evaluate);
        let feature = self.0.iter().position(|(measure, _)| *measure == Measure::Feature).zip(teacher);
        let (mut chunks, mut gradients) = (Vec::new(), Vec::new());
        let teacher = teacher.filter(|_| compares);
        let widest = teacher.map(Teacher::head).filter(|theirs| theirs.rows() > head.rows()).unwrap_or(head);
        for chunk in widest.chunks(rows.predicted.len()) {
            let labels =
                rows.predicted[chunk.clone()].iter().map(|&at| head.logit(batch.tokens[at as usize]));
            let (labels, weights) = (Vec::from_iter(labels), &rows.weights[chunk.clone()]);
            let scales: Option<Vec<f32>> = match purpose {
                Purpose::Train { total_weight } => {
                    Some(weights.iter().map(|&w| (f64::from(w) / total_weight) as f32).collect())
                }
                Purpose::Evaluate => None,
            };
            let teacher_logits = teacher.map(|teacher| teacher.logits(chunk.clone(), head)).transpose()?;
            let truth = Truth { labels: &labels, target: teacher_logits.as_ref() };

            let tape = Tape::new(&head.backend, scales.is_some());
            let input = tape.leaf(states.narrow(0, chunk.start, chunk.len())?);
            let logits = head.project(&tape, &input)?;
            let scored = ops::score(&head.backend, logits.detach(), &truth, &objectives, scales.as_deref())?;
            let mut seeds = Vec::from_iter(scored.gradient.map(|gradient| (logits, gradient)));
            let mut distances = None;
            if let Some((term, teacher)) = feature {
                let scales =
                    scales.map(|scales| Vec::from_iter(scales.iter().map(|scale| scale * self.0[term].1)));
                let (losses, slopes) = ops::smooth_l1(
                    &head.backend,
                    &input.detach(),
                    &teacher.states(chunk.clone())?,
                    scales.as_deref(),
                )?;
                seeds.extend(slopes.map(|slopes| (input.clone(), slopes)));
                distances = Some((term, losses));
            }
            gradients.extend(tape.backward(seeds, &[input])?.into_iter().flatten());

            chunks.push(Chunk {
                slots: rows.slots[chunk].into(),
                weights: weights.into(),
                labels,
                losses: scored.losses,
                distances,
                argmax: scored.argmax,
                target_argmax: teacher_logits.map(|teacher_logits| teacher_logits.argmax),
            });
        }
        Ok((
            Scores { chunks, target_labels, routing: None },
            (!gradients.is_empty()).then(|| Tensor::cat(&gradients, 0)).transpose()?,
        ))
    }
}
