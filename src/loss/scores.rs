//! A batch's losses while they are still on the device. Reading them synchronises with it, so a step does that last.

use candle_core::Tensor;

use super::tally::Tally;
use crate::error::Result;
use crate::ops::{Backend, NONE};

#[derive(Default)]
pub struct Scores {
    pub(super) chunks: Vec<Chunk>,
    /// The losses of the terms that give one number per batch.
    pub(super) batch_losses: Vec<(&'static str, Tensor)>,
    pub(super) normalisers: Vec<(&'static str, f64)>,
    /// Whether a row is correct if it agrees with the teacher, rather than with the data.
    pub(super) teacher_labels: bool,
    /// For each layer, the tokens that each expert got.
    pub(super) expert_counts: Vec<Tensor>,
}

pub(super) struct Chunk {
    pub slots: Vec<u32>,
    pub weights: Tensor,
    pub labels: Vec<u32>,
    /// Tensors of `[predictions, terms]`, each with the names of its leading columns.
    pub losses: Vec<(Vec<&'static str>, Tensor)>,
    pub argmax: Tensor,
    pub teacher_argmax: Option<Tensor>,
}

impl Scores {
    pub fn read(&self, backend: &Backend) -> Result<Tally> {
        let mut tally = Tally::default();
        for Chunk { slots, weights, labels, losses, argmax, teacher_argmax } in &self.chunks {
            let weights: Vec<f32> = backend.read(weights)?;
            for (names, losses) in losses {
                let losses: Vec<f32> = backend.read(losses)?;
                for (column, name) in names.iter().enumerate() {
                    let own = losses[column..].iter().step_by(losses.len() / weights.len());
                    tally.add_losses(name, own.copied().zip(weights.iter().copied()));
                }
            }
            let predicted: Vec<u32> = backend.read(argmax)?;
            let teacher_tokens: Vec<u32> =
                teacher_argmax.as_ref().map_or(Ok(Vec::new()), |own| backend.read(own))?;
            for (row, token) in predicted.iter().enumerate() {
                let agreed = teacher_tokens.get(row) == Some(token);
                let correct = if self.teacher_labels { agreed } else { *token == labels[row] };
                tally.add_prediction(slots[row] as usize, correct, agreed, labels[row] != NONE);
            }
        }
        for (name, loss) in &self.batch_losses {
            tally.add_losses(name, backend.read(loss)?.into_iter().map(|loss| (loss, 1.0)));
        }
        for (name, normaliser) in &self.normalisers {
            tally.add_normaliser(name, *normaliser);
        }
        let counts = self.expert_counts.iter().map(|counts| backend.read(counts));
        tally.add_expert_counts(&counts.collect::<Result<Vec<_>, _>>()?);
        Ok(tally)
    }
}
