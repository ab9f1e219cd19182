//! Linear attention: all sequences, padded to whole blocks, in one batch of matmuls.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};

use super::gpu::Gpu;
use crate::ops::reference::linear_attention::{feature_map, normalise};
use crate::ops::{Levels, NONE, Tape, Value};

/// The rows of a block.
const BLOCK: usize = 64;

impl Gpu {
    /// The output, and the state after it.
    pub fn linear_attention(
        &self,
        tape: &Tape,
        [q, k, v, mix]: [&Value; 4],
        Levels { offsets, spans, state }: &Levels,
    ) -> Result<(Value, Tensor)> {
        let (sequences, heads, levels, dim, _) = state.dims5()?;
        let longest = spans.iter().map(Range::len).max().unwrap_or(1);
        let size = longest.min(BLOCK);
        let blocks = longest.div_ceil(BLOCK);
        let padded = |span: &Range<usize>| {
            span.clone().map(|row| row as u32).chain(std::iter::repeat(NONE)).take(blocks * size)
        };
        let sources = Vec::from_iter(spans.iter().flat_map(padded));
        // With 0 in the denominator's column too, a padding row adds nothing.
        let present =
            self.send(&Tensor::from_iter(sources.iter().map(|&row| f32::from(row != NONE)), &Device::Cpu)?)?;
        let offsets = self.send(&Tensor::new(&**offsets, &Device::Cpu)?)?.reshape(((), 1, 1))?;
        let [q, k, v] = [q, k, v].map(|x| self.select_rows(tape, x, &sources));
        let mut after = state.clone();
        let output = tape.plain(&[&q?, &k?, &v?, mix], &[], |t| {
            let by_head = |x: &Tensor, heads| {
                x.reshape((sequences, blocks * size, heads, 1, ()))?.permute((0, 2, 3, 1, 4))
            };
            let by_block = |x: Tensor| x.reshape((sequences * heads * levels * blocks, size, ()));
            let features = |x: &Tensor| by_block(feature_map(&by_head(x, heads)?.broadcast_add(&offsets)?)?);
            let spread = |x: Tensor, width| {
                by_block(x.broadcast_as((sequences, heads, levels, blocks * size, width))?)
            };
            let q = features(&t[0])?;
            let k = features(&t[1])?;
            let v =
                Tensor::cat(&[spread(by_head(&t[2], heads)?, dim)?, spread(by_head(&present, 1)?, 1)?], 2)?
                    .contiguous()?;
            let added = k.t()?.matmul(&v)?.reshape(((), blocks, dim * (dim + 1)))?;
            let triangle = |side| Tensor::tril2(side, DType::F32, q.device());
            let earlier = (triangle(blocks)? - Tensor::eye(blocks, DType::F32, q.device())?)?
                .broadcast_left(added.dim(0)?)?;
            let states = earlier.contiguous()?.matmul(&added)?.broadcast_add(&state.reshape((
                (),
                1,
                dim * (dim + 1),
            ))?)?;
            after = (state + added.detach().sum(1)?.reshape(state.shape())?)?;
            let within = q.matmul(&k.t()?)?.broadcast_mul(&triangle(size)?)?.matmul(&v)?;
            let sums = normalise(&(within + q.matmul(&states.reshape(((), dim, dim + 1))?)?)?)?;
            // With a weight for each row, the long sum of the weights' gradient has many blocks to share it.
            let mix = t[3]
                .reshape(((), 1, 1))?
                .broadcast_as((sequences, heads, levels, blocks * size, 1))?
                .contiguous()?;
            let mixed = sums.reshape((sequences, heads, levels, (), dim))?.broadcast_mul(&mix)?;
            mixed.sum(2)?.transpose(1, 2)?.reshape(((), heads * dim))
        })?;
        let kept =
            Vec::from_iter((0..).zip(&sources).filter(|(_, row)| **row != NONE).map(|(place, _)| place));
        Ok((self.select_rows(tape, &output, &kept)?, after))
    }
}
