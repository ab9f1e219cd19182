//! Linear layers, norms, activations, RoPE and indexing.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::ops::{Gelu, Norm, ParamSpec};

/// The constants of GELU's tanh approximation.
pub const SQRT_2_OVER_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
pub const CUBIC: f64 = 0.044715;

pub fn linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    residual: Option<&Tensor>,
) -> Result<Tensor> {
    let mut y = x.matmul(&weight.t()?)?;
    if let Some(bias) = bias {
        y = y.broadcast_add(bias)?;
    }
    if let Some(residual) = residual {
        y = y.broadcast_add(residual)?;
    }
    Ok(y)
}

/// A linear layer for each group of rows. `spans` has the index of each group's matrix in the stack, and its rows.
pub fn grouped(
    x: &Tensor,
    spec: &ParamSpec,
    weights: &Tensor,
    biases: Option<&Tensor>,
    spans: impl Iterator<Item = (usize, Range<usize>)>,
) -> Result<Tensor> {
    let (outs, ins) = spec.outs_and_ins();
    let each = spans.map(|(group, rows)| {
        let weight = if spec.inputs_first {
            weights.reshape(((), ins, outs))?.get(group)?.t()?
        } else {
            weights.reshape(((), outs, ins))?.get(group)?
        };
        let bias = biases.map(|biases| biases.reshape(((), outs))?.get(group)).transpose()?;
        linear(&x.narrow(0, rows.start, rows.len())?, &weight, bias.as_ref(), None)
    });
    Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0)
}

/// `weight` and `bias` stand in for the norm's own, so that autograd can follow them.
pub fn norm(norm: &Norm, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let mut rows = x.reshape(((), weight.dim(0)?))?;
    if norm.layer_norm {
        rows = rows.broadcast_sub(&rows.mean_keepdim(1)?)?;
    }
    let mut y = candle_nn::ops::rms_norm_slow(&rows, weight, norm.eps)?;
    if let Some(bias) = bias {
        y = y.broadcast_add(bias)?;
    }
    y.reshape(x.shape())
}

pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    gate.silu()? * up
}

pub fn gelu(x: &Tensor, form: Gelu) -> Result<Tensor> {
    // Written out, since the derivatives of candle's own GELUs have short constants.
    let odd = match form {
        Gelu::Erf => (x * FRAC_1_SQRT_2)?.erf()?,
        Gelu::Tanh => ((x + (x.sqr()? * x)?.affine(CUBIC, 0.0)?)? * SQRT_2_OVER_PI)?.tanh()?,
    };
    x * odd.affine(0.5, 0.5)?
}

/// `cos` and `sin` are `[rows, head_dim / 2]`.
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (rows, half) = cos.dims2()?;
    let heads = x.reshape((rows, (), 2 * half))?;
    let first = heads.narrow(2, 0, half)?;
    let second = heads.narrow(2, half, half)?;
    let cos = cos.unsqueeze(1)?;
    let sin = sin.unsqueeze(1)?;
    let rotated = [
        (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?,
        (second.broadcast_mul(&cos)? + first.broadcast_mul(&sin)?)?,
    ];
    Tensor::cat(&rotated, 2)?.reshape(x.shape())
}

/// The rows (`axis` 0) or the columns (1) at `indices`.
pub fn select(x: &Tensor, indices: &[u32], axis: usize) -> Result<Tensor> {
    x.index_select(&Tensor::new(indices, x.device())?, axis)
}

/// For `weights` of `[rows, k]`, row t is `Σ weights[t, j] · x[sources[t·k + j]]`.
pub fn mix_rows(x: &Tensor, sources: &[u32], weights: &Tensor) -> Result<Tensor> {
    let (rows, k) = weights.dims2()?;
    select(x, sources, 0)?.reshape((rows, k, x.dim(1)?))?.broadcast_mul(&weights.unsqueeze(2)?)?.sum(1)
}
