//! Linear layers by cuBLAS. Weights' gradients are summed in f32, in place.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::gpu::Gpu;
use crate::ops::{Linear, Param, Tape, Value};

/// A layer, or one of a stack of them, with the rows that it takes.
struct Part {
    layer: Linear,
    index: usize,
    rows: Range<usize>,
}

/// A weight or its gradient as `[matrices, ., .]`, in the stored order.
pub(super) fn matrices(weight: &Param, tensor: &Tensor) -> Result<Tensor> {
    let shape = &weight.spec().shape;
    tensor.reshape(((), shape[shape.len() - 2], shape[shape.len() - 1]))
}

impl Part {
    fn matrix(&self, whole: &Tensor) -> Result<Tensor> {
        matrices(&self.layer.weight, whole)?.get(self.index)
    }

    fn weight(&self, gpu: &Gpu) -> Result<Tensor> {
        gpu.out_in(&self.layer.weight, None)?.get(self.index)
    }

    fn vector(&self, whole: &Tensor) -> Result<Tensor> {
        whole.reshape(((), self.layer.weight.spec().outs_and_ins().0))?.get(self.index)
    }

    fn own(&self, all: &Tensor) -> Result<Tensor> {
        all.narrow(0, self.rows.start, self.rows.len())
    }

    fn forward(&self, gpu: &Gpu, x: &Tensor, residual: Option<&Tensor>, out: &Tensor) -> Result<()> {
        let bias = self.layer.bias.as_ref().map(|bias| self.vector(bias.stored())).transpose()?;
        let out = self.own(out)?;
        let add = bias.is_some() || residual.is_some();
        if add {
            gpu.add_rows(&out, [residual, None], bias.as_ref(), None)?;
        }
        gpu.matmul_into(&out, &self.own(x)?, &self.weight(gpu)?.t()?, add)
    }

    /// Adds to the trained parameters' gradients, and writes `d_x` or with `add` adds to it.
    fn backward(
        &self,
        gpu: &Gpu,
        x: Option<&Tensor>,
        grad: &Tensor,
        d_x: Option<&Tensor>,
        add: bool,
    ) -> Result<()> {
        let Linear { weight, bias, .. } = &self.layer;
        let grad = self.own(&gpu.operand(grad)?)?;
        if let Some(d_x) = d_x {
            gpu.matmul_into(&self.own(d_x)?, &grad, &self.weight(gpu)?, add)?;
        }
        if let Some(x) = x.filter(|_| weight.trains()) {
            gpu.weight_gradient(weight, &self.matrix(&weight.gradient()?)?, [&self.own(x)?, &grad], true)?;
        }
        if let Some(bias) = bias.as_ref().filter(|bias| bias.trains()) {
            gpu.add_columns(&self.vector(&bias.gradient()?)?, &grad)?;
        }
        Ok(())
    }
}

impl Gpu {
    /// A weight's matrices as `[matrices, out, in]`; with `owners`, a copy of each of those.
    pub(super) fn out_in(&self, weight: &Param, owners: Option<&Tensor>) -> Result<Tensor> {
        let shape = &weight.spec().shape;
        let stored = self.weights(weight, owners, shape[shape.len() - 2])?;
        if weight.spec().inputs_first { stored.t() } else { Ok(stored) }
    }

    pub(super) fn weight_gradient(
        &self,
        weight: &Param,
        out: &Tensor,
        [x, grad]: [&Tensor; 2],
        add: bool,
    ) -> Result<()> {
        let (left, right) = if weight.spec().inputs_first { (x, grad) } else { (grad, x) };
        self.matmul_into(out, &left.t()?, right, add)
    }

    pub fn project(
        &self,
        tape: &Tape,
        x: &Value,
        layers: &[&Linear],
        residual: Option<&Value>,
    ) -> Result<Vec<Value>> {
        let input = self.operand(&x.tensor)?;
        let rows = x.tensor.dim(0)?;
        let parts = layers.iter().map(|&layer| vec![Part { layer: layer.clone(), index: 0, rows: 0..rows }]);
        self.record_parts(tape, x, input, residual, parts.collect())
    }

    /// `spans` has the rows of each matrix that gets some.
    pub fn grouped(
        &self,
        tape: &Tape,
        x: &Value,
        stack: &Linear,
        spans: impl Iterator<Item = (usize, Range<usize>)>,
    ) -> Result<Value> {
        let parts = spans.map(|(index, rows)| Part { layer: stack.clone(), index, rows }).collect();
        Ok(self.record_parts(tape, x, self.operand(&x.tensor)?, None, vec![parts])?.remove(0))
    }

    /// Each output is made of parts that share out the rows.
    fn record_parts(
        &self,
        tape: &Tape,
        x: &Value,
        input: Tensor,
        residual: Option<&Value>,
        outputs: Vec<Vec<Part>>,
    ) -> Result<Vec<Value>> {
        let shape = input.dims2()?;
        let start = residual.map(|residual| self.cast(&residual.tensor, tape.backend.dtype())).transpose()?;
        let results = outputs.iter().map(|parts| {
            let out =
                self.empty((shape.0, parts[0].layer.weight.spec().outs_and_ins().0), tape.backend.dtype())?;
            parts.iter().try_for_each(|part| part.forward(self, &input, start.as_ref(), &out)).map(|()| out)
        });
        let results = results.collect::<Result<_>>()?;
        let params = Vec::from_iter(outputs.iter().flat_map(|parts| parts[0].layer.params()).cloned());
        let gpu = self.clone();
        let tracked = x.is_tracked();
        let saved = outputs.iter().any(|parts| parts[0].layer.weight.trains()).then_some(input);
        let inputs = Vec::from_iter([x].into_iter().chain(residual));
        tape.record_many(&inputs, &Vec::from_iter(&params), results, move |grads| {
            let d_x = tracked.then(|| gpu.empty(shape, gpu.real)).transpose()?;
            for (index, (parts, grad)) in outputs.iter().zip(&grads).enumerate() {
                parts.iter().try_for_each(|part| {
                    part.backward(&gpu, saved.as_ref(), grad, d_x.as_ref(), index > 0)
                })?;
            }
            Ok(vec![d_x, grads.into_iter().next()])
        })
    }
}
