//! Fused optimizer updates, and the gradient's norm. An update leaves the gradient at zero.

use candle_core::{DType, Device, Result, Tensor};
use rayon::prelude::*;

use super::cpu::math::dot;
use super::cpu::simd::wide;
use super::cpu::{GRAIN, read, write};
use super::{Backend, Param, reference};

/// The total norm of some tensors, and the factor that clips them: two f64 values that stay on the device.
pub struct Clipping(pub(super) Tensor);

impl Clipping {
    /// Computes the factor as `clip_grad_norm_` does, with `limit` as its `max_norm`.
    pub fn new(backend: &Backend, tensors: &[Tensor], limit: Option<f64>) -> Result<Self> {
        if let Some(gpu) = &backend.gpu {
            return gpu.clipping(tensors, limit).map(Self);
        }
        let squares: Vec<f64> =
            tensors.par_iter().map(|tensor| sum_of_squares(backend, tensor)).collect::<Result<_>>()?;
        let norm = squares.into_iter().sum::<f64>().sqrt();
        Tensor::new(&[norm, limit.map_or(1.0, |limit| (limit / (norm + 1e-6)).min(1.0))], &Device::Cpu)
            .map(Self)
    }

    /// The norm before clipping. Reading it synchronises with the device.
    pub fn norm(&self, backend: &Backend) -> Result<f64> {
        Ok(backend.read(&self.0)?[0])
    }

    /// Clips one of the tensors in place, without waiting for the device. The fused updates do that themselves.
    pub fn apply(&self, tensor: &Tensor) -> Result<()> {
        let scale = self.0.get(1)?.to_dtype(DType::F32)?;
        tensor.slice_set(&tensor.broadcast_mul(&scale)?, 0, 0)
    }

    pub(super) fn scale(&self) -> Result<f64> {
        Ok(self.0.to_vec1()?[1])
    }
}

fn sum_of_squares(backend: &Backend, tensor: &Tensor) -> Result<f64> {
    if !backend.fast() {
        return tensor.to_dtype(DType::F64)?.sqr()?.sum_all()?.to_scalar();
    }
    let parts: Vec<f32> = read::<f32>(tensor)?.par_chunks(GRAIN).map(|part| wide!(dot(part, part))).collect();
    Ok(parts.into_iter().map(f64::from).sum())
}

/// `tensor` ← keep·`tensor` + scale·`other`, in place.
pub fn blend(backend: &Backend, tensor: &Tensor, keep: f64, other: &Tensor, scale: f64) -> Result<()> {
    if let Some(gpu) = &backend.gpu {
        return gpu.blend(tensor, keep, other, scale);
    } else if !backend.fast() {
        return tensor.slice_set(&((tensor * keep)? + (other * scale)?)?, 0, 0);
    }
    let other = &*read::<f32>(other)?;
    let keep = keep as f32;
    let scale = scale as f32;
    write(tensor, |values| {
        values.par_chunks_mut(GRAIN).zip(other.par_chunks(GRAIN)).for_each(|(values, other)| {
            wide!(for (value, other) in values.iter_mut().zip(other) {
                *value = *value * keep + other * scale;
            })
        });
        Ok(())
    })
}

/// One update of gradient descent.
pub struct SgdStep {
    pub lr: f64,
    pub momentum: f64,
}

impl SgdStep {
    pub fn apply(
        &self,
        backend: &Backend,
        clipping: &Clipping,
        param: &Param,
        velocity: Option<&Tensor>,
    ) -> Result<()> {
        if let Some(gpu) = &backend.gpu {
            return gpu.update("sgd", param, &clipping.0, &[velocity], &[self.momentum, self.lr]);
        }
        let gradient = param.gradient()?;
        let scale = clipping.scale()?;
        if let Some(velocity) = velocity {
            blend(backend, velocity, self.momentum, &gradient, scale)?;
        }
        let (direction, scale) = velocity.map_or((&gradient, scale), |velocity| (velocity, 1.0));
        blend(backend, param.master()?, 1.0, direction, -self.lr * scale)?;
        write(&gradient, |gradient| {
            gradient.par_chunks_mut(GRAIN).for_each(|part| part.fill(0.0));
            Ok(())
        })?;
        param.publish()
    }
}

/// One update of AdamW.
pub struct AdamWStep {
    pub lr: f64,
    pub betas: [f64; 2],
    pub eps: f64,
    pub weight_decay: f64,
    /// The number of this step, counted from 1, for the bias correction.
    pub count: u64,
}

impl AdamWStep {
    /// Updates the weight and its two moments in place.
    pub fn apply(
        &self,
        backend: &Backend,
        clipping: &Clipping,
        param: &Param,
        [first, second]: [&Tensor; 2],
    ) -> Result<()> {
        let [beta1, beta2] = self.betas;
        let keep = 1.0 - self.lr * self.weight_decay;
        let rate = self.lr / (1.0 - beta1.powf(self.count as f64));
        let correction = (1.0 - beta2.powf(self.count as f64)).sqrt().recip();
        let constants = [beta1, 1.0 - beta1, beta2, 1.0 - beta2, keep, rate, correction, self.eps];
        if let Some(gpu) = &backend.gpu {
            return gpu.update("adamw", param, &clipping.0, &[Some(first), Some(second)], &constants);
        }
        let weight = param.master()?;
        let gradient = param.gradient()?;
        let scale = clipping.scale()?;
        if !backend.fast() {
            return reference::optim::adamw(param, [first, second], scale, constants);
        }
        let scale = scale as f32;
        let [beta1, rest1, beta2, rest2, keep, rate, correction, eps] = constants.map(|value| value as f32);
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
