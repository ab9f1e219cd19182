//! The experts' fixed angles on the router's circle of phases.

use std::f64::consts::TAU;

use candle_core::{Result, Tensor};

/// The factor on the router's logits, at a temperature of 1.
pub const SHARPNESS: f64 = 4.0;

/// Each expert's angle as a fraction of a full turn: evenly spaced terms of the Farey sequence of order 2E.
fn turns(experts: usize) -> Vec<f64> {
    let order = 2 * experts;
    let farey = || {
        let pairs = std::iter::successors(Some([0, 1, 1, order]), move |&[a, b, c, d]| {
            let k = (order + b) / d;
            (a < b).then(|| [c, d, k * c - a, k * d - b])
        });
        pairs.map(|[a, b, ..]| a as f64 / b as f64)
    };
    // The sequence has about 1.2·E² terms, so it is walked rather than stored.
    let count = farey().count();
    let mut fractions = farey();
    let mut consumed = 0;
    let picked = (0..experts).filter_map(|expert| {
        let index = expert * count / experts;
        let fraction = fractions.nth(index - consumed);
        consumed = index + 1;
        fraction
    });
    picked.collect()
}

/// The cosines and the sines of the experts' angles, as two rows.
pub fn directions(experts: usize, device: &candle_core::Device) -> Result<Tensor> {
    let (sines, cosines): (Vec<f32>, Vec<f32>) =
        turns(experts).into_iter().map(|turn| ((TAU * turn) as f32).sin_cos()).unzip();
    Tensor::new(vec![cosines, sines], device)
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
