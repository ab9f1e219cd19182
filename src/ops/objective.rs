//! What is computed from a chunk of logits: losses with their gradient, and argmaxes.

use candle_core::{Result, Tensor, bail};
use rayon::prelude::*;

use super::args::{LK_DECAY, LK_FLOOR, ScoreArgs, Scored};
use super::cpu::math::{self, add_scaled, softmax, sum3};
use super::cpu::simd::wide;
use super::cpu::{self, read, row, write};
use super::{Backend, NONE, Objective, Truth, reference};

/// Computes each weighted objective's loss on `logits`. With `scales`, one for each row, it also returns the
/// gradient, for which it may reuse the memory of `logits`.
pub fn score(
    backend: &Backend,
    logits: Tensor,
    truth: &Truth,
    objectives: &[(Objective, f32)],
    scales: Option<&Tensor>,
) -> Result<Scored> {
    let (rows, width) = logits.dims2()?;
    let shared = truth.target.map_or(Ok(width), |target| target.logits.dim(1))?.min(width);
    if truth.labels.len() != rows
        || truth.labels.iter().any(|&label| label != NONE && label as usize >= width)
    {
        bail!("score: the labels do not fit {logits:?}");
    }
    if truth.target.is_none() && objectives.iter().any(|(objective, _)| objective.reads_target()) {
        bail!("score: {objectives:?} needs the target's logits");
    }
    if let Some(gpu) = &backend.gpu {
        return gpu.score(&logits, truth, objectives, scales);
    }
    let scales: Option<Vec<f32>> = scales.map(Tensor::to_vec1).transpose()?;
    let scales = scales.as_deref();
    let target_argmax = truth.target.map_or(Ok(Vec::new()), |target| target.argmax.to_vec1())?;
    let chunk = ScoreArgs { truth, target_argmax, objectives, shared };
    if backend.fast() {
        return chunk.fast(logits, scales);
    }
    let argmax = argmax(backend, &logits, width)?;
    let (losses, gradient) = reference::objective::score(&chunk, logits, scales)?;
    Ok(Scored { losses, argmax, gradient })
}

/// Each row's mean smooth-L1 distance from `target`, with β = 1. With `scales`, also its gradient, with each row scaled.
pub fn smooth_l1(
    backend: &Backend,
    states: &Tensor,
    target: &Tensor,
    scales: Option<&Tensor>,
) -> Result<(Tensor, Option<Tensor>)> {
    if states.dims() != target.dims() {
        bail!("smooth_l1: {states:?} does not fit {target:?}");
    } else if let Some(gpu) = &backend.gpu {
        return gpu.smooth_l1(states, target, scales);
    }
    reference::objective::smooth_l1(states, target, scales)
}

/// Each row's argmax over its first `limit` logits. A tie goes to the lowest index.
pub fn argmax(backend: &Backend, logits: &Tensor, limit: usize) -> Result<Tensor> {
    if let Some(gpu) = &backend.gpu {
        return gpu.argmax(logits, limit);
    } else if !backend.fast() {
        return logits.narrow(1, 0, limit)?.argmax(1);
    }
    let best: Vec<u32> = read::<f32>(logits)?
        .par_chunks(logits.dim(1)?)
        .map(|logits| math::argmax(&logits[..limit]))
        .collect();
    Tensor::new(best, logits.device())
}

impl ScoreArgs<'_> {
    fn fast(&self, logits: Tensor, scales: Option<&[f32]>) -> Result<Scored> {
        let (rows, width) = logits.dims2()?;
        let target = self.truth.target.map(|target| read::<f32>(&target.logits)).transpose()?;
        let target = target.as_deref().unwrap_or_default();
        let mut losses: Vec<Vec<f32>> = Vec::new();
        let mut argmax: Vec<u32> = Vec::new();
        write(&logits, |logits| {
            let scratch = || (vec![0.0; width], vec![0.0; width], vec![0.0; width]);
            let each =
                logits.par_chunks_mut(width).enumerate().map_init(scratch, |(z, q, p), (index, logits)| {
                    z.copy_from_slice(logits);
                    logits.fill(0.0);
                    let t = row(target, index, target.len() / rows);
                    let mut loss = RowLoss { z, t: &t[..self.shared.min(t.len())], q, p, gradient: logits };
                    let scale = scales.map_or(0.0, |scales| scales[index]);
                    let each = self.objectives.iter().map(|&(objective, weight)| {
                        match (objective, self.tokens(objective)[index]) {
                            (_, NONE) => 0.0,
                            (Objective::CrossEntropy { .. }, label) => {
                                loss.cross_entropy(label as usize, scale * weight)
                            }
                            (Objective::Kl { temperature, reverse }, _) => {
                                loss.kl(temperature, reverse, scale * weight)
                            }
                            (Objective::TotalVariation, _) => loss.total_variation(scale * weight),
                            (Objective::Lk { log }, _) => loss.lk(log, scale * weight),
                        }
                    });
                    (each.collect::<Vec<f32>>(), math::argmax(z))
                });
            (losses, argmax) = each.unzip();
            Ok(())
        })?;
        Ok(Scored {
            losses: cpu::tensor(losses.concat(), rows, self.objectives.len())?,
            argmax: Tensor::new(argmax, logits.device())?,
            gradient: scales.map(|_| logits),
        })
    }
}

/// One row: the model's logits z, the target's t, and buffers for their softmaxes q and p. Each method
/// returns its loss, and adds `scale` times its gradient.
struct RowLoss<'a> {
    z: &'a [f32],
    t: &'a [f32],
    q: &'a mut [f32],
    p: &'a mut [f32],
    gradient: &'a mut [f32],
}

impl RowLoss<'_> {
    fn cross_entropy(&mut self, label: usize, scale: f32) -> f32 {
        let normaliser = softmax(self.z, 1.0, self.q);
        self.q[label] -= 1.0;
        wide!(add_scaled(self.gradient, scale, self.q));
        normaliser - self.z[label]
    }

    fn kl(&mut self, temperature: f32, reverse: bool, scale: f32) -> f32 {
        let t = self.t;
        let n = self.t.len();
        let z = &self.z[..n];
        let q = &mut self.q[..n];
        let p = &mut self.p[..n];
        let shift = softmax(z, temperature, q) - softmax(t, temperature, p);
        let inv_temperature = 1.0 / temperature;
        let scale = scale * temperature;
        let log_ratio = |z: f32, t: f32| (z - t) * inv_temperature - shift;
        let divergence = wide!(if reverse {
            let divergence = sum3(q, z, t, |q, z, t| q * log_ratio(z, t));
            for (((gradient, q), &z), &t) in self.gradient.iter_mut().zip(&*q).zip(z).zip(t) {
                *gradient += scale * q * (log_ratio(z, t) - divergence);
            }
            divergence
        } else {
            for ((gradient, q), p) in self.gradient.iter_mut().zip(&*q).zip(&*p) {
                *gradient += scale * (q - p);
            }
            -sum3(p, z, t, |p, z, t| p * log_ratio(z, t))
        });
        divergence * temperature * temperature
    }

    fn lk(&mut self, log: bool, scale: f32) -> f32 {
        let n = self.t.len();
        let (z, t) = (&self.z[..n], self.t);
        let q = &mut self.q[..n];
        let p = &mut self.p[..n];
        let shift = softmax(z, 1.0, q) - softmax(t, 1.0, p);
        wide!({
            let overlap = sum3(q, p, p, |q, p, _| if q < p { q } else { p });
            let below = sum3(q, p, p, |q, p, _| if q < p { q } else { 0.0 });
            // The loss, and the weights of the gradients of KL and of −α.
            let (loss, kl_weight, overlap_weight) = if log {
                (-overlap.max(LK_FLOOR).ln(), 0.0, if overlap > LK_FLOOR { 1.0 / overlap } else { 0.0 })
            } else {
                let lambda = math::exp(-LK_DECAY * overlap);
                let divergence = sum3(p, z, t, |p, z, t| p * (t - z + shift));
                (lambda * divergence + (1.0 - lambda) * (1.0 - overlap), lambda, 1.0 - lambda)
            };
            for ((gradient, &q), &p) in self.gradient.iter_mut().zip(&*q).zip(&*p) {
                *gradient += scale * (kl_weight * (q - p) + overlap_weight * q * (below - f32::from(q < p)));
            }
            loss
        })
    }

    fn total_variation(&mut self, scale: f32) -> f32 {
        let n = self.t.len();
        let q = &mut self.q[..n];
        let p = &mut self.p[..n];
        softmax(&self.z[..n], 1.0, q);
        softmax(self.t, 1.0, p);
        let sign = |q: f32, p: f32| f32::from(q > p) - f32::from(q < p);
        wide!({
            let mean_sign = sum3(q, p, p, |q, p, _| q * sign(q, p));
            for ((gradient, &q), &p) in self.gradient.iter_mut().zip(&*q).zip(&*p) {
                *gradient += 0.5 * scale * q * (sign(q, p) - mean_sign);
            }
            0.5 * sum3(q, p, p, |q, p, _| (q - p).abs())
        })
    }
}
