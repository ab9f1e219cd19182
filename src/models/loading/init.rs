//! Seeded random weights.

use std::f64::consts::TAU;

use candle_core::{Device, Tensor};
use rayon::prelude::*;

use crate::error::Result;
use crate::ops::{ParamSpec, Role};
use crate::random::Key;

/// Matrices are drawn from a normal distribution. Norm weights are 1, and biases 0.
#[derive(Debug, Clone, Copy)]
pub struct Init {
    pub seed: u64,
    pub deviation: f64,
    /// The standard deviation of `o_proj` and `down_proj`, which write to the residual stream.
    pub residual_deviation: f64,
}

impl Init {
    pub fn draw(&self, spec: &ParamSpec) -> Result<Tensor> {
        let residual = spec.name.ends_with("o_proj.weight") || spec.name.ends_with("down_proj.weight");
        let deviation = if residual { self.residual_deviation } else { self.deviation };
        let key = Key::new(self.seed).purpose("init").purpose(&spec.name);
        // Box and Muller's transform.
        let normal = |key: Key| {
            (-2.0 * (1.0 - key.with(0).uniform()).ln()).sqrt() * (TAU * key.with(1).uniform()).cos()
        };
        let values = match spec.role {
            Role::Vector if spec.name.ends_with(".weight") => vec![1.0; spec.count()],
            Role::Vector => vec![0.0; spec.count()],
            Role::Buffer => vec![1.0; spec.count()],
            _ => (0..spec.count())
                .into_par_iter()
                .map(|index| (deviation * normal(key.with(index))) as f32)
                .collect(),
        };
        Ok(Tensor::from_vec(values, spec.shape.as_slice(), &Device::Cpu)?)
    }
}
