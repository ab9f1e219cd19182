//! What is computed from a chunk of logits: losses with their gradient, argmaxes and probabilities.

use candle_core::{D, DType, Result, Tensor, Var, bail};
use candle_nn::ops::log_softmax;
use rayon::prelude::*;

use super::Backend;
use super::cpu::math::{self, add_scaled, softmax, sum3};
use super::cpu::simd::wide;
use super::cpu::{map_rows, read, row, write};

/// A loss on one row of logits. Below, q is the model's distribution and p the target's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Objective {
    /// −ln q at the data's label, or at the target's argmax.
    CrossEntropy { target_labels: bool },
    /// T²·KL(p ‖ q) at temperature T, or KL(q ‖ p) in reverse.
    Kl { temperature: f32, reverse: bool },
    /// ½·Σ|p − q|
    TotalVariation,
}

impl Objective {
    pub fn reads_target(self) -> bool {
        self != Self::CrossEntropy { target_labels: false }
    }
}

/// What the rows of a chunk are compared with. A token that the model's vocabulary lacks is `None`,
/// and an objective that rests on it is zero in that row.
pub struct Truth<'a> {
    pub labels: &'a [Option<u32>],
    /// Empty if there is no target.
    pub target_argmax: &'a [Option<u32>],
    /// Where two vocabularies differ in size, the slots that only one has are padding, and are left out.
    pub target_logits: Option<&'a Tensor>,
}

impl Truth<'_> {
    fn tokens(&self, objective: Objective) -> &[Option<u32>] {
        if objective.reads_target() { self.target_argmax } else { self.labels }
    }
}

pub struct Scored {
    /// For each row, each objective's loss.
    pub losses: Vec<Vec<f32>>,
    pub argmax: Vec<u32>,
    /// Of Σ scale·weight·loss, over rows and objectives.
    pub gradient: Option<Tensor>,
}

/// Scores `logits` under weighted objectives. With `scales`, one for each row, it also gives the
/// gradient, for which it may reuse the memory of `logits`.
pub fn score(
    backend: &Backend,
    logits: Tensor,
    truth: &Truth,
    objectives: &[(Objective, f32)],
    scales: Option<&[f32]>,
) -> Result<Scored> {
    let (rows, width) = logits.dims2()?;
    let shared = truth.target_logits.map_or(Ok(width), |target| target.dim(1))?.min(width);
    if truth.labels.len() != rows || truth.labels.iter().flatten().any(|&label| label as usize >= width) {
        bail!("score: the labels do not fit {logits:?}");
    }
    if truth.target_logits.is_none() && objectives.iter().any(|(objective, _)| objective.reads_target()) {
        bail!("score: {objectives:?} needs the target's logits");
    }
    let chunk = Chunk { truth, objectives, shared };
    let argmax = argmax(backend, &logits, width)?;
    let (losses, gradient) =
        if backend.fast() { chunk.fast(logits, scales)? } else { chunk.reference(logits, scales)? };
    Ok(Scored { losses, argmax, gradient })
}

/// Each row's mean smooth-L1 distance from `target`, with β = 1, and its gradient.
pub fn smooth_l1(states: &Tensor, target: &Tensor) -> Result<(Vec<f32>, Tensor)> {
    let gap = (states - target)?;
    let slope = gap.clamp(-1f32, 1f32)?;
    let losses = (&slope * (gap - (&slope * 0.5)?)?)?.mean(1)?;
    Ok((losses.to_vec1()?, (slope / states.dim(1)? as f64)?))
}

/// Each row's first largest logit among its first `limit`.
pub fn argmax(backend: &Backend, logits: &Tensor, limit: usize) -> Result<Vec<u32>> {
    if !backend.fast() {
        return logits.narrow(1, 0, limit)?.argmax(1)?.to_vec1();
    }
    Ok(read::<f32>(logits)?.par_chunks(logits.dim(1)?).map(|logits| math::argmax(&logits[..limit])).collect())
}

/// Each row's softmax over its first `limit` logits.
pub fn probabilities(backend: &Backend, logits: &Tensor, limit: usize, temperature: f32) -> Result<Tensor> {
    if !backend.fast() {
        return candle_nn::ops::softmax(&(logits.narrow(1, 0, limit)? / f64::from(temperature))?, 1);
    }
    let ((rows, width), data) = (logits.dims2()?, &*read::<f32>(logits)?);
    map_rows(rows, limit, |index, out| {
        softmax(&row(data, index, width)[..limit], temperature, out);
    })
}

struct Chunk<'a> {
    truth: &'a Truth<'a>,

    objectives: &'a [(Objective, f32)],
    shared: usize,
}

impl Chunk<'_> {
    fn reference(&self, logits: Tensor, scales: Option<&[f32]>) -> Result<(Vec<Vec<f32>>, Option<Tensor>)> {
        let (logits, device) = (Var::from_tensor(&logits)?, logits.device());
        let logs = |logits: &Tensor, temperature: f32| {
            log_softmax(&(logits.narrow(1, 0, self.shared)? / f64::from(temperature))?, D::Minus1)
        };
        let target = self.truth.target_logits.unwrap_or(&logits);
        let each = self.objectives.iter().map(|&(objective, _)| match objective {
            Objective::CrossEntropy { .. } => {
                let labels = self.truth.tokens(objective).iter().map(|label| label.unwrap_or(0));
                let labels = Tensor::from_iter(labels, device)?.unsqueeze(1)?;
                log_softmax(&logits, 1)?.gather(&labels, 1)?.squeeze(1)?.neg()
            }
            Objective::Kl { temperature, reverse } => {
                let (q, p) = (logs(&logits, temperature)?, logs(target, temperature)?);
                let (from, to) = if reverse { (q, p) } else { (p, q) };
                (from.exp()? * (from - to)?)?.sum(1)? * f64::from(temperature * temperature)
            }
            Objective::TotalVariation => {
                (logs(&logits, 1.0)?.exp()? - logs(target, 1.0)?.exp()?)?.abs()?.sum(1)? * 0.5
            }
        });
        let each = each.zip(self.objectives).map(|(losses, &(objective, _))| {
            let counted = self.truth.tokens(objective).iter().map(|token| f32::from(token.is_some()));
            losses? * Tensor::from_iter(counted, device)?
        });
        let losses = Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 1)?;
        let gradient = scales.map(|scales| {
            let weights = Tensor::from_iter(self.objectives.iter().map(|&(_, weight)| weight), device)?;
            let total =
                (losses.broadcast_mul(&weights)?.sum(1)? * Tensor::new(scales, device)?)?.sum_all()?;
            total
                .backward()?
                .remove(&logits)
                .map_or_else(|| logits.zeros_like(), |grad| grad.detach().contiguous())
        });
        Ok((losses.to_dtype(DType::F32)?.to_vec2()?, gradient.transpose()?))
    }

    fn fast(&self, logits: Tensor, scales: Option<&[f32]>) -> Result<(Vec<Vec<f32>>, Option<Tensor>)> {
        let (rows, width) = logits.dims2()?;
        let target = self.truth.target_logits.map(read::<f32>).transpose()?;
        let target = target.as_deref().unwrap_or_default();
        let mut losses = Vec::new();
        write(&logits, |logits| {
            let scratch = || (vec![0.0; width], vec![0.0; width], vec![0.0; width]);
            let each =
                logits.par_chunks_mut(width).enumerate().map_init(scratch, |(z, q, p), (index, logits)| {
                    z.copy_from_slice(logits);
                    logits.fill(0.0);
                    let t = row(target, index, target.len() / rows);
                    let mut line = Line { z, t: &t[..self.shared.min(t.len())], q, p, gradient: logits };
                    let scale = scales.map_or(0.0, |scales| scales[index]);
                    let each = self.objectives.iter().map(|&(objective, weight)| {
                        match (objective, self.truth.tokens(objective)[index]) {
                            (_, None) => 0.0,
                            (Objective::CrossEntropy { .. }, Some(label)) => {
                                line.cross_entropy(label as usize, scale * weight)
                            }
                            (Objective::Kl { temperature, reverse }, _) => {
                                line.kl(temperature, reverse, scale * weight)
                            }
                            (Objective::TotalVariation, _) => line.total_variation(scale * weight),
                        }
                    });
                    each.collect()
                });
            losses = each.collect();
            Ok(())
        })?;
        Ok((losses, scales.map(|_| logits)))
    }
}

/// One row: the model's logits z, the target's t, and room for their distributions. Each method
/// returns its loss, and adds `scale` times its gradient.
struct Line<'a> {
    z: &'a [f32],
    t: &'a [f32],
    q: &'a mut [f32],
    p: &'a mut [f32],
    gradient: &'a mut [f32],
}

impl Line<'_> {
    fn cross_entropy(&mut self, label: usize, scale: f32) -> f32 {
        let normaliser = softmax(self.z, 1.0, self.q);
        self.q[label] -= 1.0;
        wide!(add_scaled(self.gradient, scale, self.q));
        normaliser - self.z[label]
    }

    fn kl(&mut self, temperature: f32, reverse: bool, scale: f32) -> f32 {
        let (t, n) = (self.t, self.t.len());
        let (z, q, p) = (&self.z[..n], &mut self.q[..n], &mut self.p[..n]);
        let shift = softmax(z, temperature, q) - softmax(t, temperature, p);
        let (sharpness, scale) = (1.0 / temperature, scale * temperature);
        let log_ratio = |z: f32, t: f32| (z - t) * sharpness - shift;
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

    fn total_variation(&mut self, scale: f32) -> f32 {
        let n = self.t.len();
        let (q, p) = (&mut self.q[..n], &mut self.p[..n]);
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
