//! The updates of AdamW and Muon. Each changes its weight and state in place, and zeroes the gradient.

use candle_core::{Result, Tensor};

use crate::ops::{MuonStep, Param};

/// X ← a·X + (b·A + c·A²)·X with A = X·Xᵀ, from Keller Jordan's Muon.
pub const QUINTIC: [f64; 3] = [3.4445, -4.7750, 2.0315];
pub const ITERATIONS: usize = 5;
pub const SMALLEST_NORM: f64 = 1e-7;

/// `scale` clips the gradient. `rest1` and `rest2` are 1 − β, and `keep` is the weight decay factor. `rate` is the
/// learning rate with the first bias correction, and `correction` is the second.
pub fn adamw(
    param: &Param,
    [first, second]: [&Tensor; 2],
    scale: f64,
    [beta1, rest1, beta2, rest2, keep, rate, correction, eps]: [f64; 8],
) -> Result<()> {
    let gradient = param.gradient()?;
    let clipped = (&gradient * scale)?;
    first.slice_set(&((first * beta1)? + (&clipped * rest1)?)?, 0, 0)?;
    second.slice_set(&((second * beta2)? + (clipped.sqr()? * rest2)?)?, 0, 0)?;
    let step = ((first * rate)? / second.sqrt()?.affine(correction, eps)?)?;
    gradient.zero_set()?;
    param.set(&((param.master()? * keep)? - step)?)
}

/// The running mean becomes `momentum · mean + gradient_weight · gradient`.
pub fn muon(
    &MuonStep { param, mean, rate, keep, .. }: &MuonStep,
    momentum: f64,
    gradient_weight: f64,
) -> Result<()> {
    let weight = param.master()?;
    let gradient = param.gradient()?;
    let rows = weight.dim(weight.rank() - 2)?;
    let cols = weight.dim(weight.rank() - 1)?;
    mean.slice_set(&((mean * momentum)? + (&gradient * gradient_weight)?)?, 0, 0)?;
    let stack = ((&gradient * gradient_weight)? + (mean * momentum)?)?.reshape(((), rows, cols))?;
    let steps: Vec<Tensor> =
        (0..stack.dim(0)?).map(|index| orthogonalise(&stack.get(index)?)).collect::<Result<_>>()?;
    gradient.zero_set()?;
    param.set(&((weight * keep)? - (Tensor::stack(&steps, 0)?.reshape(weight.shape())? * rate)?)?)
}

fn orthogonalise(update: &Tensor) -> Result<Tensor> {
    let tall = update.dim(0)? > update.dim(1)?;
    let norm = update.sqr()?.sum_all()?.sqrt()?.maximum(SMALLEST_NORM)?;
    let mut x = if tall { update.t()? } else { update.clone() }.broadcast_div(&norm)?;
    let [a, b, c] = QUINTIC;
    for _ in 0..ITERATIONS {
        let gram = x.matmul(&x.t()?)?;
        x = ((&x * a)? + ((&gram * b)? + (gram.matmul(&gram)? * c)?)?.matmul(&x)?)?;
    }
    if tall { x.t() } else { Ok(x) }
}
