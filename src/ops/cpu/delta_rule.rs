//! The gated delta rule for one value head of one sequence, in token order.
//!
//! A column of the state depends on no other column. Given each token's δ, a row depends on no other row
//! either. So every sweep takes a block of one or the other, which stays in the L1 cache, and the backward
//! pass needs no stored states.

use std::ops::Range;

use super::math::dot;
use super::simd::wide;

const BLOCK: usize = 64;
/// The decay's gradient is updated from the previous token's. It is recomputed every this many tokens, so that
/// rounding errors do not pile up.
pub const RESTART: usize = 64;

type Lanes = [f32; BLOCK];

fn blocks(width: usize) -> impl Iterator<Item = Range<usize>> {
    (0..width).step_by(BLOCK).map(move |start| start..width.min(start + BLOCK))
}

/// Padded with zeros.
#[inline(always)]
fn lanes(values: &[f32]) -> Lanes {
    values.try_into().unwrap_or_else(|_| std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0)))
}

/// Some columns of a state, or of its transpose.
#[derive(Clone)]
struct Block(Vec<Lanes>);

impl Block {
    fn zeros(lines: usize) -> Self {
        Self(vec![[0.0; BLOCK]; lines])
    }

    /// Σ weights[i] · line i
    #[inline(always)]
    fn read(&self, weights: &[f32]) -> Lanes {
        let mut sum = [0.0; BLOCK];
        for (line, weight) in self.0.iter().zip(weights) {
            for lane in 0..BLOCK {
                sum[lane] += weight * line[lane];
            }
        }
        sum
    }

    /// Makes line i `decay · line i + weights[i] · added`, and then reads it under `readers`.
    #[inline(always)]
    fn update(&mut self, decay: f32, weights: &[f32], added: Lanes, readers: &[f32]) -> Lanes {
        let mut sum = [0.0; BLOCK];
        for ((line, weight), reader) in self.0.iter_mut().zip(weights).zip(readers) {
            for lane in 0..BLOCK {
                line[lane] = decay * line[lane] + weight * added[lane];
                sum[lane] += reader * line[lane];
            }
        }
        sum
    }
}

/// One head's features in each row of a wider matrix.
#[derive(Clone, Copy)]
pub struct Features<'a> {
    /// From the first row's first feature on.
    pub data: &'a [f32],
    pub step: usize,
    pub dim: usize,
}

impl<'a> Features<'a> {
    #[inline(always)]
    fn at(&self, token: usize) -> &'a [f32] {
        &self.data[token * self.step..][..self.dim]
    }
}

pub struct Head<'a> {
    pub queries: Features<'a>,
    pub keys: Features<'a>,
    pub values: Features<'a>,
    /// For each token, γ and β.
    pub decays: Vec<f32>,
    pub betas: Vec<f32>,
}

/// Each has a row for each token.
pub struct Gradients {
    pub queries: Vec<f32>,
    pub keys: Vec<f32>,
    pub values: Vec<f32>,
    pub log_decays: Vec<f32>,
    pub betas: Vec<f32>,
}

impl Head<'_> {
    /// The outputs, and each value's error against what the state held for its key. It starts from zeros, or
    /// from a `state` that it then leaves as it is after `kept` tokens.
    pub fn forward(&self, mut state: Option<&mut [f32]>, kept: usize) -> [Vec<f32>; 2] {
        let (tokens, dim) = (self.decays.len(), self.values.dim);
        let mut outputs = vec![0.0; tokens * dim];
        let mut errors = vec![0.0; tokens * dim];
        wide!(for columns in blocks(dim) {
            let mut block = match &state {
                Some(state) => {
                    Block(state.chunks_exact(dim).map(|line| lanes(&line[columns.clone()])).collect())
                }
                None => Block::zeros(self.keys.dim),
            };
            for token in 0..tokens {
                let (key, decay) = (self.keys.at(token), self.decays[token]);
                let mut error = lanes(&self.values.at(token)[columns.clone()]);
                error.iter_mut().zip(block.read(key)).for_each(|(error, held)| *error -= decay * held);
                let delta = times(error, self.betas[token]);
                let output = block.update(decay, key, delta, self.queries.at(token));
                outputs[token * dim..][columns.clone()].copy_from_slice(&output[..columns.len()]);
                errors[token * dim..][columns.clone()].copy_from_slice(&error[..columns.len()]);
                if let Some(state) = state.as_mut().filter(|_| token + 1 == kept) {
                    for (line, own) in state.chunks_exact_mut(dim).zip(&block.0) {
                        line[columns.clone()].copy_from_slice(&own[..columns.len()]);
                    }
                }
            }
        });
        [outputs, errors]
    }

    /// For a pass that started from zeros.
    pub fn backward(&self, errors: &[f32], grads: Features) -> Gradients {
        let (tokens, key_dim, dim) = (self.decays.len(), self.keys.dim, self.values.dim);
        let mut all = Gradients {
            queries: vec![0.0; tokens * key_dim],
            keys: vec![0.0; tokens * key_dim],
            values: vec![0.0; tokens * dim],
            log_decays: vec![0.0; tokens],
            betas: vec![0.0; tokens],
        };
        self.values_backward(errors, grads, &mut all);
        let deltas = errors.chunks_exact(dim).zip(&self.betas);
        let deltas =
            Vec::from_iter(deltas.flat_map(|(errors, beta)| errors.iter().map(move |error| error * beta)));
        for rows in blocks(key_dim) {
            self.keys_backward(rows, Features { data: &deltas, step: dim, dim }, grads, &mut all);
        }
        all
    }

    fn decay_after(&self, token: usize) -> f32 {
        self.decays.get(token + 1).copied().unwrap_or(1.0)
    }

    /// Sweeps the state's gradient back, by columns.
    fn values_backward(&self, errors: &[f32], grads: Features, all: &mut Gradients) {
        let dim = self.values.dim;
        wide!(for columns in blocks(dim) {
            let mut d_state = Block::zeros(self.keys.dim);
            for token in (0..self.decays.len()).rev() {
                let (key, beta) = (self.keys.at(token), self.betas[token]);
                let grad = lanes(&grads.at(token)[columns.clone()]);
                let d_delta = d_state.update(self.decay_after(token), self.queries.at(token), grad, key);
                d_state.update(1.0, key, times(d_delta, -beta), key);
                all.betas[token] += dot(&d_delta, &lanes(&errors[token * dim..][columns.clone()]));
                all.values[token * dim..][columns.clone()]
                    .copy_from_slice(&times(d_delta, beta)[..columns.len()]);
            }
        })
    }

    /// For some rows, sweeps the state's gradient back and then the state forwards.
    fn keys_backward(&self, rows: Range<usize>, deltas: Features, grads: Features, all: &mut Gradients) {
        let (tokens, key_dim, dim) = (self.decays.len(), self.keys.dim, self.values.dim);
        let d_values = Features { data: &all.values, step: dim, dim };
        let mut block = Block::zeros(dim);
        let mut restarts = Vec::new();
        // Each key's gradient through the state's update, as opposed to through reading the state.
        let mut d_written = vec![[0.0; BLOCK]; tokens];
        wide!({
            for token in (0..tokens).rev() {
                let query = lanes(&self.queries.at(token)[rows.clone()]);
                let key = lanes(&self.keys.at(token)[rows.clone()]);
                d_written[token] =
                    block.update(self.decay_after(token), grads.at(token), query, deltas.at(token));
                block.update(1.0, d_values.at(token), times(key, -1.0), deltas.at(token));
                if token.is_multiple_of(RESTART) {
                    restarts.push(block.clone());
                }
            }
            block = Block::zeros(dim);
            let mut d_log_decay = 0.0;
            for (token, d_written) in d_written.iter().enumerate() {
                let query = lanes(&self.queries.at(token)[rows.clone()]);
                let key = lanes(&self.keys.at(token)[rows.clone()]);
                let decay = self.decays[token];
                if let Some(d_state) = restarts.pop_if(|_| token.is_multiple_of(RESTART)) {
                    d_log_decay = decay * dot(d_state.0.as_flattened(), block.0.as_flattened());
                }
                all.log_decays[token] += d_log_decay;
                let d_read = times(block.read(d_values.at(token)), -decay);
                let d_query = block.update(decay, deltas.at(token), key, grads.at(token));
                d_log_decay += dot(&key, d_written) - dot(&key, &d_read) - dot(&query, &d_query);
                for (lane, row) in rows.clone().enumerate() {
                    all.queries[token * key_dim + row] = d_query[lane];
                    all.keys[token * key_dim + row] = d_written[lane] + d_read[lane];
                }
            }
        })
    }
}

#[inline(always)]
fn times(mut values: Lanes, factor: f32) -> Lanes {
    values.iter_mut().for_each(|value| *value *= factor);
    values
}
