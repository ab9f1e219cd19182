//! Linear attention. `kernels/linear_attention.cu` explains the arguments.

use candle_core::{DType, Result, Tensor};

use super::driver::{Argument, Grid, LINE_LANES, Source, arguments};
use super::gpu::Gpu;
use crate::ops::{Levels, Tape, Value};

/// Where a scan starts, and which way it goes.
#[derive(Clone, Copy, PartialEq)]
enum Sweep {
    FromState,
    FromTransposedState,
    Reverse,
}

struct Attention {
    gpu: Gpu,
    /// The queries, keys and values.
    inputs: [Tensor; 3],
    level_logits: Tensor,
    offsets: Tensor,
    starts: Tensor,
    state: Tensor,
    /// The rows times the heads.
    count: usize,
    levels: usize,
    dim: usize,
}

impl Attention {
    /// The values' lines are one longer than a head.
    fn source(&self) -> Source {
        Source::LinearAttention { held: (self.dim + 1).div_ceil(LINE_LANES) }
    }

    fn launch(&self, name: &'static str, grid: Grid, tensors: &[&Tensor]) -> Result<()> {
        let sizes = [self.count, self.levels, self.dim].map(Argument::from);
        let all = Vec::from_iter(tensors.iter().copied().map(Argument::from).chain(sizes));
        self.gpu.launch(self.source(), name, grid, &all)
    }

    fn lines(&self, width: usize) -> Result<Tensor> {
        self.gpu.empty((self.count * self.levels, width), DType::F32)
    }

    /// Each level's queries, keys and values. They are made again in the backward pass, rather than kept.
    fn features(&self) -> Result<[Tensor; 3]> {
        let [queries, keys, values] = &self.inputs;
        let [q, k, v] = [self.lines(self.dim)?, self.lines(self.dim)?, self.lines(self.dim + 1)?];
        self.launch(
            "level_features",
            Grid::threads(v.elem_count()),
            &[queries, keys, values, &self.offsets, &q, &k, &v],
        )?;
        Ok([q, k, v])
    }

    fn scan(&self, [a, b, c]: [&Tensor; 3], sweep: Sweep, after: Option<&Tensor>) -> Result<Tensor> {
        let (sequences, heads, ..) = self.state.dims5()?;
        let lines = heads * self.levels;
        let inner = a.dim(1)?;
        let width = c.dim(1)?;
        let out = self.lines(width)?;
        let before = (sweep != Sweep::Reverse).then_some(&self.state);
        let tensors = arguments![a, b, c, &self.starts, before, after, &out];
        let rest =
            arguments![lines, inner, width, sweep == Sweep::FromTransposedState, sweep == Sweep::Reverse];
        let grid = Grid::lines(sequences * lines, width);
        self.gpu.launch(self.source(), "linear_scan", grid, &[&tensors[..], rest].concat())?;
        Ok(out)
    }

    fn forward(&self) -> Result<(Tensor, Tensor)> {
        let after = self.gpu.like(&self.state)?;
        let sums = self.scan(self.features()?.each_ref(), Sweep::FromState, Some(&after))?;
        let out = self.gpu.like(&self.inputs[0])?;
        self.launch("mix_levels", Grid::threads(out.elem_count()), &[&sums, &self.level_logits, &out])?;
        Ok((out, after))
    }

    fn backward(&self, grad: &Tensor) -> Result<Vec<Option<Tensor>>> {
        let gpu = &self.gpu;
        let grad = gpu.operand(grad)?;
        let [q, k, v] = &self.features()?;
        let d_sums = self.lines(self.dim + 1)?;
        let shares = gpu.empty((self.count, self.levels), DType::F32)?;
        let sums = self.scan([q, k, v], Sweep::FromState, None)?;
        self.launch(
            "mix_levels_backward",
            Grid::warps(self.count),
            &[&sums, &self.level_logits, &grad, &d_sums, &shares],
        )?;
        drop(sums);
        let d_logits = gpu.zeros((1, self.levels), DType::F32)?;
        gpu.add_columns(&d_logits, &shares)?;
        let d_q = self.scan([&d_sums, v, k], Sweep::FromTransposedState, None)?;
        let d_k = self.scan([v, &d_sums, q], Sweep::Reverse, None)?;
        let d_v = self.scan([k, q, &d_sums], Sweep::Reverse, None)?;
        let [d_queries, d_keys, d_values] = [gpu.like(&grad)?, gpu.like(&grad)?, gpu.like(&grad)?];
        let tensors = [q, k, &d_q, &d_k, &d_v, &d_queries, &d_keys, &d_values];
        self.launch("level_features_backward", Grid::threads(grad.elem_count()), &tensors)?;
        Ok([d_queries, d_keys, d_values, d_logits].map(Some).into())
    }
}

impl Gpu {
    /// The output, and the state after it.
    pub fn linear_attention(
        &self,
        tape: &Tape,
        inputs: [&Value; 4],
        Levels { offsets, spans, state }: &Levels,
    ) -> Result<(Value, Tensor)> {
        let (_, heads, levels, dim, _) = state.dims5()?;
        let [queries, keys, values, level_logits] = inputs.map(|input| self.operand(&input.tensor));
        let starts = [0].into_iter().chain(spans.iter().map(|span| span.end as u32));
        let attention = Attention {
            gpu: self.clone(),
            inputs: [queries?, keys?, values?],
            level_logits: level_logits?,
            offsets: self.list(offsets)?,
            starts: self.list(&Vec::from_iter(starts))?,
            state: state.contiguous()?,
            count: inputs[0].tensor.dim(0)? * heads,
            levels,
            dim,
        };
        let (output, after) = attention.forward()?;
        Ok((tape.record(&inputs, &[], output, move |grad| attention.backward(&grad))?, after))
    }
}
