//! The router: one step of coupled oscillators, whose mean phase points at some experts on a circle.

use std::f64::consts::TAU;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::config::Shape;
use crate::ops::{Dispatch, Param, Tape, Value};

const STEP: f64 = 0.1;
const DAMPING: f64 = 0.01;
const SHARPNESS: f64 = 4.0;

/// Each expert's share of a turn: evenly picked from the Farey sequence of order 2E.
fn turns(experts: usize) -> Vec<f64> {
    let order = 2 * experts;
    let farey = || {
        let pairs = std::iter::successors(Some([0, 1, 1, order]), move |&[a, b, c, d]| {
            let k = (order + b) / d;
            (a < b).then(|| [c, d, k * c - a, k * d - b])
        });
        pairs.map(|[a, b, ..]| a as f64 / b as f64)
    };
    let (count, mut all, mut next) = (farey().count(), farey(), 0);
    let places = (0..experts).map(|expert| expert * count / experts);
    places.filter_map(|place| all.nth(place - std::mem::replace(&mut next, place + 1))).collect()
}

/// The cosines and the sines of the experts' angles, as two rows.
pub fn directions(experts: usize, device: &candle_core::Device) -> Result<Tensor> {
    let (sines, cosines): (Vec<f32>, Vec<f32>) =
        turns(experts).into_iter().map(|turn| ((TAU * turn) as f32).sin_cos()).unzip();
    Tensor::new(vec![cosines, sines], device)
}

#[derive(Clone)]
pub struct Router {
    pub shape: Shape,
    /// The frequencies, and the coupling's two factors.
    pub params: [Param; 3],
    pub directions: Tensor,
}

pub struct Routes {
    pub dispatch: Dispatch,
    /// Of each token's experts, as `[tokens, top_k]`.
    pub weights: Value,
    /// E·Σ(P − 1/E)², where P is an expert's mean gate.
    pub balance: Value,
}

impl Router {
    /// The gates `[rows, experts]` of one number for each row.
    fn gates(&self, signal: &Tensor, [omega, factor, strengths]: [&Tensor; 3]) -> Result<Tensor> {
        let count = self.shape.n_oscillators;
        let spread =
            Tensor::from_iter((0..count).map(|n| (TAU * n as f64 / count as f64) as f32), signal.device())?;
        let theta = (signal * TAU)?.broadcast_add(&spread)?;
        // Only the damping sees the wrap, so the step's end needs none.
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
        // The cosine of the gap between two angles is the product of their unit vectors.
        let mean = Tensor::cat(&[theta.cos()?.sum_keepdim(1)?, theta.sin()?.sum_keepdim(1)?], 1)?;
        let unit = mean.broadcast_div(&(mean.sqr()?.sum_keepdim(1)? + 1e-24)?.sqrt()?)?;
        candle_nn::ops::softmax(
            &(unit.matmul(&self.directions)? * (SHARPNESS / self.shape.gate_temperature))?,
            1,
        )
    }

    /// Routes token t by row `deciders[t]` of `signal`.
    pub fn route(&self, tape: &Tape, signal: &Value, deciders: &Arc<[u32]>) -> Result<Routes> {
        let (Shape { n_experts, top_k, .. }, mut exact) = (self.shape, signal.detach());
        let gates = tape.plain(&[signal], &self.params.each_ref(), |t| {
            let gates = self.gates(&t[0], [&t[1], &t[2], &t[3]])?;
            // Neighbours' gates would tie once they are rounded to bf16.
            exact = gates.detach();
            Ok(gates)
        })?;
        let dispatch = Dispatch::new(tape.backend(), &exact, deciders, top_k)?;
        let gates = tape.select_rows(&gates, deciders)?;
        let weights = tape.plain(&[&gates], &[], |t| {
            let kept = t[0].gather(&dispatch.choices, 1)?;
            kept.broadcast_div(&kept.sum_keepdim(1)?)
        })?;
        let even = 1.0 / n_experts as f64;
        let balance =
            tape.plain(&[&gates], &[], |t| (t[0].mean_keepdim(0)? - even)?.sqr()?.sum_keepdim(1)? / even)?;
        Ok(Routes { dispatch, weights, balance })
    }
}

#[cfg(test)]
#[test]
fn the_experts_stand_at_the_published_fractions() {
    assert_eq!(turns(4), [0.0, 0.25, 0.5, 0.75]);
    assert_eq!(turns(8), [0.0, 2.0 / 15.0, 0.25, 0.375, 0.5, 0.625, 0.75, 13.0 / 15.0]);
    assert_eq!(
        (&turns(128)[..4], turns(128)[127]),
        (&[0.0, 1.0 / 115.0, 4.0 / 249.0, 4.0 / 169.0][..], 114.0 / 115.0)
    );
}
