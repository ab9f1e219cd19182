//! A batch's losses while they are still on the device. Reading them waits for it, so a step does that last.

use candle_core::Tensor;

use super::tally::Tally;
use crate::error::Result;
use crate::ops::NONE;

#[derive(Default)]
pub struct Scores {
    pub(super) chunks: Vec<Chunk>,
    /// Of the terms that give one number for the batch.
    pub(super) batch_losses: Vec<(&'static str, Tensor)>,
    pub(super) normalisers: Vec<(&'static str, f64)>,
    /// Whether a row is correct if it agrees with the teacher, rather than with the data.
    pub(super) teacher_labels: bool,
    /// For each layer, the tokens that each expert got.
    pub(super) expert_counts: Vec<Tensor>,
}

pub(super) struct Chunk {
    pub slots: Vec<u32>,
    pub weights: Vec<f32>,
    pub labels: Vec<u32>,
    /// Tensors with a row for each prediction and first a column for each of the terms named beside them.
    pub losses: Vec<(Vec<&'static str>, Tensor)>,
    pub argmax: Tensor,
    pub teacher_argmax: Option<Tensor>,
}

impl Scores {
    pub fn read(&self) -> Result<Tally> {
        let mut tally = Tally::default();
        for Chunk { slots, weights, labels, losses, argmax, teacher_argmax } in &self.chunks {
            for (names, losses) in losses {
                let losses: Vec<f32> = losses.flatten_all()?.to_vec1()?;
                for (column, name) in names.iter().enumerate() {
                    let own = losses[column..].iter().step_by(losses.len() / weights.len());
                    tally.add_losses(name, own.copied().zip(weights.iter().copied()));
                }
            }
            let guesses: Vec<u32> = argmax.to_vec1()?;
            let theirs: Vec<u32> = teacher_argmax.as_ref().map_or(Ok(Vec::new()), Tensor::to_vec1)?;
            for (row, guess) in guesses.iter().enumerate() {
                let agreed = theirs.get(row) == Some(guess);
                let correct = if self.teacher_labels { agreed } else { *guess == labels[row] };
                tally.add_prediction(slots[row] as usize, correct, agreed, labels[row] != NONE);
            }
        }
        for (name, loss) in &self.batch_losses {
            tally.add_losses(name, loss.to_vec1()?.into_iter().map(|loss| (loss, 1.0)));
        }
        for (name, normaliser) in &self.normalisers {
            tally.add_normaliser(name, *normaliser);
        }
        if !self.expert_counts.is_empty() {
            tally.add_expert_counts(&Tensor::stack(&self.expert_counts, 0)?.to_vec2()?);
        }
        Ok(tally)
    }
}
