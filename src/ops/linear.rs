//! `x·Wᵀ + b`, with no work for the gradients of frozen weights.

use candle_core::{DType, Result, Tensor, bail};
use rayon::prelude::*;

use super::cpu::gemm::Gemm;
use super::cpu::math::add_scaled;
use super::cpu::matrix::{Matrix, Out};
use super::cpu::simd::{Element, wide};
use super::cpu::{self, read, write};
use super::storage::with_matrix;
use super::{Linear, Param, Tape, Value, reference};

impl Tape {
    pub fn linear(&self, x: &Value, layer: &Linear) -> Result<Value> {
        Ok(self.project(x, &[layer], None)?.remove(0))
    }

    /// `residual + layer(x)`
    pub fn linear_onto(&self, residual: &Value, x: &Value, layer: &Linear) -> Result<Value> {
        Ok(self.project(x, &[layer], Some(residual))?.remove(0))
    }

    /// Several layers on one input, which then has one gradient instead of several to add up.
    pub fn linears<const N: usize>(&self, x: &Value, layers: [&Linear; N]) -> Result<[Value; N]> {
        let mut outputs = self.project(x, &layers, None)?.into_iter();
        Ok(layers.map(|_| outputs.next().expect("one output for each layer")))
    }

    /// A LoRA adapter runs as two extra low-rank layers, so the frozen weight gets no gradient and is never merged.
    fn project(&self, x: &Value, layers: &[&Linear], residual: Option<&Value>) -> Result<Vec<Value>> {
        if layers.iter().all(|layer| layer.lora.is_none()) {
            return self.project_plain(x, layers, residual);
        }
        let frozen = layers.iter().map(|layer| Linear::new(layer.weight.clone(), layer.bias.clone()));
        let lora_a =
            layers.iter().filter_map(|layer| Some(Linear::new(layer.lora.as_ref()?.a.clone(), None)));
        let all = Vec::from_iter(frozen.chain(lora_a));
        let all = Vec::from_iter(&all);
        let mut outputs = match residual {
            Some(_) => [self.project_plain(x, &all[..1], residual)?, self.project_plain(x, &all[1..], None)?]
                .concat(),
            None => self.project_plain(x, &all, None)?,
        };
        let low_rank = outputs.split_off(layers.len());
        let adapted =
            outputs.iter_mut().zip(layers).filter_map(|(output, layer)| Some((output, layer.lora.as_ref()?)));
        for ((output, lora), low_rank) in adapted.zip(low_rank) {
            *output = self.linear_onto(
                output,
                &self.scale(&low_rank, lora.scale)?,
                &Linear::new(lora.b.clone(), None),
            )?;
        }
        Ok(outputs)
    }

    fn project_plain(&self, x: &Value, layers: &[&Linear], residual: Option<&Value>) -> Result<Vec<Value>> {
        let inputs: Vec<&Value> = [x].into_iter().chain(residual).collect();
        layers
            .iter()
            .try_for_each(|layer| layer.check(&x.tensor, residual.map(|residual| &residual.tensor)))?;
        if let Some(gpu) = &self.backend.gpu {
            return gpu.project(self, x, layers, residual);
        } else if !self.backend.fast() {
            let each = layers.iter().map(|layer| {
                self.plain(&inputs, &layer.params().collect::<Vec<_>>(), |t| {
                    reference::layers::linear(
                        &t[0],
                        &t[inputs.len()],
                        t.get(inputs.len() + 1),
                        residual.map(|_| &t[1]),
                    )
                })
            });
            return each.collect();
        }
        let gemm = self.backend.gemm();
        let start = residual.map(|residual| &residual.tensor);
        let outputs =
            layers.par_iter().map(|layer| layer.forward(gemm, &x.tensor, start)).collect::<Result<_>>()?;
        let params: Vec<&Param> = layers.iter().flat_map(|layer| layer.params()).collect();
        let layers: Vec<Linear> = layers.iter().map(|&layer| layer.clone()).collect();
        let (rows, width) = x.tensor.dims2()?;
        let saved = layers.iter().any(|layer| layer.weight.trains()).then(|| x.detach());
        let tracked = x.is_tracked();
        self.record_many(&inputs, &params, outputs, move |grads| {
            let mut d_x = None;
            for (layer, grad) in layers.iter().zip(&grads) {
                if tracked {
                    d_x = Some(layer.input_gradient(gemm, grad, d_x)?);
                }
                layer.add_param_gradients(gemm, saved.as_ref(), grad)?;
            }
            Ok(vec![d_x.map(|d_x| cpu::tensor(d_x, rows, width)).transpose()?, grads.into_iter().next()])
        })
    }
}

impl Linear {
    fn dims(&self) -> (usize, usize) {
        (self.weight.spec().shape[0], self.weight.spec().shape[1])
    }

    fn check(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<()> {
        let (rows, width) = x.dims2()?;
        let (outs, ins) = self.dims();
        if width != ins || residual.is_some_and(|residual| residual.dims() != [rows, outs]) {
            bail!("linear {}: [{outs}, {ins}] does not fit {x:?} and {residual:?}", self.weight.name());
        }
        Ok(())
    }

    fn forward(&self, gemm: Gemm, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let rows = x.dim(0)?;
        let (outs, ins) = self.dims();
        let bias = self.bias.as_ref().map(|bias| bias.stored().to_dtype(DType::F32)).transpose()?;
        let [residual, bias] = [residual, bias.as_ref()].map(|start| start.map(read::<f32>).transpose());
        let residual = residual?;
        let bias = bias?;
        let x = read::<f32>(x)?;
        let residual = residual.as_deref();
        let bias = bias.as_deref();
        let start = (residual.is_some() || bias.is_some()).then(|| {
            cpu::filled(rows, outs, |index, y| {
                if let Some(residual) = residual {
                    y.copy_from_slice(cpu::row(residual, index, outs));
                }
                add_scaled(y, 1.0, bias.unwrap_or_default());
            })
        });
        let x = Matrix::new(&x, rows, ins);
        cpu::tensor(with_matrix!(&self.weight, |weight| matmul_onto(gemm, start, x, weight.t())), rows, outs)
    }

    /// The input's gradient, added to `earlier`, which is its gradient from other layers on the same input.
    fn input_gradient(&self, gemm: Gemm, grad: &Tensor, earlier: Option<Vec<f32>>) -> Result<Vec<f32>> {
        let data = read::<f32>(grad)?;
        let d_y = Matrix::new(&data, grad.dim(0)?, self.dims().0);
        Ok(with_matrix!(&self.weight, |weight| matmul_onto(gemm, earlier, d_y, weight)))
    }

    /// Adds to the gradients of the parameters that train.
    fn add_param_gradients(&self, gemm: Gemm, x: Option<&Tensor>, grad: &Tensor) -> Result<()> {
        let rows = grad.dim(0)?;
        let (outs, ins) = self.dims();
        let data = read::<f32>(grad)?;
        let d_y = Matrix::new(&data, rows, outs);
        if let Some(x) = x.filter(|_| self.weight.trains() && rows > 0) {
            write(&self.weight.gradient()?, |d_weight| {
                let x = read::<f32>(x)?;
                gemm.parallel(Out::new(d_weight, outs, ins), d_y.t(), Matrix::new(&x, rows, ins), true);
                Ok(())
            })?;
        }
        if let Some(bias) = self.bias.as_ref().filter(|bias| bias.trains()) {
            write(&bias.gradient()?, |d_bias| {
                wide!(for row in data.chunks_exact(outs) {
                    add_scaled(d_bias, 1.0, row);
                });
                Ok(())
            })?;
        }
        Ok(())
    }
}

/// `start + A·B`, computed in place in `start`, or just `A·B` if there is no `start`.
fn matmul_onto<E: Element>(gemm: Gemm, start: Option<Vec<f32>>, a: Matrix<f32>, b: Matrix<E>) -> Vec<f32> {
    let Some(mut sum) = start else { return gemm.matmul(a, b) };
    gemm.parallel(Out::new(&mut sum, a.dims().0, b.dims().1), a, b, true);
    sum
}
