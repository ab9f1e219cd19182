//! RMS normalisation, over each row or over each of its heads.

use candle_core::{DType, Result, Tensor, bail};
use rayon::prelude::*;

use super::cpu::math::{add_scaled, dot, sum3};
use super::cpu::simd::wide;
use super::cpu::{self, GRAIN, map_rows, read, row, write};
use super::{Param, Tape, Value};

fn reference(x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    candle_nn::ops::rms_norm_slow(&x.reshape(((), weight.dim(0)?))?, weight, eps)?.reshape(x.shape())
}

#[inline(always)]
fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + eps).sqrt()
}

impl Tape {
    /// Normalises each stretch of a row that is as long as `weight`.
    pub fn rms_norm(&self, x: &Value, weight: &Param, eps: f32) -> Result<Value> {
        if !self.backend.fast() {
            return self.plain(&[x], &[weight], |t| reference(&t[0], &t[1], eps));
        }
        let (input, gain) = (x.detach(), weight.stored().to_dtype(DType::F32)?);
        let ((rows, columns), width) = (input.dims2()?, gain.dims1()?);
        if !columns.is_multiple_of(width) {
            bail!("rms_norm {}: [{width}] does not fit {input:?}", weight.name());
        }
        let output = {
            let (input, gain) = (&*read::<f32>(&input)?, &*read::<f32>(&gain)?);
            map_rows(input.len() / width, width, |index, out| {
                let x = row(input, index, width);
                wide!({
                    let scale = inverse_rms(x, eps);
                    for ((out, x), gain) in out.iter_mut().zip(x).zip(gain) {
                        *out = x * scale * gain;
                    }
                })
            })?
        };
        let owner = weight.clone();
        self.record(&[x], &[weight], output.reshape((rows, columns))?, move |grad| {
            let (d_x, d_gains) = backward(&read(&input)?, &read(&gain)?, &read(&grad)?, eps);
            if owner.trains() {
                write(&owner.gradient()?, |total| {
                    d_gains.iter().for_each(|part| add_scaled(total, 1.0, part));
                    Ok(())
                })?;
            }
            Ok(vec![Some(cpu::tensor(d_x, rows, columns)?)])
        })
    }
}

/// The input's gradient, and the weight's as one part for each fixed block of rows.
fn backward(input: &[f32], gain: &[f32], grad: &[f32], eps: f32) -> (Vec<f32>, Vec<Vec<f32>>) {
    let width = gain.len();
    let block = GRAIN.next_multiple_of(width);
    let mut d_input = vec![0.0; input.len()];
    let blocks = d_input.par_chunks_mut(block).zip(input.par_chunks(block)).zip(grad.par_chunks(block));
    let d_gains = blocks.map(|((d_input, input), grad)| {
        let mut d_gain = vec![0.0; width];
        wide!(for (index, d_x) in d_input.chunks_exact_mut(width).enumerate() {
            let (x, d_y) = (row(input, index, width), row(grad, index, width));
            let scale = inverse_rms(x, eps);
            let along = sum3(x, d_y, gain, |x, d_y, gain| x * d_y * gain) * scale * scale / width as f32;
            for ((((d_x, d_gain), x), d_y), gain) in d_x.iter_mut().zip(&mut d_gain).zip(x).zip(d_y).zip(gain)
            {
                *d_x = scale * (d_y * gain - x * along);
                *d_gain += d_y * x * scale;
            }
        });
        d_gain
    });
    let d_gains = d_gains.collect();
    (d_input, d_gains)
}
