//! A short causal depthwise convolution along the sequence.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};
use rayon::prelude::*;

use super::cpu::simd::wide;
use super::cpu::{map_rows, read, row, write};
use super::{Param, Tape, Value, reference};

/// The number of channels in one parallel task of the weight's gradient.
const CHANNELS: usize = 256;

#[inline(always)]
fn add_products(to: &mut [f32], a: &[f32], b: &[f32]) {
    for ((to, a), b) in to.iter_mut().zip(a).zip(b) {
        *to += a * b;
    }
}

/// Row r is the sum of each tap times the row `source(r, back)`, where the last tap has `back` 0.
fn convolve(
    x: &Tensor,
    weight: &Param,
    source: impl Fn(usize, usize) -> Option<usize> + Sync,
) -> Result<Tensor> {
    let (rows, width) = x.dims2()?;
    let taps = weight.stored().to_dtype(DType::F32)?.reshape((width, ()))?.t()?.to_vec2::<f32>()?;
    let x = &*read::<f32>(x)?;
    map_rows(rows, width, |index, out| {
        wide!(for (back, tap) in taps.iter().rev().enumerate() {
            if let Some(source) = source(index, back) {
                add_products(out, tap, row(x, source, width));
            }
        })
    })
}

fn add_weight_gradient(weight: &Param, x: &[f32], grad: &[f32], before: &[u32]) -> Result<()> {
    let &[width, _, taps] = &weight.spec().shape[..] else { unreachable!("the op checked the shape") };
    write(&weight.gradient()?, |total| {
        total.par_chunks_mut(CHANNELS * taps).enumerate().for_each(|(task, total)| {
            let mut sums = vec![vec![0.0; total.len() / taps]; taps];
            wide!(for (index, &count) in before.iter().enumerate() {
                for (back, sum) in sums.iter_mut().enumerate().take(count as usize + 1) {
                    let first = task * CHANNELS;
                    add_products(
                        sum,
                        &row(grad, index, width)[first..],
                        &row(x, index - back, width)[first..],
                    );
                }
            });
            for (index, total) in total.iter_mut().enumerate() {
                *total += sums[taps - 1 - index % taps][index / taps];
            }
        });
        Ok(())
    })
}

impl Tape {
    /// `weight` is `[channels, 1, taps]`, as PyTorch has it. For each row, `before` counts the earlier rows of its sequence.
    pub fn causal_conv(&self, x: &Value, weight: &Param, before: &Arc<[u32]>) -> Result<Value> {
        let (rows, width) = x.tensor.dims2()?;
        let fits = matches!(weight.spec().shape[..], [channels, 1, _] if channels == width);
        if !fits || before.len() != rows || (0..).zip(&**before).any(|(row, &count)| count > row) {
            bail!(
                "causal_conv {}: {:?} and {} rows do not fit {x:?}",
                weight.name(),
                weight.spec().shape,
                before.len()
            );
        } else if let Some(gpu) = &self.backend.gpu {
            return gpu.causal_conv(self, x, weight, before);
        } else if !self.backend.fast() {
            return self.plain(&[x], &[weight], |t| reference::layers::causal_conv(&t[0], &t[1], before));
        }
        let output =
            convolve(&x.tensor, weight, |row, back| (back <= before[row] as usize).then(|| row - back))?;
        let (input, owner, before) = (x.detach(), weight.clone(), before.clone());
        self.record(&[x], &[weight], output, move |grad| {
            if owner.trains() {
                add_weight_gradient(&owner, &read(&input)?, &read(&grad)?, &before)?;
            }
            let reader =
                |row: usize, back: usize| (back <= *before.get(row + back)? as usize).then_some(row + back);
            Ok(vec![Some(convolve(&grad, &owner, reader)?)])
        })
    }
}
