//! Linear layers, norms, activations, RoPE, routing, convolution and indexing.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::ops::{Activation, Gelu, Norm, ParamSpec};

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

/// `params` stand in for the norm's own, so that autograd can follow them.
pub fn norm(norm: &Norm, x: &Tensor, params: &[Tensor]) -> Result<Tensor> {
    let mut rows = x.reshape(((), norm.size))?;
    if norm.layer_norm {
        rows = rows.broadcast_sub(&rows.mean_keepdim(1)?)?;
    }
    let weight = if norm.weight.is_some() {
        params[0].clone()
    } else {
        Tensor::zeros(norm.size, x.dtype(), x.device())?
    };
    let mut y = candle_nn::ops::rms_norm_slow(&rows, &(weight + f64::from(norm.offset))?, norm.eps)?;
    if norm.bias.is_some() {
        y = y.broadcast_add(&params[params.len() - 1])?;
    }
    y.reshape(x.shape())
}

pub fn sigmoid(x: &Tensor) -> Result<Tensor> {
    (x * 0.5)?.tanh()?.affine(0.5, 0.5)
}

pub fn activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    // Written out, since the derivatives of candle's own GELUs use constants with too few digits.
    let odd = match activation {
        Activation::Silu => return x.silu(),
        Activation::Sigmoid => return sigmoid(x),
        Activation::SoftCap(cap) => return (x / f64::from(cap))?.tanh()? * f64::from(cap),
        Activation::Gelu(Gelu::Erf) => (x * FRAC_1_SQRT_2)?.erf()?,
        Activation::Gelu(Gelu::Tanh) => {
            ((x + (x.sqr()? * x)?.affine(CUBIC, 0.0)?)? * SQRT_2_OVER_PI)?.tanh()?
        }
    };
    x * odd.affine(0.5, 0.5)?
}

/// `cos` and `sin` are `[rows, pairs]`, and rotate the first features of each head.
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor, head_dim: usize) -> Result<Tensor> {
    let (rows, half) = cos.dims2()?;
    let heads = x.reshape((rows, (), head_dim))?;
    let first = heads.narrow(2, 0, half)?;
    let second = heads.narrow(2, half, half)?;
    let cos = cos.unsqueeze(1)?;
    let sin = sin.unsqueeze(1)?;
    let mut parts = vec![
        (first.broadcast_mul(&cos)? - second.broadcast_mul(&sin)?)?,
        (second.broadcast_mul(&cos)? + first.broadcast_mul(&sin)?)?,
    ];
    if 2 * half < head_dim {
        parts.push(heads.narrow(2, 2 * half, head_dim - 2 * half)?);
    }
    Tensor::cat(&parts, 2)?.reshape(x.shape())
}

/// The softmax of each row's logits at its `choices`. With `renormalise`, it is over the choices only.
pub fn routing_weights(logits: &Tensor, choices: &Tensor, renormalise: bool) -> Result<Tensor> {
    if renormalise {
        return candle_nn::ops::softmax(&logits.gather(choices, 1)?, 1);
    }
    candle_nn::ops::softmax(logits, 1)?.gather(choices, 1)
}

/// `weight` is `[channels, 1, taps]`, and each row sees no more rows than it has `before` it in its sequence.
pub fn causal_conv(x: &Tensor, weight: &Tensor, before: &[u32]) -> Result<Tensor> {
    let taps = weight.dim(2)?;
    (0..taps as u32).try_fold(x.zeros_like()?, |sum, back| {
        let sources = Vec::from_iter((0..before.len() as u32).map(|row| row.saturating_sub(back)));
        let seen = Tensor::from_iter(before.iter().map(|&count| f32::from(count >= back)), x.device())?;
        let tap = weight.narrow(2, taps - 1 - back as usize, 1)?.flatten_all()?;
        sum + select(x, &sources, 0)?.broadcast_mul(&seen.unsqueeze(1)?)?.broadcast_mul(&tap)?
    })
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
