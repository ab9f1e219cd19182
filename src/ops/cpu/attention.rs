//! Attention on the CPU, a tile of queries at a time, against only the keys that the tile sees.

use std::ops::Range;

use rayon::prelude::*;

use super::gemm::Gemm;
use super::math::{dot, exp_shifted, max};
use super::matrix::{Matrix, Out};
use super::memory::{assume_init, filled, row, uninit};
use super::simd::{LANES, prefetch, wide};
use crate::ops::Heads;

/// Rows in a tile: queries times the query heads that share a KV head.
const TILE: usize = 96;

/// A tile with at most this many queries, as in decoding, is bound by reading the KV cache.
const DECODE_QUERIES: usize = 8;

pub struct Keys<'a> {
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub bounds: &'a [Range<u32>],
}

pub struct Attention<'a> {
    pub queries: &'a [f32],
    pub segments: Vec<Keys<'a>>,
    pub heads: Heads,
    pub gemm: Gemm,
}

/// A range of queries, for all the query heads that share one KV head.
struct Tile {
    queries: Range<usize>,
    kv_head: usize,
    /// For each segment, the keys that any of the queries sees, and their first column in the scores.
    seen: Vec<(Range<usize>, usize)>,
    width: usize,
}

pub struct Gradients {
    pub queries: Vec<f32>,
    /// Of each segment's keys and values.
    pub segments: Vec<(Vec<f32>, Vec<f32>)>,
}

impl Attention<'_> {
    /// The output, and the logarithm of each softmax's denominator, as `[queries, heads]`.
    pub fn forward(&self) -> (Vec<f32>, Vec<f32>) {
        let count = self.count();
        let Heads { dim, query: heads, .. } = self.heads;
        let group = self.heads.group();
        let mut output = uninit(self.queries.len());
        let mut logsumexp = uninit(count * heads);
        let output_view = Out::uninit(&mut output, count, heads * dim);
        let logsumexp_view = Out::uninit(&mut logsumexp, count, heads);
        let tiles: Vec<Tile> = self.tasks().into_iter().flatten().collect();
        tiles.into_par_iter().for_each(|tile| {
            if tile.queries.len() <= DECODE_QUERIES {
                self.prefetch_values(&tile);
            }
            let (_, mut weights) = self.scores(&tile);
            let mut log_totals = Vec::with_capacity(tile.queries.len() * group);
            let mut totals = Vec::with_capacity(tile.queries.len() * group);
            wide!(for (index, weights) in weights.chunks_exact_mut(tile.width).enumerate() {
                let mut top = f32::NEG_INFINITY;
                for columns in self.visible(&tile, index) {
                    top = top.max(max(&weights[columns]));
                }
                let total = self.exponentiate(&tile, index, weights, top);
                log_totals.push(top + total.ln());
                totals.push(total);
            });
            let mut mixed = self.matmul(&tile, &weights, |segment| segment.values);
            for (mixed, total) in mixed.chunks_exact_mut(dim).zip(totals).filter(|(_, total)| *total != 0.0) {
                mixed.iter_mut().for_each(|value| *value /= total);
            }
            // SAFETY: tiles differ in their queries or their heads.
            unsafe {
                self.scatter(&tile, &mixed, 1.0, &output_view);
                self.scatter(&tile, &log_totals, 1.0, &logsumexp_view);
            }
        });
        // SAFETY: the tiles cover every query and head, and each wrote its whole part.
        unsafe { (assume_init(output), assume_init(logsumexp)) }
    }

    pub fn backward(&self, output: &[f32], logsumexp: &[f32], gradient: &[f32]) -> Gradients {
        let Heads { dim, query: heads, kv } = self.heads;
        let group = self.heads.group();
        let zeros = |segment: &Keys| {
            [(); 2].map(|()| filled(segment.keys.len() / (kv * dim), kv * dim, |_, _| {})).into()
        };
        let mut query_grads = uninit(self.queries.len());
        let mut segment_grads: Vec<(Vec<f32>, Vec<f32>)> = self.segments.iter().map(zeros).collect();
        let d_queries = Out::uninit(&mut query_grads, self.count(), heads * dim);
        let d_segments: Vec<[Out; 2]> = (segment_grads.iter_mut())
            .map(|(keys, values)| (keys.len() / (kv * dim), [keys, values]))
            .map(|(rows, pair)| pair.map(|data| Out::new(data, rows, kv * dim)))
            .collect();
        self.tasks().into_par_iter().with_max_len(1).for_each(|task| {
            for tile in task {
                let rows = tile.queries.len() * group;
                let (queries, mut weights) = self.scores(&tile);
                let d_mixed = self.gather(&tile, gradient, 1.0);
                let mixed = self.gather(&tile, output, 1.0);
                let mut d_scores = self.matmul_transposed(&tile, &d_mixed, |segment| segment.values);
                let lines = weights.chunks_exact_mut(tile.width).zip(d_scores.chunks_exact_mut(tile.width));
                wide!(for (index, (weights, d_scores)) in lines.enumerate() {
                    let query = tile.queries.start + index / group;
                    let head = tile.kv_head * group + index % group;
                    self.exponentiate(&tile, index, weights, logsumexp[query * heads + head]);
                    let mean = dot(row(&d_mixed, index, dim), row(&mixed, index, dim));
                    for (d_score, weight) in d_scores.iter_mut().zip(weights) {
                        *d_score = *weight * (*d_score - mean);
                    }
                });
                for ((keys, first), outs) in
                    tile.seen.iter().zip(&d_segments).filter(|(seen, _)| !seen.0.is_empty())
                {
                    for (out, (left, right)) in outs.iter().zip([(&d_scores, &queries), (&weights, &d_mixed)])
                    {
                        // SAFETY: tasks differ in their key head, or see no key in common.
                        let out =
                            unsafe { out.part(keys.clone(), tile.kv_head * dim..(tile.kv_head + 1) * dim) };
                        let left = Matrix::strided(&left[*first..], rows, keys.len(), tile.width);
                        self.gemm.serial(out, left.t(), Matrix::new(right, rows, dim), true);
                    }
                }
                let d_tile = self.matmul(&tile, &d_scores, |segment| segment.keys);
                // SAFETY: tiles differ in their queries or their heads.
                unsafe { self.scatter(&tile, &d_tile, self.heads.scale(), &d_queries) };
            }
        });
        // SAFETY: the tiles cover every query and head, and each wrote its whole part.
        Gradients { queries: unsafe { assume_init(query_grads) }, segments: segment_grads }
    }

    fn count(&self) -> usize {
        self.queries.len() / (self.heads.query * self.heads.dim)
    }

    /// The tiles, in groups that share no key of any head: one for each packed sample and key head.
    /// Bounds never decrease, so a group ends where a query starts past its neighbour's last key.
    fn tasks(&self) -> Vec<Vec<Tile>> {
        assert_eq!(self.heads.kv * self.heads.group(), self.heads.query, "the tiles would miss a head");
        let apart =
            |query: &usize| self.segments.iter().all(|s| s.bounds[*query].start >= s.bounds[query - 1].end);
        let cuts: Vec<usize> =
            [0].into_iter().chain((1..self.count()).filter(apart)).chain([self.count()]).collect();
        let size = (TILE / self.heads.group()).max(1);
        let tiles = |span: &[usize], kv_head| {
            let starts = (span[0]..span[1]).step_by(size);
            starts.map(|start| self.tile(start..span[1].min(start + size), kv_head)).collect()
        };
        cuts.windows(2).flat_map(|span| (0..self.heads.kv).map(move |head| tiles(span, head))).collect()
    }

    fn tile(&self, queries: Range<usize>, kv_head: usize) -> Tile {
        let mut width = 0;
        let seen = self.segments.iter().map(|segment| {
            let keys =
                segment.bounds[queries.start].start as usize..segment.bounds[queries.end - 1].end as usize;
            width += keys.len();
            (keys.clone(), width - keys.len())
        });
        let seen = seen.collect();
        // An odd number of cache lines keeps the rows of scores out of each other's cache sets.
        Tile { queries, kv_head, seen, width: (width.div_ceil(LANES) | 1) * LANES }
    }

    /// The columns of the scores that row `index` of the tile may see, segment by segment.
    #[inline(always)]
    fn visible(&self, tile: &Tile, index: usize) -> impl Iterator<Item = Range<usize>> {
        let query = tile.queries.start + index / self.heads.group();
        self.segments.iter().zip(&tile.seen).map(move |(segment, (keys, first))| {
            let bounds = &segment.bounds[query];
            first + bounds.start as usize - keys.start..first + bounds.end as usize - keys.start
        })
    }

    /// Turns a row of scores into exp(score − shift) where visible and 0 elsewhere, and returns its sum.
    #[inline(always)]
    fn exponentiate(&self, tile: &Tile, index: usize, scores: &mut [f32], shift: f32) -> f32 {
        let mut total = 0.0;
        let mut done = 0;
        for columns in self.visible(tile, index) {
            scores[done..columns.start].fill(0.0);
            done = columns.end;
            total += exp_shifted(&mut scores[columns], shift);
        }
        scores[done..].fill(0.0);
        total
    }

    /// Prefetches the values while the keys are read. They lie too far apart for the hardware prefetcher.
    fn prefetch_values(&self, tile: &Tile) {
        for (values, _) in self.seen(tile, |segment| segment.values) {
            for key in 0..values.dims().0 {
                let start = values.at(key, 0).as_ptr();
                (0..self.heads.dim).step_by(LANES).for_each(|column| prefetch(start.wrapping_add(column)));
            }
        }
    }

    /// The tile's scaled queries, and their dot products with its keys.
    fn scores(&self, tile: &Tile) -> (Vec<f32>, Vec<f32>) {
        let queries = self.gather(tile, self.queries, self.heads.scale());
        let scores = self.matmul_transposed(tile, &queries, |segment| segment.keys);
        (queries, scores)
    }

    /// `[rows, dim]` times the transposed keys or values that the tile sees.
    fn matmul_transposed(
        &self,
        tile: &Tile,
        left: &[f32],
        pick: impl for<'k> Fn(&Keys<'k>) -> &'k [f32],
    ) -> Vec<f32> {
        let rows = left.len() / self.heads.dim;
        let mut out = vec![0.0; rows * tile.width];
        for (right, first) in self.seen(tile, pick) {
            let out = Out::strided(&mut out[first..], rows, right.dims().0, tile.width);
            self.gemm.serial(out, Matrix::new(left, rows, self.heads.dim), right.t(), false);
        }
        out
    }

    /// `[rows, width]` times the keys or values that the tile sees.
    fn matmul(&self, tile: &Tile, left: &[f32], pick: impl for<'k> Fn(&Keys<'k>) -> &'k [f32]) -> Vec<f32> {
        let rows = left.len() / tile.width;
        let mut out = vec![0.0; rows * self.heads.dim];
        for (right, first) in self.seen(tile, pick) {
            let left = Matrix::strided(&left[first..], rows, right.dims().0, tile.width);
            self.gemm.serial(Out::new(&mut out, rows, self.heads.dim), left, right, true);
        }
        out
    }

    fn seen(
        &self,
        tile: &Tile,
        pick: impl for<'k> Fn(&Keys<'k>) -> &'k [f32],
    ) -> impl Iterator<Item = (Matrix<'_, f32>, usize)> {
        let Heads { kv, dim, .. } = self.heads;
        let segments = self.segments.iter().zip(&tile.seen).filter(|(_, (keys, _))| !keys.is_empty());
        segments.map(move |(segment, (keys, first))| {
            let data = &pick(segment)[(keys.start * kv + tile.kv_head) * dim..];
            (Matrix::strided(data, keys.len(), dim, kv * dim), *first)
        })
    }

    /// The tile's rows of a `[queries, heads·dim]` matrix, as `[queries·group, dim]`.
    fn gather(&self, tile: &Tile, from: &[f32], scale: f32) -> Vec<f32> {
        let width = self.heads.group() * self.heads.dim;
        let mut out = Vec::with_capacity(tile.queries.len() * width);
        for query in tile.queries.clone() {
            out.extend(
                row(from, query * self.heads.kv + tile.kv_head, width).iter().map(|value| value * scale),
            );
        }
        out
    }

    /// The reverse of [`Self::gather`]: writes the tile's whole part of `to`, which has a row for each query.
    ///
    /// # Safety
    /// No other thread may write that part.
    unsafe fn scatter(&self, tile: &Tile, from: &[f32], scale: f32, to: &Out) {
        let width = to.dims().1 / self.heads.kv;
        let mut to =
            unsafe { to.part(tile.queries.clone(), tile.kv_head * width..(tile.kv_head + 1) * width) };
        for query in 0..tile.queries.len() {
            to.write_row(query, row(from, query, width), scale);
        }
    }
}
