//! Activations.

use candle_core::{Result, Tensor, bail};
use rayon::prelude::*;

use super::cpu::math::exp;
use super::cpu::simd::wide;
use super::cpu::{self, GRAIN, map_rows, read, row};
use super::reference::layers::{CUBIC, SQRT_2_OVER_PI};
use super::{Gelu, Tape, Value, reference};

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

impl Gelu {
    /// `each(Φ(x), x·Φ′(x), other)`, element by element.
    fn map(self, x: &Tensor, other: &Tensor, each: impl Fn(f32, f32, f32) -> f32 + Sync) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        let x = &*read::<f32>(x)?;
        let other = &*read::<f32>(other)?;
        map_rows(rows, width, |index, out| {
            let items = out.iter_mut().zip(row(x, index, width)).zip(row(other, index, width));
            wide!(match self {
                Self::Erf => {
                    for ((out, &x), &other) in items {
                        let (cdf, pdf) = normal(x);
                        *out = each(cdf, x * pdf, other);
                    }
                }
                Self::Tanh => {
                    let steep = 2.0 * SQRT_2_OVER_PI as f32;
                    let cubic = CUBIC as f32;
                    for ((out, &x), &other) in items {
                        let cdf = sigmoid(steep * x * (1.0 + cubic * x * x));
                        *out = each(cdf, x * cdf * (1.0 - cdf) * steep * (1.0 + 3.0 * cubic * x * x), other);
                    }
                }
            })
        })
    }
}

/// The normal distribution's Φ to within 1e-7 (Abramowitz and Stegun, 26.2.17), and its density.
#[inline(always)]
fn normal(x: f32) -> (f32, f32) {
    let pdf = exp(-0.5 * x * x) * (0.5 * SQRT_2_OVER_PI as f32);
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let tail = pdf
        * t
        * (0.319_381_54 + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_255_9 + t * 1.330_274_5))));
    (if x < 0.0 { tail } else { 1.0 - tail }, pdf)
}

impl Tape {
    pub fn gelu(&self, x: &Value, form: Gelu) -> Result<Value> {
        if let Some(gpu) = &self.backend.gpu {
            return gpu.gelu(self, x, form);
        } else if !self.backend.fast() {
            return self.plain(&[x], &[], |t| reference::layers::gelu(&t[0], form));
        }
        let input = x.detach();
        self.record(&[x], &[], form.map(&input, &input, |cdf, _, x| x * cdf)?, move |grad| {
            Ok(vec![Some(form.map(&input, &grad, |cdf, slope, grad| grad * (cdf + slope))?)])
        })
    }

    /// `silu(gate) · up`
    pub fn swiglu(&self, gate: &Value, up: &Value) -> Result<Value> {
        let saved = (gate.detach(), up.detach());
        let (rows, width) = saved.0.dims2()?;
        if saved.1.dims() != [rows, width] {
            bail!("swiglu: {:?} does not fit {:?}", saved.0, saved.1);
        } else if let Some(gpu) = &self.backend.gpu {
            return gpu.swiglu(self, [gate, up]);
        } else if !self.backend.fast() {
            return self.plain(&[gate, up], &[], |t| reference::layers::swiglu(&t[0], &t[1]));
        }
        let output = {
            let gate = &*read::<f32>(&saved.0)?;
            let up = &*read::<f32>(&saved.1)?;
            map_rows(rows, width, |index, out| {
                let gate = row(gate, index, width);
                let up = row(up, index, width);
                wide!(for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
                    *out = gate * sigmoid(gate) * up;
                })
            })?
        };
        self.record(&[gate, up], &[], output, move |grad| {
            let gate = &*read::<f32>(&saved.0)?;
            let up = &*read::<f32>(&saved.1)?;
            let grad = &*read::<f32>(&grad)?;
            assert!(up.len() == gate.len() && grad.len() == gate.len());
            let mut d_gate = cpu::uninit(gate.len());
            let mut d_up = cpu::uninit(gate.len());
            let blocks = d_gate.par_chunks_mut(GRAIN).zip(d_up.par_chunks_mut(GRAIN)).enumerate();
            blocks.for_each(|(block, (d_gate, d_up))| {
                let inputs =
                    gate[block * GRAIN..].iter().zip(&up[block * GRAIN..]).zip(&grad[block * GRAIN..]);
                wide!(for ((d_gate, d_up), ((&gate, up), grad)) in d_gate.iter_mut().zip(d_up).zip(inputs) {
                    let open = sigmoid(gate);
                    d_gate.write(grad * up * open * (1.0 + gate * (1.0 - open)));
                    d_up.write(grad * gate * open);
                })
            });
            // SAFETY: the inputs are as long as these, so the loop wrote every element.
            let [d_gate, d_up] = [d_gate, d_up].map(|data| unsafe { cpu::assume_init(data) });
            Ok(vec![Some(cpu::tensor(d_gate, rows, width)?), Some(cpu::tensor(d_up, rows, width)?)])
        })
    }
}
