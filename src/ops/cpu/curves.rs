//! Activation functions with their derivatives, written so that the compiler vectorises them inside `wide!`.

use super::math::{exp, sigmoid};
use crate::ops::reference::layers::{CUBIC, SQRT_2_OVER_PI};

pub trait ActivationFn: Copy + Sync {
    /// `factor · f(x)`
    fn times_value(self, factor: f32, x: f32) -> f32;
    /// `factor · f′(x)`
    fn times_derivative(self, factor: f32, x: f32) -> f32;

    #[inline(always)]
    fn value(self, x: f32) -> f32 {
        self.times_value(1.0, x)
    }
}

/// Evaluates `$body` with `$curve` bound to the activation's own type.
macro_rules! with_activation {
    ($activation:expr, |$curve:ident| $body:expr) => {
        $crate::ops::cpu::curves::with_activation!($activation, $curve, $body,
            Activation::Silu => curves::Silu,
            Activation::Sigmoid => curves::Sigmoid,
            Activation::Gelu(Gelu::Erf) => curves::ErfGelu,
            Activation::Gelu(Gelu::Tanh) => curves::TanhGelu,
            Activation::SoftCap(cap) => curves::SoftCap(cap))
    };
    ($activation:expr, $curve:ident, $body:expr, $($pattern:pat => $own:expr),*) => {{
        use $crate::ops::cpu::curves;
        use $crate::ops::{Activation, Gelu};
        match $activation {
            $($pattern => {
                let $curve = $own;
                $body
            })*
        }
    }};
}
pub(in crate::ops) use with_activation;

#[derive(Clone, Copy)]
pub struct Silu;

impl ActivationFn for Silu {
    #[inline(always)]
    fn times_value(self, factor: f32, x: f32) -> f32 {
        factor * x * sigmoid(x)
    }

    #[inline(always)]
    fn times_derivative(self, factor: f32, x: f32) -> f32 {
        let gate = sigmoid(x);
        factor * gate * (1.0 + x * (1.0 - gate))
    }
}

#[derive(Clone, Copy)]
pub struct Sigmoid;

impl ActivationFn for Sigmoid {
    #[inline(always)]
    fn times_value(self, factor: f32, x: f32) -> f32 {
        factor * sigmoid(x)
    }

    #[inline(always)]
    fn times_derivative(self, factor: f32, x: f32) -> f32 {
        let gate = sigmoid(x);
        factor * gate * (1.0 - gate)
    }
}

#[derive(Clone, Copy)]
pub struct ErfGelu;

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

impl ActivationFn for ErfGelu {
    #[inline(always)]
    fn times_value(self, factor: f32, x: f32) -> f32 {
        factor * (x * normal(x).0)
    }

    #[inline(always)]
    fn times_derivative(self, factor: f32, x: f32) -> f32 {
        let (cdf, pdf) = normal(x);
        factor * (cdf + x * pdf)
    }
}

#[derive(Clone, Copy)]
pub struct TanhGelu;

const STEEPNESS: f32 = 2.0 * SQRT_2_OVER_PI as f32;

/// The tanh approximation of Φ.
#[inline(always)]
fn tanh_cdf(x: f32) -> f32 {
    sigmoid(STEEPNESS * x * (1.0 + CUBIC as f32 * x * x))
}

impl ActivationFn for TanhGelu {
    #[inline(always)]
    fn times_value(self, factor: f32, x: f32) -> f32 {
        factor * (x * tanh_cdf(x))
    }

    #[inline(always)]
    fn times_derivative(self, factor: f32, x: f32) -> f32 {
        let cdf = tanh_cdf(x);
        factor * (cdf + x * cdf * (1.0 - cdf) * STEEPNESS * (1.0 + 3.0 * CUBIC as f32 * x * x))
    }
}

#[derive(Clone, Copy)]
pub struct SoftCap(pub f32);

/// Near 0 it takes the series, since the difference there would lose most of its digits.
#[inline(always)]
fn tanh(x: f32) -> f32 {
    let square = x * x;
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))));
    if square < 0.04 { series } else { 2.0 * sigmoid(2.0 * x) - 1.0 }
}

impl ActivationFn for SoftCap {
    #[inline(always)]
    fn times_value(self, factor: f32, x: f32) -> f32 {
        factor * self.0 * tanh(x / self.0)
    }

    #[inline(always)]
    fn times_derivative(self, factor: f32, x: f32) -> f32 {
        let share = tanh(x / self.0);
        factor * (1.0 - share * share)
    }
}
