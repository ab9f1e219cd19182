//! The gates that coupled oscillators give.

use std::f64::consts::TAU;

use candle_core::{Result, Tensor};

use crate::ops::Oscillators;

const STEP: f64 = 0.1;
const DAMPING: f64 = 0.01;

/// The gates, as `[rows, experts]`. `signal` has one number for each row.
pub fn gates(
    oscillators: &Oscillators,
    signal: &Tensor,
    [omega, factor, strengths]: [&Tensor; 3],
) -> Result<Tensor> {
    let count = omega.elem_count();
    let spread =
        Tensor::from_iter((0..count).map(|n| (TAU * n as f64 / count as f64) as f32), signal.device())?;
    let theta = (signal * TAU)?.broadcast_add(&spread)?;
    // Wraps the phases into [0, 2π). Only the damping depends on that, so they are not wrapped again after the step.
    let theta = (&theta - ((theta.detach() / TAU)?.floor()? * TAU)?)?;
    let coupling = factor.broadcast_mul(strengths)?.matmul(&factor.t()?)?;
    let slope = |theta: &Tensor| {
        let (sin, cos) = (theta.sin()?, theta.cos()?);
        let pull = ((&cos * sin.matmul(&coupling)?)? - (&sin * cos.matmul(&coupling)?)?)?;
        (pull - (theta * DAMPING)?)?.broadcast_add(omega)
    };
    // One classical Runge-Kutta step.
    let mut last = slope(&theta)?;
    let mut total = last.clone();
    for (ahead, weight) in [(0.5, 2.0), (0.5, 2.0), (1.0, 1.0)] {
        last = slope(&(&theta + (last * (ahead * STEP))?)?)?;
        total = (total + (&last * weight)?)?;
    }
    let theta = (theta + (total * (STEP / 6.0))?)?;
    // The cosine of the gap between two angles is the dot product of their unit vectors.
    let mean = Tensor::cat(&[theta.cos()?.sum_keepdim(1)?, theta.sin()?.sum_keepdim(1)?], 1)?;
    let unit = mean.broadcast_div(&(mean.sqr()?.sum_keepdim(1)? + 1e-24)?.sqrt()?)?;
    candle_nn::ops::softmax(&(unit.matmul(&oscillators.directions)? * oscillators.sharpness)?, 1)
}
