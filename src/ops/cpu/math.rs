//! Arithmetic on slices, written so that the compiler vectorises it inside `wide!`.
//!
//! Sums run in 16 lanes that are added up at the end, on every processor alike.

use super::simd::{LANES, wide};

/// eˣ to about one unit in the last place. Below 1e-30 it gives 0, so that no later multiplication
/// meets a subnormal number, which is slow.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5·2²³ rounds to a whole number, and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;
    let bounded = x.clamp(-80.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUND;
    let n = shifted - ROUND;
    let r = bounded - n * LN2_HIGH - n * LN2_LOW;
    let r2 = r * r;
    let tail = (1.0 / 2.0 + r * (1.0 / 6.0))
        + r2 * ((1.0 / 24.0 + r * (1.0 / 120.0)) + r2 * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -69.0 { 0.0 } else { (1.0 + (r + r2 * tail)) * power }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Σ term(a[i], b[i], c[i])
#[inline(always)]
pub fn sum3(a: &[f32], b: &[f32], c: &[f32], term: impl Fn(f32, f32, f32) -> f32) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let (c, c_rest) = c.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for group in 0..a.len().min(b.len()).min(c.len()) {
        for (i, lane) in lanes.iter_mut().enumerate() {
            *lane += term(a[group][i], b[group][i], c[group][i]);
        }
    }
    let mut total: f32 = lanes.iter().sum();
    for i in 0..a_rest.len().min(b_rest.len()).min(c_rest.len()) {
        total += term(a_rest[i], b_rest[i], c_rest[i]);
    }
    total
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum3(a, b, b, |a, b, _| a * b)
}

/// to += scale · from
#[inline(always)]
pub fn add_scaled(to: &mut [f32], scale: f32, from: &[f32]) {
    for i in 0..to.len().min(from.len()) {
        to[i] += scale * from[i];
    }
}

#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    let (groups, rest) = values.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for group in groups {
        for i in 0..LANES {
            lanes[i] = if group[i] > lanes[i] { group[i] } else { lanes[i] };
        }
    }
    lanes.iter().chain(rest).fold(f32::NEG_INFINITY, |best, &value| if value > best { value } else { best })
}

/// The index of the first largest value.
pub fn argmax(values: &[f32]) -> u32 {
    const BLOCK: usize = 512;
    let mut best = f32::NEG_INFINITY;
    let mut start = 0;
    wide!(for (index, block) in values.chunks(BLOCK).enumerate() {
        let top = max(block);
        if top > best {
            (best, start) = (top, index * BLOCK);
        }
    });
    (start + values[start..].iter().position(|&value| value == best).unwrap_or(0)) as u32
}

/// Replaces each value x by exp(x − shift), and returns their sum.
#[inline(always)]
pub fn exp_shifted(values: &mut [f32], shift: f32) -> f32 {
    for value in values.iter_mut() {
        *value = exp(*value - shift);
    }
    sum3(values, values, values, |value, _, _| value)
}

/// Writes softmax(logits / temperature), and returns the logarithm of its denominator.
pub fn softmax(logits: &[f32], temperature: f32, out: &mut [f32]) -> f32 {
    wide!({
        let top = max(logits);
        let inv_temperature = 1.0 / temperature;
        for (out, logit) in out.iter_mut().zip(logits) {
            *out = exp((logit - top) * inv_temperature);
        }
        let total = sum3(out, out, out, |value, _, _| value);
        for out in out.iter_mut() {
            *out *= 1.0 / total;
        }
        top * inv_temperature + total.ln()
    })
}
