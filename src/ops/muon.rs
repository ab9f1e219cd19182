//! Muon's update: Nesterov momentum, made nearly orthogonal by five Newton-Schulz steps.

use candle_core::Result;
use rayon::prelude::*;

use super::cpu::math::dot;
use super::cpu::matrix::{Matrix, Out};
use super::cpu::simd::wide;
use super::cpu::{GRAIN, bf16, write};
use super::reference::optim::{ITERATIONS, QUINTIC, SMALLEST_NORM};
use super::{Backend, Clipping, MuonStep, reference};

/// Writes X' = a·X + (b·G + c·G²)·X, where G is X·Xᵀ. A tall matrix is multiplied from the right, which saves
/// transposing it.
fn newton_schulz(backend: &Backend, now: &[f32], next: &mut [f32], rows: usize, cols: usize) {
    let gemm = backend.gemm();
    let x = Matrix::new(now, rows, cols);
    let side = rows.min(cols);
    let [a, b, c] = QUINTIC.map(|value| value as f32);
    let mut gram = gemm.gram(if rows > cols { x.t() } else { x });
    // The two terms nearly cancel, and so do their errors if both are of the same rounded G.
    if backend.bf16 {
        wide!(for value in &mut gram {
            *value = bf16::round(*value);
        });
    }
    let mut factor = gemm.gram(Matrix::new(&gram, side, side));
    wide!(for (factor, gram) in factor.iter_mut().zip(&gram) {
        *factor = b * gram + c * *factor;
    });
    factor.iter_mut().step_by(side + 1).for_each(|diagonal| *diagonal += a);
    let factor = Matrix::new(&factor, side, side);
    let (left, right) = if rows > cols { (x, factor) } else { (factor, x) };
    gemm.parallel(Out::new(next, rows, cols), left, right, false);
}

fn orthogonalise(backend: &Backend, x: &mut [f32], rows: usize, cols: usize) {
    let norm = x.chunks(GRAIN).map(|part| f64::from(wide!(dot(part, part)))).sum::<f64>().sqrt();
    let scale = norm.max(SMALLEST_NORM).recip() as f32;
    // The iterations go back and forth between two buffers, and an odd number of them ends in `x`.
    const { assert!(ITERATIONS % 2 == 1) };
    let mut spare = Vec::from_iter(x.iter().map(|value| value * scale));
    let mut now = &mut spare[..];
    let mut next = x;
    for _ in 0..ITERATIONS {
        newton_schulz(backend, now, next, rows, cols);
        (now, next) = (next, now);
    }
}

impl MuonStep<'_> {
    /// Updates the weights and their momentum buffers in place, and zeroes the gradients.
    pub fn apply_all(backend: &Backend, clipping: &Clipping, steps: &[Self]) -> Result<()> {
        if let Some(gpu) = &backend.gpu {
            return gpu.muon(steps, &clipping.0);
        }
        let scale = clipping.scale()?;
        steps.par_iter().with_max_len(1).try_for_each(|step| step.apply(backend, scale))
    }

    fn apply(&self, backend: &Backend, gradient_scale: f64) -> Result<()> {
        let Self { param, mean, .. } = *self;
        let weight = param.master()?;
        let gradient = param.gradient()?;
        let rows = weight.dim(weight.rank() - 2)?;
        let cols = weight.dim(weight.rank() - 1)?;
        let momentum = self.momentum;
        let gradient_weight = (1.0 - self.momentum) * gradient_scale;
        if !backend.fast() {
            return reference::optim::muon(self, momentum, gradient_weight);
        }
        let [momentum, gradient_weight, keep, rate] =
            [momentum, gradient_weight, self.keep, self.rate].map(|value| value as f32);
        let fused = |w: &mut [f32], g: &mut [f32], m: &mut [f32]| {
            let size = rows * cols;
            (w.par_chunks_mut(size), g.par_chunks_mut(size), m.par_chunks_mut(size))
                .into_par_iter()
                .for_each(|(w, g, m)| {
                    for (g, m) in g.iter_mut().zip(m) {
                        *m = *m * momentum + *g * gradient_weight;
                        *g = *g * gradient_weight + *m * momentum;
                    }
                    orthogonalise(backend, g, rows, cols);
                    w.iter_mut().zip(g).for_each(|(w, g)| *w = *w * keep - rate * std::mem::take(g));
                });
            Ok(())
        };
        write(weight, |w| write(&gradient, |g| write(mean, |m| fused(w, g, m))))?;
        param.publish()
    }
}
