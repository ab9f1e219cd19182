//! The ops that treat each row or number alone: norms, activations and RoPE.

use candle_core::{DType, Result, Tensor};

use super::driver::{Grid, PACK, Source, arguments};
use super::gpu::Gpu;
use crate::ops::{Activation, Gelu, Norm, Param, Tape, Value};

/// The kernels' `kind` and `cap`.
fn kind(activation: Activation) -> (usize, f32) {
    match activation {
        Activation::Silu => (0, 0.0),
        Activation::Sigmoid => (1, 0.0),
        Activation::Gelu(Gelu::Erf) => (2, 0.0),
        Activation::Gelu(Gelu::Tanh) => (3, 0.0),
        Activation::SoftCap(cap) => (4, cap),
    }
}

/// The threads per row of a norm, and the grid.
fn norm_team(rows: usize, width: usize) -> (usize, Grid) {
    let packs = width.div_ceil(PACK);
    if packs <= 64 {
        let threads = packs.next_power_of_two().min(32);
        return (threads, Grid::threads(rows * threads));
    }
    let threads = packs.div_ceil(2).next_multiple_of(32).min(512);
    (threads, Grid { threads, ..Grid::blocks(rows) })
}

impl Gpu {
    pub fn norm(&self, tape: &Tape, x: &Value, norm: &Norm) -> Result<Value> {
        let input = self.operand(&x.tensor)?;
        let gain = norm.weight.as_ref().map(Param::stored);
        let width = norm.size;
        let rows = input.elem_count() / width;
        let (team, grid) = norm_team(rows, width);
        let out = self.like(&input)?;
        let statistics = self.empty((rows, 2), DType::F32)?;
        let bias = norm.bias.as_ref().map(Param::stored);
        let arguments = arguments![
            &input,
            gain,
            bias,
            &out,
            &statistics,
            rows,
            width,
            norm.eps,
            norm.layer_norm,
            norm.offset,
            team
        ];
        self.launch(Source::Norm, "norm_forward", grid, arguments)?;
        let gpu = self.clone();
        let Norm { weight, offset, bias, layer_norm, .. } = norm.clone();
        tape.record(&[x], &Vec::from_iter(norm.params()), out, move |grad| {
            let grad = gpu.operand(&grad)?;
            let d_x = gpu.like(&input)?;
            let gain = weight.as_ref().map(Param::stored);
            let arguments =
                arguments![&input, gain, &grad, &statistics, &d_x, rows, width, layer_norm, offset, team];
            gpu.launch(Source::Norm, "norm_backward", grid, arguments)?;
            if let Some(weight) = weight.filter(Param::trains) {
                gpu.sum_down(&weight.gradient()?, rows, |parts, unit| {
                    let arguments = arguments![&input, &grad, &statistics, parts, unit, rows, width];
                    gpu.launch(
                        Source::Norm,
                        "norm_gain_backward",
                        Grid::columns(parts.dim(0)?, width),
                        arguments,
                    )
                })?;
            }
            if let Some(bias) = bias.filter(Param::trains) {
                gpu.add_columns(&bias.gradient()?, &grad.reshape((rows, width))?)?;
            }
            Ok(vec![Some(d_x)])
        })
    }

    /// It keeps the input's type, since logits are f32 in every precision.
    pub fn activate(&self, tape: &Tape, x: &Value, activation: Activation) -> Result<Value> {
        let gpu = self.of(x.tensor.dtype());
        let input = gpu.operand(&x.tensor)?;
        let count = x.tensor.elem_count();
        let (kind, cap) = kind(activation);
        let run = move |grad: Option<Tensor>| {
            let grad = grad.map(|grad| gpu.operand(&grad)).transpose()?;
            let out = gpu.like(&input)?;
            let arguments = arguments![&input, &grad, &out, count, kind, cap];
            gpu.launch(Source::Activation, "activate", Grid::packs(1, count), arguments)?;
            Result::Ok(out)
        };
        tape.record(&[x], &[], run(None)?, move |grad| Ok(vec![Some(run(Some(grad))?)]))
    }

    pub fn glu(&self, tape: &Tape, inputs: [&Value; 2], activation: Activation) -> Result<Value> {
        let gpu = self.clone();
        let gate = self.operand(&inputs[0].tensor)?;
        let up = self.operand(&inputs[1].tensor)?;
        let out = self.like(&gate)?;
        let count = gate.elem_count();
        let (kind, cap) = kind(activation);
        self.launch(
            Source::Activation,
            "glu",
            Grid::packs(1, count),
            arguments![&gate, &up, &out, count, kind, cap],
        )?;
        tape.record(&inputs, &[], out, move |grad| {
            let grad = gpu.operand(&grad)?;
            let d_gate = gpu.like(&gate)?;
            let d_up = gpu.like(&gate)?;
            let arguments = arguments![&gate, &up, &grad, &d_gate, &d_up, count, kind, cap];
            gpu.launch(Source::Activation, "glu_backward", Grid::packs(1, count), arguments)?;
            Ok(vec![Some(d_gate), Some(d_up)])
        })
    }

    pub fn scale(&self, x: &Tensor, factor: f32, by: Option<&Param>) -> Result<Tensor> {
        let x = self.operand(x)?;
        let (out, count) = (self.like(&x)?, x.elem_count());
        let arguments = arguments![&x, by.map(Param::stored), &out, count, factor];
        self.launch(Source::Activation, "scale", Grid::packs(1, count), arguments).map(|()| out)
    }

    /// The cosines and the sines.
    pub fn angles(&self, positions: &[u32], frequencies: &[f32], amplitude: f32) -> Result<[Tensor; 2]> {
        let rows = positions.len();
        let half = frequencies.len();
        let positions = self.list(positions)?;
        let frequencies = self.list(frequencies)?;
        let [cos, sin] = [self.empty((rows, half), DType::F32)?, self.empty((rows, half), DType::F32)?];
        let arguments = arguments![&positions, &frequencies, &cos, &sin, rows, half, amplitude];
        self.launch(Source::Rope, "rope_angles", Grid::packs(rows, half), arguments)?;
        Ok([cos, sin])
    }

    pub fn rotate(&self, x: &Tensor, [cos, sin]: [&Tensor; 2], dim: usize, direction: f32) -> Result<Tensor> {
        let x = self.operand(x)?;
        let (rows, half) = cos.dims2()?;
        let out = if 2 * half < dim { x.force_contiguous()? } else { self.like(&x)? };
        let heads = x.dim(1)? / dim;
        let arguments = arguments![&x, cos, sin, &out, rows, heads, dim, half, direction];
        self.launch(Source::Rope, "rope_rotate", Grid::packs(rows * heads, half), arguments)?;
        Ok(out)
    }
}
