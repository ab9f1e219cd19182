//! Dropout. A mask depends on the step, the sample, the token and the place in the model, and not on the batch.

use std::sync::Arc;

use candle_core::{D, Device, Result, Tensor};
use rayon::prelude::*;

use super::positions::Positions;
use crate::ops::{Heads, Tape, Value};
use crate::random::Key;

#[derive(Clone)]
pub struct Dropout {
    rate: f64,
    /// One for each row of the pass.
    keys: Arc<[Key]>,
}

impl Dropout {
    pub fn new(rate: f64, keys: Vec<Key>) -> Self {
        Self { rate, keys: keys.into() }
    }

    /// The same dropout with independent masks, for one part of the model.
    pub fn for_part(&self, part: usize) -> Self {
        Self { rate: self.rate, keys: self.keys.iter().map(|key| key.with(part)).collect() }
    }

    /// A row for each key, whose entries are 0 or 1 / (1 − rate).
    fn mask(&self, keys: &[Key], width: usize) -> Result<Tensor> {
        let (mut mask, kept) = (vec![0f32; keys.len() * width], (1.0 / (1.0 - self.rate)) as f32);
        mask.par_chunks_mut(width).zip(keys).for_each(|(row, key)| {
            for (column, value) in row.iter_mut().enumerate() {
                *value = if key.with(column).uniform() < self.rate { 0.0 } else { kept };
            }
        });
        Tensor::from_vec(mask, (keys.len(), width), &Device::Cpu)
    }

    pub fn apply(&self, tape: &Tape, x: &Value) -> Result<Value> {
        let keys = Vec::from_iter(self.keys.iter().map(|key| key.purpose("output")));
        let mask = tape.backend().send(self.mask(&keys, x.detach().dim(1)?)?)?;
        tape.plain(&[x], &[], |inputs| &inputs[0] * mask)
    }

    /// Causal attention with dropout on the attention weights, which the fused op never materializes. It runs one
    /// sample at a time.
    pub(super) fn attention(
        &self,
        tape: &Tape,
        inputs: [&Value; 3],
        positions: &Positions,
        heads: Heads,
    ) -> Result<Value> {
        tape.plain(&inputs, &[], |inputs| {
            let mut outputs = Vec::new();
            let mut start = 0;
            for length in positions.ids.chunk_by(|_, next| *next > 0).map(<[u32]>::len) {
                let by_head = |x: &Tensor, repeats: usize| {
                    let own = x.narrow(0, start, length)?.reshape((length, (), 1, heads.dim))?;
                    own.repeat((1, 1, repeats, 1))?.flatten(1, 2)?.transpose(0, 1)?.contiguous()
                };
                let keys = by_head(&inputs[1], heads.group())?;
                let values = by_head(&inputs[2], heads.group())?;
                let scores = (by_head(&inputs[0], 1)?.matmul(&keys.t()?)? * f64::from(heads.scale()))?;
                let future =
                    Tensor::tril2(length, candle_core::DType::F32, &Device::Cpu)?.affine(1e30, -1e30)?;
                let weights = candle_nn::ops::softmax(
                    &scores.broadcast_add(&tape.backend().send(future)?)?,
                    D::Minus1,
                )?;
                let rows = &self.keys[start..start + length];
                let draws = (0..heads.query)
                    .flat_map(|head| rows.iter().map(move |key| key.purpose("weights").with(head)));
                let mask = tape
                    .backend()
                    .send(self.mask(&Vec::from_iter(draws), length)?.reshape(weights.shape())?)?;
                outputs.push((weights * mask)?.matmul(&values)?.transpose(0, 1)?.flatten_from(1)?);
                start += length;
            }
            Tensor::cat(&outputs, 0)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{Backend, Segment};

    fn dropout(rate: f64, rows: usize) -> Dropout {
        Dropout::new(rate, (0..rows).map(|row| Key::new(1).with(row)).collect())
    }

    #[test]
    fn it_drops_its_share_and_keeps_the_mean() {
        let ones = Value::constant(Tensor::ones((200, 200), candle_core::DType::F32, &Device::Cpu).unwrap());
        let dropped = |own: &Dropout| {
            own.apply(&Tape::new(&Backend::CPU, false), &ones)
                .unwrap()
                .detach()
                .flatten_all()
                .unwrap()
                .to_vec1::<f32>()
                .unwrap()
        };
        let values = dropped(&dropout(0.2, 200));
        let share = values.iter().filter(|&&value| value == 0.0).count() as f64 / 4e4;
        assert!(
            (share - 0.2).abs() < 0.01 && values.iter().all(|value| [0.0, 1.25].contains(value)),
            "{share}"
        );
        assert_ne!(values, dropped(&dropout(0.2, 200).for_part(0)));
    }

    #[test]
    fn its_attention_is_the_fused_one_on_average() {
        let (heads, positions) = (Heads { query: 4, kv: 2, dim: 2 }, Positions::packed(&[0, 1, 2, 0, 1]));
        let draw = |seed: u64, width: usize| {
            let values =
                Vec::from_iter((0..5 * width).map(|index| Key::new(seed).with(index).uniform() as f32));
            Value::constant(Tensor::from_vec(values, (5, width), &Device::Cpu).unwrap())
        };
        let (tape, [queries, keys, values]) =
            (Tape::new(&Backend::CPU, false), [draw(0, 8), draw(1, 4), draw(2, 4)]);
        let with = |own: Dropout| {
            own.attention(&tape, [&queries, &keys, &values], &positions, heads).unwrap().detach()
        };
        let bounds = positions.bounds(crate::nn::Mask::Causal { window: None });
        let fused = tape
            .attention(&queries, &[Segment { keys: keys.clone(), values: values.clone(), bounds }], heads)
            .unwrap()
            .detach();
        let gap = |found: Tensor| {
            (found - &fused).unwrap().abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap()
        };
        let draws = Vec::from_iter((0..400).map(|part| with(dropout(0.2, 5).for_part(part))));
        assert!(gap(with(dropout(0.0, 5))) < 1e-6 && gap(draws[0].clone()) > 0.1);
        assert!(gap(Tensor::stack(&draws, 0).unwrap().mean(0).unwrap()) < 0.08);
    }
}
