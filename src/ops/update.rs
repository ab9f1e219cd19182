//! Fused optimizer updates, and the gradient's norm.

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use super::cpu::math::dot;
use super::cpu::simd::wide;
use super::cpu::{GRAIN, read, write};
use super::{Backend, Param};

pub fn sum_of_squares(backend: &Backend, tensor: &Tensor) -> Result<f64> {
    if !backend.fast() {
        return tensor.to_dtype(DType::F64)?.sqr()?.sum_all()?.to_scalar();
    }
    let parts: Vec<f32> = read::<f32>(tensor)?.par_chunks(GRAIN).map(|part| wide!(dot(part, part))).collect();
    Ok(parts.into_iter().map(f64::from).sum())
}

/// `tensor` ← keep·`tensor` + scale·`other`, in place.
pub fn blend(backend: &Backend, tensor: &Tensor, keep: f64, other: &Tensor, scale: f64) -> Result<()> {
    if !backend.fast() {
        return tensor.slice_set(&((tensor * keep)? + (other * scale)?)?, 0, 0);
    }
    let (other, keep, scale) = (&*read::<f32>(other)?, keep as f32, scale as f32);
    write(tensor, |values| {
        values.par_chunks_mut(GRAIN).zip(other.par_chunks(GRAIN)).for_each(|(values, other)| {
            wide!(for (value, other) in values.iter_mut().zip(other) {
                *value = *value * keep + other * scale;
            })
        });
        Ok(())
    })
}

impl Param {
    /// Adds `scale` times `direction` to a trained weight.
    pub fn step(&self, backend: &Backend, direction: &Tensor, scale: f64) -> Result<()> {
        blend(backend, self.master()?, 1.0, direction, scale).and_then(|()| self.publish())
    }
}

/// One update of AdamW.
pub struct AdamWStep {
    pub lr: f64,
    pub betas: [f64; 2],
    pub eps: f64,
    pub weight_decay: f64,
    /// Which update this is, from 1.
    pub count: u64,
    /// Multiplies the gradient first, to clip it.
    pub gradient_scale: f64,
}

impl AdamWStep {
    /// Updates the weight and its two moments in place, and zeroes the gradient.
    pub fn apply(&self, backend: &Backend, param: &Param, [first, second]: [&Tensor; 2]) -> Result<()> {
        let (weight, gradient) = (param.master()?, param.gradient()?);
        let [beta1, beta2] = self.betas;
        let keep = 1.0 - self.lr * self.weight_decay;
        let rate = self.lr / (1.0 - beta1.powf(self.count as f64));
        let correction = (1.0 - beta2.powf(self.count as f64)).sqrt().recip();
        if !backend.fast() {
            let g = (&gradient * self.gradient_scale)?;
            first.slice_set(&((first * beta1)? + (&g * (1.0 - beta1))?)?, 0, 0)?;
            second.slice_set(&((second * beta2)? + (g.sqr()? * (1.0 - beta2))?)?, 0, 0)?;
            let step = ((first * rate)? / second.sqrt()?.affine(correction, self.eps)?)?;
            gradient.zero_set()?;
            return param.set(&((weight * keep)? - step)?);
        }
        let [scale, beta1, rest1, beta2, rest2, keep, rate, correction, eps] =
            [self.gradient_scale, beta1, 1.0 - beta1, beta2, 1.0 - beta2, keep, rate, correction, self.eps]
                .map(|value| value as f32);
        let fused = |w: &mut [f32], g: &mut [f32], m: &mut [f32], v: &mut [f32]| {
            let blocks = (
                w.par_chunks_mut(GRAIN),
                g.par_chunks_mut(GRAIN),
                m.par_chunks_mut(GRAIN),
                v.par_chunks_mut(GRAIN),
            );
            blocks.into_par_iter().for_each(|(w, g, m, v)| {
                wide!(for (((w, g), m), v) in w.iter_mut().zip(g).zip(m).zip(v) {
                    let g = std::mem::take(g) * scale;
                    *m = *m * beta1 + g * rest1;
                    *v = *v * beta2 + g * g * rest2;
                    *w = *w * keep - rate * *m / (v.sqrt() * correction + eps);
                })
            });
            Ok(())
        };
        write(weight, |w| write(&gradient, |g| write(first, |m| write(second, |v| fused(w, g, m, v)))))?;
        param.publish()
    }
}
