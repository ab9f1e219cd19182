//! Elementwise ops: activations, gated linear units and scaling.

use candle_core::{DType, Result, Tensor, bail};
use rayon::prelude::*;

use super::cpu::curves::{ActivationFn, with_activation};
use super::cpu::simd::wide;
use super::cpu::{self, GRAIN, map_rows, read, row};
use super::{Activation, Backend, Param, Tape, Value, reference};

/// `each(a, b)`, element by element.
fn map(a: &Tensor, b: &Tensor, each: impl Fn(f32, f32) -> f32 + Sync) -> Result<Tensor> {
    let (rows, width) = a.dims2()?;
    let a = &*read::<f32>(a)?;
    let b = &*read::<f32>(b)?;
    map_rows(rows, width, |index, out| {
        let items = out.iter_mut().zip(row(a, index, width)).zip(row(b, index, width));
        wide!(for ((out, &a), &b) in items {
            *out = each(a, b);
        })
    })
}

/// The gradients of `gate` and `up`.
fn glu_backward(
    function: impl ActivationFn,
    [gate, up]: &[Tensor; 2],
    grad: &Tensor,
) -> Result<Vec<Option<Tensor>>> {
    let (rows, width) = gate.dims2()?;
    let gate = &*read::<f32>(gate)?;
    let up = &*read::<f32>(up)?;
    let grad = &*read::<f32>(grad)?;
    assert!(up.len() == gate.len() && grad.len() == gate.len());
    let mut d_gate = cpu::uninit(gate.len());
    let mut d_up = cpu::uninit(gate.len());
    let blocks = d_gate.par_chunks_mut(GRAIN).zip(d_up.par_chunks_mut(GRAIN)).enumerate();
    blocks.for_each(|(block, (d_gate, d_up))| {
        let inputs = gate[block * GRAIN..].iter().zip(&up[block * GRAIN..]).zip(&grad[block * GRAIN..]);
        wide!(for ((d_gate, d_up), ((&gate, up), &grad)) in d_gate.iter_mut().zip(d_up).zip(inputs) {
            d_gate.write(function.times_derivative(grad * up, gate));
            d_up.write(function.times_value(grad, gate));
        })
    });
    // SAFETY: the inputs are as long as these, so the loop wrote every element.
    let [d_gate, d_up] = [d_gate, d_up].map(|data| unsafe { cpu::assume_init(data) });
    Ok(vec![Some(cpu::tensor(d_gate, rows, width)?), Some(cpu::tensor(d_up, rows, width)?)])
}

fn scaled(backend: &Backend, x: &Tensor, mut factor: f32, by: Option<&Param>) -> Result<Tensor> {
    if let Some(gpu) = &backend.gpu {
        return gpu.scale(x, factor, by);
    } else if let Some(by) = by {
        factor *= by.value()?.to_dtype(DType::F32)?.reshape(())?.to_scalar::<f32>()?;
    }
    if backend.fast() { map(x, x, |x, _| x * factor) } else { x * f64::from(factor) }
}

impl Tape {
    pub fn activate(&self, x: &Value, activation: Activation) -> Result<Value> {
        if let Some(gpu) = &self.backend.gpu {
            return gpu.activate(self, x, activation);
        } else if !self.backend.fast() {
            return self.plain(&[x], &[], |t| reference::layers::activate(&t[0], activation));
        }
        let input = x.detach();
        let output = with_activation!(activation, |function| map(
            &input,
            &input,
            #[inline(always)]
            |x, _| function.value(x)
        ))?;
        self.record(&[x], &[], output, move |grad| {
            let d_x = with_activation!(activation, |function| map(
                &grad,
                &input,
                #[inline(always)]
                |grad, x| function.times_derivative(grad, x)
            ));
            Ok(vec![Some(d_x?)])
        })
    }

    /// `activation(gate) · up`, which with SiLU is SwiGLU.
    pub fn glu(&self, gate: &Value, up: &Value, activation: Activation) -> Result<Value> {
        let saved = [gate.detach(), up.detach()];
        if saved[0].dims() != saved[1].dims() {
            bail!("glu: {gate:?} does not fit {up:?}");
        } else if let Some(gpu) = &self.backend.gpu {
            return gpu.glu(self, [gate, up], activation);
        } else if !self.backend.fast() {
            return self.plain(&[gate, up], &[], |t| reference::layers::activate(&t[0], activation)? * &t[1]);
        }
        let output = with_activation!(activation, |function| map(
            &saved[0],
            &saved[1],
            #[inline(always)]
            |gate, up| function.value(gate) * up
        ))?;
        self.record(&[gate, up], &[], output, move |grad| {
            with_activation!(activation, |function| glu_backward(function, &saved, &grad))
        })
    }

    pub fn scale(&self, x: &Value, factor: f32) -> Result<Value> {
        if factor == 1.0 { Ok(x.clone()) } else { self.scale_with(x, factor, None) }
    }

    /// Multiplies by a scalar that is stored as a buffer.
    pub fn scale_by(&self, x: &Value, buffer: &Param) -> Result<Value> {
        if buffer.trains() || buffer.spec().count() != 1 {
            bail!("scale_by: {} is not a frozen scalar", buffer.name());
        }
        self.scale_with(x, 1.0, Some(buffer.clone()))
    }

    fn scale_with(&self, x: &Value, factor: f32, by: Option<Param>) -> Result<Value> {
        let backend = self.backend.clone();
        let apply = move |x: &Tensor| scaled(&backend, x, factor, by.as_ref());
        self.record(&[x], &[], apply(&x.tensor)?, move |grad| Ok(vec![Some(apply(&grad)?)]))
    }
}
