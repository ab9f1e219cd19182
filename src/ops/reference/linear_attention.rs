//! Linear attention, in its quadratic form, with a matrix of scores for each sequence.

use candle_core::{D, DType, Result, Tensor};

use crate::ops::Levels;

/// A denominator of at most this size gives zero.
pub const SMALLEST_SUM: f32 = 1e-10;

/// The feature map ψ(u) = exp(min(u, 0)) + max(u, 0).
fn feature_map(u: &Tensor) -> Result<Tensor> {
    let positive = u.gt(0f32)?;
    positive.where_cond(&(u + 1.0)?, &positive.where_cond(&u.zeros_like()?, u)?.exp()?)
}

/// Divides by the last column.
fn normalise(sums: &Tensor) -> Result<Tensor> {
    let dim = sums.dim(D::Minus1)? - 1;
    let total = sums.narrow(D::Minus1, dim, 1)?;
    let counted = total.gt(SMALLEST_SUM)?;
    let scale = (counted.to_dtype(DType::F32)? / counted.where_cond(&total, &total.ones_like()?)?)?;
    sums.narrow(D::Minus1, 0, dim)?.broadcast_mul(&scale)
}

/// The output, and the state after it.
pub fn forward(levels: &Levels, [q, k, v, mix]: [&Tensor; 4]) -> Result<[Tensor; 2]> {
    let (_, heads, _, dim, _) = levels.state.dims5()?;
    let offsets = Tensor::new(&*levels.offsets, q.device())?.reshape((1, (), 1, 1))?;
    let mut outputs = Vec::new();
    let mut states = Vec::new();
    for (sequence, span) in levels.spans.iter().enumerate() {
        let by_head = |x: &Tensor| {
            x.narrow(0, span.start, span.len())?.reshape(((), heads, 1, dim))?.permute((1, 2, 0, 3))
        };
        let features = |x: &Tensor| feature_map(&by_head(x)?.broadcast_add(&offsets)?);
        let q = features(q)?;
        let k = features(k)?;
        let state = levels.state.get(sequence)?;
        let v = by_head(v)?.broadcast_as(q.shape())?;
        let v = Tensor::cat(&[&v, &v.narrow(3, 0, 1)?.ones_like()?], 3)?.contiguous()?;
        let past = Tensor::tril2(span.len(), DType::F32, q.device())?;
        let sums = (q.matmul(&k.t()?)?.broadcast_mul(&past)?.matmul(&v)? + q.matmul(&state)?)?;
        let mixed = normalise(&sums)?.broadcast_mul(&mix.reshape((1, (), 1, 1))?)?;
        outputs.push(mixed.sum(1)?.transpose(0, 1)?.flatten_from(1)?);
        states.push((state + k.t()?.matmul(&v)?)?.detach());
    }
    Ok([Tensor::cat(&outputs, 0)?, Tensor::stack(&states, 0)?])
}
