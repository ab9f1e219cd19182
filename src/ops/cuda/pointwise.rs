//! The ops that treat each row or number alone: norms, activations and RoPE.

use candle_core::{DType, Result, Tensor};

use super::driver::{Grid, Source, arguments};
use super::gpu::Gpu;
use crate::ops::{Gelu, Norm, Param, Tape, Value};

impl Gpu {
    pub fn norm(&self, tape: &Tape, x: &Value, norm: &Norm) -> Result<Value> {
        let input = self.operand(&x.tensor)?;
        let gain = norm.weight.stored();
        let rows = input.elem_count() / gain.elem_count();
        let width = gain.elem_count();
        let out = self.like(&input)?;
        let statistics = self.empty((rows, 2), DType::F32)?;
        let bias = norm.bias.as_ref().map(Param::stored);
        let arguments =
            arguments![&input, gain, bias, &out, &statistics, rows, width, norm.eps, norm.layer_norm];
        self.launch(Source::Norm, "norm_forward", Grid::warps(rows), arguments)?;
        let gpu = self.clone();
        let Norm { weight, bias, layer_norm, .. } = norm.clone();
        tape.record(&[x], &Vec::from_iter(norm.params()), out, move |grad| {
            let grad = gpu.operand(&grad)?;
            let d_x = gpu.like(&input)?;
            let arguments =
                arguments![&input, weight.stored(), &grad, &statistics, &d_x, rows, width, layer_norm];
            gpu.launch(Source::Norm, "norm_backward", Grid::warps(rows), arguments)?;
            if weight.trains() {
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

    pub fn gelu(&self, tape: &Tape, x: &Value, form: Gelu) -> Result<Value> {
        let gpu = self.clone();
        let input = self.operand(&x.tensor)?;
        let count = x.tensor.elem_count();
        let run = move |grad: Option<Tensor>| {
            let grad = grad.map(|grad| gpu.operand(&grad)).transpose()?;
            let out = gpu.like(&input)?;
            let arguments = arguments![&input, &grad, &out, count, form == Gelu::Tanh];
            gpu.launch(Source::Activation, "gelu", Grid::packs(1, count), arguments)?;
            Result::Ok(out)
        };
        tape.record(&[x], &[], run(None)?, move |grad| Ok(vec![Some(run(Some(grad))?)]))
    }

    pub fn swiglu(&self, tape: &Tape, inputs: [&Value; 2]) -> Result<Value> {
        let gpu = self.clone();
        let gate = self.operand(&inputs[0].tensor)?;
        let up = self.operand(&inputs[1].tensor)?;
        let out = self.like(&gate)?;
        let count = gate.elem_count();
        self.launch(
            Source::Activation,
            "swiglu",
            Grid::packs(1, count),
            arguments![&gate, &up, &out, count],
        )?;
        tape.record(&inputs, &[], out, move |grad| {
            let grad = gpu.operand(&grad)?;
            let d_gate = gpu.like(&gate)?;
            let d_up = gpu.like(&gate)?;
            let arguments = arguments![&gate, &up, &grad, &d_gate, &d_up, count];
            gpu.launch(Source::Activation, "swiglu_backward", Grid::packs(1, count), arguments)?;
            Ok(vec![Some(d_gate), Some(d_up)])
        })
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

    pub fn rotate(&self, x: &Tensor, [cos, sin]: [&Tensor; 2], direction: f32) -> Result<Tensor> {
        let x = self.operand(x)?;
        let (rows, half) = cos.dims2()?;
        let out = self.like(&x)?;
        let heads = x.dim(1)? / (2 * half);
        let arguments = arguments![&x, cos, sin, &out, rows, heads, half, direction];
        self.launch(Source::Rope, "rope_rotate", Grid::packs(rows * heads, half), arguments)?;
        Ok(out)
    }
}
