//! Attention with a dense mask.

use candle_core::{D, Result, Tensor};

use crate::ops::{Heads, Segment};

/// `pairs` holds each segment's keys and then its values.
pub fn forward(queries: &Tensor, pairs: &[Tensor], segments: &[Segment], heads: Heads) -> Result<Tensor> {
    let by_head = |x: &Tensor, repeats: usize| {
        let rows = x.dim(0)?;
        x.reshape((rows, (), 1, heads.dim))?
            .repeat((1, 1, repeats, 1))?
            .flatten(1, 2)?
            .transpose(0, 1)?
            .contiguous()
    };
    let joined = |first: usize| Tensor::cat(&pairs[first..].iter().step_by(2).collect::<Vec<_>>(), 0);
    let keys = by_head(&joined(0)?, heads.group())?;
    let values = by_head(&joined(1)?, heads.group())?;
    let mut mask = Vec::new();
    for query in 0..queries.dim(0)? {
        for segment in segments {
            let keys = 0..segment.keys.tensor.dim(0)? as u32;
            mask.extend(keys.map(|key| f32::from(segment.bounds[query].contains(&key))));
        }
    }
    let mask = Tensor::from_vec(mask, (queries.dim(0)?, ()), queries.device())?;
    let scores = (by_head(queries, 1)?.matmul(&keys.t()?)? * f64::from(heads.scale()))?;
    let scores = scores.broadcast_add(&mask.affine(1e30, -1e30)?)?;
    let weights = candle_nn::ops::softmax(&scores, D::Minus1)?.broadcast_mul(&mask)?;
    weights.matmul(&values)?.transpose(0, 1)?.flatten_from(1)
}
