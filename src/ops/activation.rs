//! Gated activations.

use candle_core::{Result, Tensor, bail};
use rayon::prelude::*;

use super::cpu::math::exp;
use super::cpu::simd::wide;
use super::cpu::{self, GRAIN, map_rows, read, row};
use super::{Tape, Value};

fn reference(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    gate.silu()? * up
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

impl Tape {
    /// `silu(gate) · up`
    pub fn swiglu(&self, gate: &Value, up: &Value) -> Result<Value> {
        if !self.backend.fast() {
            return self.plain(&[gate, up], &[], |t| reference(&t[0], &t[1]));
        }
        let saved = (gate.detach(), up.detach());
        let (rows, width) = saved.0.dims2()?;
        if saved.1.dims() != [rows, width] {
            bail!("swiglu: {:?} does not fit {:?}", saved.0, saved.1);
        }
        let output = {
            let (gate, up) = (&*read::<f32>(&saved.0)?, &*read::<f32>(&saved.1)?);
            map_rows(rows, width, |index, out| {
                let (gate, up) = (row(gate, index, width), row(up, index, width));
                wide!(for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
                    *out = gate * sigmoid(gate) * up;
                })
            })?
        };
        self.record(&[gate, up], &[], output, move |grad| {
            let (gate, up, grad) =
                (&*read::<f32>(&saved.0)?, &*read::<f32>(&saved.1)?, &*read::<f32>(&grad)?);
            let (mut d_gate, mut d_up) = (vec![0.0; gate.len()], vec![0.0; gate.len()]);
            let blocks = d_gate.par_chunks_mut(GRAIN).zip(d_up.par_chunks_mut(GRAIN)).enumerate();
            blocks.for_each(|(block, (d_gate, d_up))| {
                let inputs =
                    gate[block * GRAIN..].iter().zip(&up[block * GRAIN..]).zip(&grad[block * GRAIN..]);
                wide!(for ((d_gate, d_up), ((&gate, up), grad)) in d_gate.iter_mut().zip(d_up).zip(inputs) {
                    let open = sigmoid(gate);
                    *d_gate = grad * up * open * (1.0 + gate * (1.0 - open));
                    *d_up = grad * gate * open;
                })
            });
            Ok(vec![Some(cpu::tensor(d_gate, rows, width)?), Some(cpu::tensor(d_up, rows, width)?)])
        })
    }
}
