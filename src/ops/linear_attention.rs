//! Causal linear attention at several levels, starting from a recurrent state.
//!
//! With ψ(u) = exp(min(u, 0)) + max(u, 0), a level reads q̃ = ψ(q + offset) and k̃ = ψ(k + offset). Its
//! state is `[dim, dim + 1]`: the sum of k̃·vᵀ, and in the last column the sum of k̃.

use candle_core::{Result, Tensor, bail};

use super::cpu::linear_attention::Chunk;
use super::cpu::{self, read};
use super::{Levels, Tape, Value, reference};

impl Levels {
    fn on_cpu<R>(&self, [q, k, v, mix]: &[Tensor; 4], run: impl FnOnce(Chunk) -> R) -> Result<R> {
        let (_, heads, _, dim, _) = self.state.dims5()?;
        let q = read(q)?;
        let k = read(k)?;
        let v = read(v)?;
        let mix = read(mix)?;
        let state = read(&self.state)?;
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
    /// Returns the sum of the levels' outputs, weighted by the softmax of `level_logits`, and the new state.
    pub fn linear_attention(
        &self,
        [q, k, v]: [&Value; 3],
        level_logits: &Value,
        levels: &Levels,
    ) -> Result<(Value, Tensor)> {
        let inputs = [q, k, v, level_logits];
        let (sequences, heads, count, dim, _) = levels.state.dims5()?;
        let rows = levels.spans.last().map_or(0, |span| span.end);
        let width = heads * dim;
        if [q, k, v].iter().any(|x| x.tensor.dims() != [rows, width])
            || [levels.spans.len(), levels.offsets.len(), level_logits.tensor.elem_count()]
                != [sequences, count, count]
        {
            bail!("linear_attention: the state {:?} does not fit {inputs:?}", levels.state);
        }
        if levels.spans.iter().map(|span| span.len()).sum::<usize>() != rows
            || !levels.spans.is_sorted_by(|a, b| a.end == b.start)
        {
            bail!("linear_attention: the spans {:?} must follow each other from row 0", levels.spans);
        }
        if let Some(gpu) = &self.backend.gpu {
            return gpu.linear_attention(self, inputs, levels);
        }
        let mix = self.plain(&[level_logits], &[], |t| candle_nn::ops::softmax(&t[0], 1))?;
        let inputs = [q, k, v, &mix];
        if !self.backend.fast() {
            let mut state = levels.state.clone();
            let output = self.plain(&inputs, &[], |t| {
                let output;
                [output, state] = reference::linear_attention::forward(levels, [&t[0], &t[1], &t[2], &t[3]])?;
                Ok(output)
            })?;
            return Ok((output, state));
        }
        let saved = inputs.map(Value::detach);
        let levels = levels.clone();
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
