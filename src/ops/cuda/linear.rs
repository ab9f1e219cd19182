//! Linear layers by cuBLAS. Weights' gradients are summed in f32, in place.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::driver::{PACK, pitch};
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

/// The columns of padded rows, in the parts that matmuls take: the few after the last whole pack, and then the rest. So
/// nearly all the work has aligned sizes. The few come first, since a sum in bf16 is rounded after each part.
fn aligned_parts(matrix: &Tensor) -> Result<impl Iterator<Item = Range<usize>>> {
    let width = matrix.dim(1)?;
    let whole = if pitch(matrix)? > width { width - width % PACK } else { width };
    Ok([whole..width, 0..whole].into_iter().filter(|part| !part.is_empty()))
}

fn narrow(tensor: &Tensor, axis: usize, part: &Range<usize>) -> Result<Tensor> {
    tensor.narrow(axis, part.start, part.len())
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
        narrow(all, 0, &self.rows)
    }

    fn forward(&self, gpu: &Gpu, x: &Tensor, residual: Option<&Tensor>, out: &Tensor) -> Result<()> {
        let bias = self.layer.bias.as_ref().map(|bias| self.vector(bias.stored())).transpose()?;
        let out = self.own(out)?;
        let add = bias.is_some() || residual.is_some();
        if add {
            gpu.add_rows(&out, [residual, None], bias.as_ref(), None)?;
        }
        let weight = self.weight(gpu)?;
        aligned_parts(&out)?.try_for_each(|outs| {
            gpu.matmul_into(&narrow(&out, 1, &outs)?, &self.own(x)?, &narrow(&weight, 0, &outs)?.t()?, add)
        })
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
        let is_ready = grad.dtype() == gpu.real && pitch(grad).is_ok();
        let grad = self.own(&if is_ready { grad.clone() } else { gpu.operand(grad)? })?;
        if let Some(d_x) = d_x {
            let matrix = self.weight(gpu)?;
            for (index, outs) in aligned_parts(&grad)?.enumerate() {
                gpu.matmul_into(
                    &self.own(d_x)?,
                    &narrow(&grad, 1, &outs)?,
                    &narrow(&matrix, 0, &outs)?,
                    add || index > 0,
                )?;
            }
        }
        if let Some(x) = x.filter(|_| weight.trains()) {
            let total = self.matrix(&weight.gradient()?)?;
            for outs in aligned_parts(&grad)? {
                let total = narrow(&total, usize::from(weight.spec().inputs_first), &outs)?;
                gpu.weight_gradient(weight, &total, [&self.own(x)?, &narrow(&grad, 1, &outs)?], true)?;
            }
        }
        if let Some(bias) = bias.as_ref().filter(|bias| bias.trains()) {
            gpu.add_columns(&self.vector(&bias.gradient()?)?, &grad.contiguous()?)?;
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
            let Linear { weight, bias, .. } = &parts[0].layer;
            let outs = weight.spec().outs_and_ins().0;
            let is_head = tape.backend.exact && bias.is_none() && residual.is_none();
            let out = match is_head {
                true => self.padded(shape.0, outs, DType::F32)?,
                false => self.empty((shape.0, outs), tape.backend.dtype())?,
            };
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

#[cfg(test)]
#[test]
fn all_but_one_logit_of_gpt2_come_from_an_aligned_matmul() -> Result<()> {
    use super::driver::Gemm;

    let gpu = super::host::gpu(usize::MAX);
    let logits = gpu.padded(3, 50_257, DType::F32)?;
    let [states, head] = [gpu.empty((3, 16), DType::F32)?, gpu.empty((50_257, 16), DType::F32)?];
    let parts = Vec::from_iter(aligned_parts(&logits)?);
    assert_eq!(parts, [50_256..50_257, 0..50_256]);
    let [logits, head] = [narrow(&logits, 1, &parts[1])?, narrow(&head, 0, &parts[1])?];
    for gemm in
        [Gemm::new(&logits, &states, &head.t()?, false)?, Gemm::new(&head, &logits.t()?, &states, true)?]
    {
        let Gemm { a, b, c, sizes, .. } = gemm.unwrap();
        assert!([a.leading, b.leading, c.leading].iter().all(|leading| leading.is_multiple_of(PACK)));
        assert!(sizes.contains(&50_256));
    }
    Ok(())
}
