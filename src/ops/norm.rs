//! RMS and layer normalisation, over each row or over each of its heads.

use candle_core::{DType, Device, Result, Tensor, bail};
use rayon::prelude::*;

use super::cpu::math::{add_scaled, dot, sum3};
use super::cpu::simd::wide;
use super::cpu::{self, GRAIN, map_rows, read, row, write};
use super::{Norm, Param, Tape, Value, reference};

impl Norm {
    /// The mean to subtract, and the reciprocal of the standard deviation (or of the RMS).
    #[inline(always)]
    fn statistics(&self, x: &[f32]) -> (f32, f32) {
        let mean = if self.layer_norm { sum3(x, x, x, |x, _, _| x) / x.len() as f32 } else { 0.0 };
        let variance = sum3(x, x, x, |x, _, _| (x - mean) * (x - mean)) / x.len() as f32;
        (mean, 1.0 / (variance + self.eps).sqrt())
    }

    fn gain(&self) -> Result<Tensor> {
        let Some(weight) = &self.weight else {
            return Tensor::new(vec![self.offset; self.size], &Device::Cpu);
        };
        let weight = weight.stored().to_dtype(DType::F32)?;
        if self.offset == 0.0 { Ok(weight) } else { weight + f64::from(self.offset) }
    }

    /// The input's gradient, and the partial sums of the weight's and the bias's gradients for each block of rows.
    fn backward(&self, input: &[f32], gain: &[f32], grad: &[f32]) -> (Vec<f32>, Vec<[Vec<f32>; 2]>) {
        let width = gain.len();
        let block = GRAIN.next_multiple_of(width);
        assert!(input.len().is_multiple_of(width) && grad.len() == input.len());
        let mut d_input = cpu::uninit(input.len());
        let blocks = d_input.par_chunks_mut(block).zip(input.par_chunks(block)).zip(grad.par_chunks(block));
        let parts = blocks.map(|((d_input, input), grad)| {
            let mut d_gain = vec![0.0; width];
            let mut d_bias = vec![0.0; width];
            wide!(for (index, d_x) in d_input.chunks_exact_mut(width).enumerate() {
                let x = row(input, index, width);
                let d_y = row(grad, index, width);
                let (mean, scale) = self.statistics(x);
                let projection =
                    sum3(x, d_y, gain, |x, d_y, gain| (x - mean) * d_y * gain) * scale / width as f32;
                let mean_gradient = if self.layer_norm { dot(d_y, gain) / width as f32 } else { 0.0 };
                let inputs = x.iter().zip(d_y).zip(gain);
                for ((d_x, d_gain), ((x, d_y), gain)) in d_x.iter_mut().zip(&mut d_gain).zip(inputs) {
                    let normalised = (x - mean) * scale;
                    d_x.write(scale * (d_y * gain - mean_gradient - normalised * projection));
                    *d_gain += d_y * normalised;
                }
                add_scaled(&mut d_bias, 1.0, d_y);
            });
            [d_gain, d_bias]
        });
        let parts = parts.collect();
        // SAFETY: each block is made of whole rows, and the loop wrote every element of each.
        (unsafe { cpu::assume_init(d_input) }, parts)
    }
}

impl Tape {
    /// Normalises each group of `norm.size` consecutive features: a whole row, or one head.
    pub fn norm(&self, x: &Value, norm: &Norm) -> Result<Value> {
        let params: Vec<&Param> = norm.params().collect();
        let input = x.detach();
        let (rows, columns) = x.tensor.dims2()?;
        let width = norm.size;
        if !columns.is_multiple_of(width) {
            bail!("norm: [{width}] does not fit {input:?}");
        } else if let Some(gpu) = &self.backend.gpu {
            return gpu.norm(self, x, norm);
        } else if !self.backend.fast() {
            return self.plain(&[x], &params, |t| reference::layers::norm(norm, &t[0], &t[1..]));
        }
        let gain = norm.gain()?;
        let output = {
            let bias = norm.bias.as_ref().map(|bias| bias.stored().to_dtype(DType::F32)).transpose()?;
            let bias = bias.as_ref().map(read::<f32>).transpose()?;
            let input = &*read::<f32>(&input)?;
            let gain = &*read::<f32>(&gain)?;
            let bias = bias.as_deref().unwrap_or_default();
            map_rows(input.len() / width, width, |index, out| {
                let x = row(input, index, width);
                wide!({
                    let (mean, scale) = norm.statistics(x);
                    for ((out, x), gain) in out.iter_mut().zip(x).zip(gain) {
                        *out = (x - mean) * scale * gain;
                    }
                    add_scaled(out, 1.0, bias);
                })
            })?
        };
        let norm = norm.clone();
        self.record(&[x], &params, output.reshape((rows, columns))?, move |grad| {
            let (d_x, parts) = norm.backward(&read(&input)?, &read(&gain)?, &read(&grad)?);
            for (index, param) in [&norm.weight, &norm.bias].into_iter().enumerate() {
                let Some(param) = param.as_ref().filter(|param| param.trains()) else { continue };
                write(&param.gradient()?, |total| {
                    parts.iter().for_each(|part| add_scaled(total, 1.0, &part[index]));
                    Ok(())
                })?;
            }
            Ok(vec![Some(cpu::tensor(d_x, rows, columns)?)])
        })
    }
}
