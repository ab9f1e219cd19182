//! Rotary position embedding at explicit positions, in the half-split layout.

use candle_core::{Device, Result, Tensor, bail};

use super::cpu::simd::wide;
use super::cpu::{map_rows, read, row};
use super::{Backend, Tape, Value, reference};

/// The cosines and sines for some rows, each `[rows, pairs]`. They rotate the first `2 * pairs` features of
/// each head, and leave the rest unchanged.
#[derive(Clone)]
pub struct Rotation {
    cos: Tensor,
    sin: Tensor,
    head_dim: usize,
}

impl Rotation {
    pub fn new(
        positions: &[u32],
        frequencies: &[f32],
        amplitude: f32,
        head_dim: usize,
        backend: &Backend,
    ) -> Result<Self> {
        if let Some(gpu) = &backend.gpu {
            return gpu.angles(positions, frequencies, amplitude).map(|[cos, sin]| Self {
                cos,
                sin,
                head_dim,
            });
        }

        // The angles are rounded to f32, as they were when the checkpoints were trained.
        let angles =
            positions.iter().flat_map(|&position| frequencies.iter().map(move |f| position as f32 * f));
        let (sin, cos): (Vec<f32>, Vec<f32>) =
            angles.map(f32::sin_cos).map(|(sin, cos)| (sin * amplitude, cos * amplitude)).unzip();
        let shape = (positions.len(), frequencies.len());
        let device = &Device::Cpu;
        Ok(Self {
            cos: Tensor::from_vec(cos, shape, device)?,
            sin: Tensor::from_vec(sin, shape, device)?,
            head_dim,
        })
    }

    /// Rotates every head forwards (`direction` 1) or back (−1).
    fn rotate(&self, backend: &Backend, x: &Tensor, direction: f32) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        let (positions, half) = self.cos.dims2()?;
        let dim = self.head_dim;
        if rows != positions || !width.is_multiple_of(dim) || 2 * half > dim {
            bail!("rope: {:?} does not fit {x:?}", self.cos);
        } else if let Some(gpu) = &backend.gpu {
            return gpu.rotate(x, [&self.cos, &self.sin], dim, direction);
        }
        let x = &*read::<f32>(x)?;
        let cos = &*read::<f32>(&self.cos)?;
        let sin = &*read::<f32>(&self.sin)?;
        map_rows(rows, width, |index, out| {
            let cos = row(cos, index, half);
            let sin = row(sin, index, half);
            let heads = out.chunks_exact_mut(dim).zip(row(x, index, width).chunks_exact(dim));
            wide!(for (out, x) in heads {
                out[2 * half..].copy_from_slice(&x[2 * half..]);
                let (out_first, out_second) = out.split_at_mut(half);
                let (first, second) = x.split_at(half);
                for i in 0..half {
                    out_first[i] = first[i] * cos[i] - second[i] * sin[i] * direction;
                    out_second[i] = second[i] * cos[i] + first[i] * sin[i] * direction;
                }
            })
        })
    }
}

impl Tape {
    pub fn rope(&self, x: &Value, rotation: &Rotation) -> Result<Value> {
        if self.backend.reference {
            return self.plain(&[x], &[], |t| {
                reference::layers::rope(&t[0], &rotation.cos, &rotation.sin, rotation.head_dim)
            });
        }
        let saved = rotation.clone();
        let backend = self.backend.clone();
        self.record(&[x], &[], rotation.rotate(&self.backend, &x.tensor, 1.0)?, move |grad| {
            Ok(vec![Some(saved.rotate(&backend, &grad, -1.0)?)])
        })
    }
}
