//! Linear attention on the CPU, in sub-blocks, so that neither a state for each token nor a square
//! of the length exists. The forward pass and each of the three gradients are the same scan.

use std::ops::Range;

use rayon::prelude::*;

use super::gemm::Gemm;
use super::math::{add_scaled, dot, exp};
use super::matrix::{Matrix, Out};
use super::memory::{assume_init, row, uninit};
use super::simd::wide;
use crate::ops::reference::linear_attention::SMALLEST_SUM;

const SUB_BLOCK: usize = 48;

pub struct Chunk<'a> {
    /// Queries, keys and values.
    pub inputs: [&'a [f32]; 3],
    pub mix: &'a [f32],
    pub state: &'a [f32],
    pub offsets: &'a [f32],
    /// They follow each other, from row 0.
    pub spans: &'a [Range<usize>],
    pub heads: usize,
    pub dim: usize,
}

/// Row t is a_t·state + Σ (a_t·b_j)·c_j, over j ≤ t or in `reverse` over j ≥ t. `state` gains Σ b_j·c_jᵀ.
fn scan(rows: usize, [a, b, c]: [&[f32]; 3], state: &mut [f32], reverse: bool) -> Vec<f32> {
    let inner = a.len() / rows;
    let width = c.len() / rows;
    let mut out = uninit(rows * width);
    let mut scores = [0.0; SUB_BLOCK * SUB_BLOCK];
    let blocks = rows.div_ceil(SUB_BLOCK);
    for block in (0..blocks).map(|block| if reverse { blocks - 1 - block } else { block }) {
        let start = block * SUB_BLOCK;
        let size = SUB_BLOCK.min(rows - block * SUB_BLOCK);
        let [a, b, c] = [(a, inner), (b, inner), (c, width)]
            .map(|(all, width)| Matrix::new(&all[start * width..], size, width));
        Gemm::F32.serial(Out::new(&mut scores, size, size), a, b.t(), false);
        for (t, scores) in scores.chunks_exact_mut(size).take(size).enumerate() {
            scores[if reverse { 0..t } else { t + 1..size }].fill(0.0);
        }
        let out = &mut out[start * width..][..size * width];
        Gemm::F32.serial(Out::uninit(out, size, width), a, Matrix::new(state, inner, width), false);
        // SAFETY: that matmul wrote all of the block's rows.
        let out = unsafe { out.assume_init_mut() };
        Gemm::F32.serial(Out::new(out, size, width), Matrix::new(&scores, size, size), c, true);
        Gemm::F32.serial(Out::new(state, inner, width), b.t(), c, true);
    }
    // SAFETY: the blocks cover the rows.
    unsafe { assume_init(out) }
}

/// One sequence's rows of one head.
struct Head<'a> {
    chunk: &'a Chunk<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
    /// For each level.
    state: &'a [f32],
}

impl Head<'_> {
    fn rows_of<'a>(&self, all: &'a [f32]) -> impl Iterator<Item = &'a [f32]> + use<'a> {
        let width = self.chunk.heads * self.chunk.dim;
        let columns = self.columns.clone();
        self.rows.clone().map(move |index| &row(all, index, width)[columns.clone()])
    }

    /// Each with a 1 after it, which makes the denominator one more column of the numerator.
    fn values(&self) -> Vec<f32> {
        Vec::from_iter(self.rows_of(self.chunk.inputs[2]).flat_map(|values| [values, &[1.0]])).concat()
    }

    /// A level's queries and keys.
    fn features(&self, level: usize) -> [Vec<f32>; 2] {
        [0, 1].map(|input| {
            let mut all = Vec::from_iter(self.rows_of(self.chunk.inputs[input])).concat();
            let offset = self.chunk.offsets[level];
            wide!(for u in &mut all {
                *u = exp((*u + offset).min(0.0)) + (*u + offset).max(0.0);
            });
            all
        })
    }

    /// The output, and the state after it.
    fn forward(&self) -> (Vec<f32>, Vec<f32>) {
        let dim = self.chunk.dim;
        let values = self.values();
        let mut output = vec![0.0; self.rows.len() * dim];
        let mut state = self.state.to_vec();
        for (level, state) in state.chunks_exact_mut(dim * (dim + 1)).enumerate() {
            let [queries, keys] = self.features(level);
            let sums = scan(self.rows.len(), [&queries, &keys, &values], state, false);
            wide!(for (output, sums) in output.chunks_exact_mut(dim).zip(sums.chunks_exact(dim + 1)) {
                add_scaled(output, self.chunk.mix[level] * reciprocal(sums[dim]), sums);
            });
        }
        (output, state)
    }

    /// The gradients of its queries, keys and values, and of the levels' weights.
    fn backward(&self, gradient: &[f32]) -> ([Vec<f32>; 3], Vec<f32>) {
        let rows = self.rows.len();
        let dim = self.chunk.dim;
        let values = self.values();
        let mut all = [(); 3].map(|()| vec![0.0; rows * dim]);
        let mut d_mix = Vec::new();
        for (level, state) in self.state.chunks_exact(dim * (dim + 1)).enumerate() {
            let [queries, keys] = self.features(level);
            let mut total = 0.0;
            let mut sums = scan(rows, [&queries, &keys, &values], &mut state.to_vec(), false);
            wide!(for (sums, d_y) in sums.chunks_exact_mut(dim + 1).zip(self.rows_of(gradient)) {
                let scale = reciprocal(sums[dim]);
                let along = dot(&sums[..dim], d_y) * scale;
                let factor = self.chunk.mix[level] * scale;
                sums.iter_mut().zip(d_y).for_each(|(sum, d_y)| *sum = factor * d_y);
                sums[dim] = -factor * along;
                total += along;
            });
            d_mix.push(total);
            let d_sums = sums;
            let empty = || vec![0.0; state.len()];
            let mut transposed =
                Vec::from_iter((0..state.len()).map(|at| state[at % dim * (dim + 1) + at / dim]));
            let d_queries = scan(rows, [&d_sums, &values, &keys], &mut transposed, false);
            let d_keys = scan(rows, [&values, &d_sums, &queries], &mut empty(), true);
            let d_values = scan(rows, [&keys, &queries, &d_sums], &mut empty(), true);
            // ψ′ is ψ below zero and 1 above it, where ψ exceeds 1.
            for (total, (grad, features)) in all.iter_mut().zip([(d_queries, queries), (d_keys, keys)]) {
                wide!(
                    total
                        .iter_mut()
                        .zip(grad)
                        .zip(features)
                        .for_each(|((total, grad), features)| *total += grad * features.min(1.0))
                );
            }
            wide!(
                all[2]
                    .chunks_exact_mut(dim)
                    .zip(d_values.chunks_exact(dim + 1))
                    .for_each(|(total, grad)| add_scaled(total, 1.0, grad))
            );
        }
        (all, d_mix)
    }
}

#[inline(always)]
fn reciprocal(sum: f32) -> f32 {
    if sum > SMALLEST_SUM { sum.recip() } else { 0.0 }
}

impl Chunk<'_> {
    /// The results for each sequence's heads, in that order.
    fn each_head<R: Send>(&self, run: impl Fn(&Head) -> R + Sync) -> Vec<R> {
        let states = self.state.par_chunks_exact(self.offsets.len() * self.dim * (self.dim + 1));
        let each = states.enumerate().map(|(index, state)| {
            let rows = self.spans[index / self.heads].clone();
            let first = index % self.heads * self.dim;
            run(&Head { chunk: self, rows, columns: first..first + self.dim, state })
        });
        each.collect()
    }

    /// Joins a `[rows, dim]` matrix from each result of [`Self::each_head`] into one with the heads side by side.
    fn join_heads<R>(&self, results: &[R], pick: impl Fn(&R) -> &[f32]) -> Vec<f32> {
        let mut joined = Vec::with_capacity(self.inputs[0].len());
        for (span, heads) in self.spans.iter().zip(results.chunks_exact(self.heads)) {
            for index in 0..span.len() {
                for head in heads {
                    joined.extend_from_slice(row(pick(head), index, self.dim));
                }
            }
        }
        joined
    }

    /// The output, and the state after it.
    pub fn forward(&self) -> (Vec<f32>, Vec<f32>) {
        let (outputs, states): (Vec<_>, Vec<_>) = self.each_head(|head| head.forward()).into_iter().unzip();
        (self.join_heads(&outputs, Vec::as_slice), states.concat())
    }

    /// The gradients of the queries, keys and values, and of the levels' weights.
    pub fn backward(&self, gradient: &[f32]) -> ([Vec<f32>; 3], Vec<f32>) {
        let results = self.each_head(|head| head.backward(gradient));
        let mut d_mix = vec![0.0; self.mix.len()];
        for (_, more) in &results {
            add_scaled(&mut d_mix, 1.0, more);
        }
        ([0, 1, 2].map(|input| self.join_heads(&results, |(grads, _)| &grads[input])), d_mix)
    }
}
