//! Causal linear attention at several levels, from a carried state.
//!
//! With ψ(u) = exp(min(u, 0)) + max(u, 0), a level reads q̃ = ψ(q + offset) and k̃ = ψ(k + offset). Its
//! state is `[dim, dim + 1]`: the sum of k̃·vᵀ, and in the last column the sum of k̃.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};

use super::cpu::linear_attention::Chunk;
use super::cpu::{self, read};
use super::{Tape, Value};

/// A denominator of at most this size gives zero.
pub(super) const SMALLEST_SUM: f32 = 1e-10;

#[derive(Clone)]
pub struct Levels {
    pub offsets: Arc<[f32]>,
    /// The rows of each sequence.
    pub spans: Arc<[Range<usize>]>,
    /// Before those rows, as `[sequences, heads, levels, dim, dim + 1]`. No gradient reaches it.
    pub state: Tensor,
}

impl Levels {
    /// The output, and the state after it.
    fn reference(&self, [q, k, v, mix]: [&Tensor; 4]) -> Result<[Tensor; 2]> {
        let (_, heads, _, dim, _) = self.state.dims5()?;
        let offsets = Tensor::new(&*self.offsets, q.device())?.reshape((1, (), 1, 1))?;
        let (mut outputs, mut states) = (Vec::new(), Vec::new());
        for (sequence, span) in self.spans.iter().enumerate() {
            let by_head = |x: &Tensor| {
                x.narrow(0, span.start, span.len())?.reshape(((), heads, 1, dim))?.permute((1, 2, 0, 3))
            };
            let lifted = |x: &Tensor| {
                let u = by_head(x)?.broadcast_add(&offsets)?;
                let positive = u.gt(0f32)?;
                positive.where_cond(&(&u + 1.0)?, &positive.where_cond(&u.zeros_like()?, &u)?.exp()?)
            };
            let (q, k, state) = (lifted(q)?, lifted(k)?, self.state.get(sequence)?);
            let v = by_head(v)?.broadcast_as(q.shape())?;
            let v = Tensor::cat(&[&v, &v.narrow(3, 0, 1)?.ones_like()?], 3)?.contiguous()?;
            let past = Tensor::tril2(span.len(), DType::F32, q.device())?;
            let sums = (q.matmul(&k.t()?)?.broadcast_mul(&past)?.matmul(&v)? + q.matmul(&state)?)?;
            let total = sums.narrow(3, dim, 1)?;
            let counted = total.gt(SMALLEST_SUM)?;
            let scale = (counted.to_dtype(DType::F32)? / counted.where_cond(&total, &total.ones_like()?)?)?;
            let mixed = sums.narrow(3, 0, dim)?.broadcast_mul(&scale)?.broadcast_mul(&mix.reshape((
                1,
                (),
                1,
                1,
            ))?)?;
            outputs.push(mixed.sum(1)?.transpose(0, 1)?.flatten_from(1)?);
            states.push((state + k.t()?.matmul(&v)?)?.detach());
        }
        Ok([Tensor::cat(&outputs, 0)?, Tensor::stack(&states, 0)?])
    }

    fn on_cpu<R>(&self, [q, k, v, mix]: &[Tensor; 4], run: impl FnOnce(Chunk) -> R) -> Result<R> {
        let (_, heads, _, dim, _) = self.state.dims5()?;
        let (q, k, v, mix, state) = (read(q)?, read(k)?, read(v)?, read(mix)?, read(&self.state)?);
        Ok(run(Chunk {
            inputs: [&q, &k, &v],
            mix: &mix,
            state: &state,
            offsets: &self.offsets,
            spans: &self.spans,
            heads,
            dim,
        }))
    }
}

impl Tape {
    /// The levels' outputs, weighted by the row `mix`; and the state after the rows.
    pub fn linear_attention(
        &self,
        [q, k, v]: [&Value; 3],
        mix: &Value,
        levels: &Levels,
    ) -> Result<(Value, Tensor)> {
        let (inputs, (sequences, heads, count, dim, _)) = ([q, k, v, mix], levels.state.dims5()?);
        let (rows, width) = (levels.spans.last().map_or(0, |span| span.end), heads * dim);
        if [q, k, v].iter().any(|x| x.tensor.dims() != [rows, width])
            || [levels.spans.len(), levels.offsets.len(), mix.tensor.elem_count()]
                != [sequences, count, count]
        {
            bail!("linear_attention: the state {:?} does not fit {inputs:?}", levels.state);
        }
        if !self.backend.fast() {
            let mut state = levels.state.clone();
            let output = self.plain(&inputs, &[], |t| {
                let output;
                [output, state] = levels.reference([&t[0], &t[1], &t[2], &t[3]])?;
                Ok(output)
            })?;
            return Ok((output, state));
        }
        let (saved, levels) = (inputs.map(Value::detach), levels.clone());
        let (output, state) = levels.on_cpu(&saved, |chunk| chunk.forward())?;
        let state = Tensor::from_vec(state, levels.state.shape(), levels.state.device())?;
        let output = self.record(&inputs, &[], cpu::tensor(output, rows, width)?, move |grad| {
            let grad = read::<f32>(&grad)?;
            let (d_inputs, d_mix) = levels.on_cpu(&saved, |chunk| chunk.backward(&grad))?;
            let d_inputs = d_inputs.into_iter().map(|data| cpu::tensor(data, rows, width));
            d_inputs.chain([cpu::tensor(d_mix, 1, count)]).map(|grad| grad.map(Some)).collect()
        })?;
        Ok((output, state))
    }
}
