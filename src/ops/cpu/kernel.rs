//! The innermost loops of the matmul.
//!
//! Each output is one chain of multiply-adds in rising k, whatever the tile's shape. That is why
//! a result depends on neither blocking, threads nor the number of rows.

use std::ops::Range;

use super::matrix::Matrix;
use super::simd::{Element, LANES, Vector, wide};

/// The most rows in a strip.
pub const STRIP: usize = 6;

/// `C (+)= A·B` for a few rows of A.
#[derive(Clone, Copy)]
pub struct Strip<E> {
    pub rows: usize,
    pub cols: usize,
    pub depth: usize,
    /// Element (r, k) lies at `a + r·a_row + k`.
    pub a: *const f32,
    pub a_row: usize,
    /// Sixteen columns from (k, 16p) lie at `b + k·b_step + p·b_jump`, also in the last, partial group.
    pub b: *const E,
    pub b_step: usize,
    pub b_jump: usize,
    pub c: *mut f32,
    pub c_row: usize,
    pub add: bool,
}

impl<E: Element> Strip<E> {
    /// # Safety
    /// The pointers must be valid as the fields describe.
    #[inline(never)]
    pub unsafe fn run(self) {
        wide!(V, unsafe {
            match self.rows {
                1 => self.sweep::<V, 1>(),
                2 => self.sweep::<V, 2>(),
                3 => self.sweep::<V, 3>(),
                4 => self.sweep::<V, 4>(),
                5 => self.sweep::<V, 5>(),
                _ => self.sweep::<V, STRIP>(),
            }
        })
    }

    /// Covers the columns with the widest tiles that fit in registers.
    #[inline(always)]
    unsafe fn sweep<V: Vector, const R: usize>(mut self) {
        unsafe {
            while R * 4 <= V::ACCUMULATORS && self.cols >= 4 * LANES {
                self.tile::<V, R, 4>();
            }
            while R * 2 <= V::ACCUMULATORS && self.cols >= 2 * LANES {
                self.tile::<V, R, 2>();
            }
            while self.cols >= LANES {
                self.tile::<V, R, 1>();
            }
            if self.cols > 0 {
                let mut edge = [[0.0; LANES]; R];
                for (r, row) in edge.iter_mut().enumerate().filter(|_| self.add) {
                    self.c.add(r * self.c_row).copy_to(row.as_mut_ptr(), self.cols);
                }
                Self { c: edge.as_mut_ptr().cast(), c_row: LANES, cols: LANES, ..self }.tile::<V, R, 1>();
                for (r, row) in edge.iter().enumerate() {
                    self.c.add(r * self.c_row).copy_from(row.as_ptr(), self.cols);
                }
            }
        }
    }

    /// Computes R rows of the next P panels, and moves past them.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    unsafe fn tile<V: Vector, const R: usize, const P: usize>(&mut self) {
        unsafe {
            let mut sums = [[V::splat(0.0); P]; R];
            for r in 0..R {
                // A line of the next tile of C, and with each tile one more of the next strip of A.
                prefetch(self.c.wrapping_add(r * self.c_row + (P + 1) * LANES - 1));
                prefetch(self.a.wrapping_add((R + r) * self.a_row + self.cols - LANES));
                for p in 0..P {
                    if self.add {
                        sums[r][p] = V::load_f32(self.c.add(r * self.c_row + p * LANES));
                    }
                }
            }
            let mut a = self.a;
            let mut b = self.b;
            // Unrolled, the loop spends its instructions on numbers rather than on addresses. That counts
            // most when another thread shares the core.
            let rounds = if self.b_step == LANES { self.depth / UNROLL } else { 0 };
            for _ in 0..rounds {
                for k in 0..UNROLL {
                    self.step(&mut sums, a.add(k), b.add(k * LANES));
                }
                (a, b) = (a.wrapping_add(UNROLL), b.wrapping_add(UNROLL * LANES));
            }
            for k in 0..self.depth - rounds * UNROLL {
                self.step(&mut sums, a.add(k), b.add(k * self.b_step));
            }
            for r in 0..R {
                for p in 0..P {
                    sums[r][p].store(self.c.add(r * self.c_row + p * LANES));
                }
            }
        }
        self.b = self.b.wrapping_add(P * self.b_jump);
        self.c = self.c.wrapping_add(P * LANES);
        self.cols -= P * LANES;
    }

    /// Adds one column of A times one row of B.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    unsafe fn step<V: Vector, const R: usize, const P: usize>(
        &self,
        sums: &mut [[V; P]; R],
        a: *const f32,
        b: *const E,
    ) {
        unsafe {
            let mut panels = [V::splat(0.0); P];
            for p in 0..P {
                panels[p] = E::load(b.add(p * self.b_jump));
                prefetch(b.wrapping_add(p * self.b_jump + AHEAD));
            }
            for r in 0..R {
                let value = V::splat(*a.add(r * self.a_row));
                for p in 0..P {
                    sums[r][p] = value.mul_add(panels[p], sums[r][p]);
                }
            }
        }
    }
}

const UNROLL: usize = 4;

/// How many elements of a panel are requested before they are needed.
const AHEAD: usize = 32 * LANES;

#[inline(always)]
fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// Copies a block of `b`, whose corner lies at multiples of 16, into f32 panels padded with zeros.
#[inline(never)]
pub fn pack<E: Element>(b: Matrix<E>, rows: Range<usize>, cols: Range<usize>, out: &mut [f32]) {
    assert!(rows.start.is_multiple_of(LANES) && cols.start.is_multiple_of(LANES));
    assert!(rows.end <= b.dims().0 && cols.end <= b.dims().1);
    assert!(out.len() >= rows.len() * cols.len().next_multiple_of(LANES));
    let (step, _) = b.strides();
    let whole_rows = rows.len() / LANES * LANES;
    let whole_cols = cols.len() / LANES * LANES;
    let place = |row: usize, col: usize| col / LANES * LANES * rows.len() + row * LANES + col % LANES;
    let to = out.as_mut_ptr();
    // Follow the source's memory, so that the processor's prefetcher can follow too.
    let panel_by_panel = b.is_transposed() != (step == LANES);
    let (outer, inner) = if panel_by_panel { (whole_cols, whole_rows) } else { (whole_rows, whole_cols) };
    // SAFETY: each 16 × 16 block lies inside `b` and `out`, by the assertions above.
    wide!(V, unsafe {
        for i in (0..outer).step_by(LANES) {
            for j in (0..inner).step_by(LANES) {
                let (row, col) = if panel_by_panel { (j, i) } else { (i, j) };
                let from = b.at(rows.start + row, cols.start + col).as_ptr();
                let to = to.add(place(row, col));
                if b.is_scaled() {
                    let mut tile = [0.0; LANES * LANES];
                    let lines = if b.is_transposed() { tile.as_mut_ptr() } else { to };
                    scaled_tile::<V, E>(&b, rows.start + row, cols.start + col, lines);
                    if b.is_transposed() {
                        V::transpose(tile.as_ptr(), LANES, to, LANES);
                    }
                } else if b.is_transposed() {
                    V::transpose(from, step, to, LANES);
                } else {
                    for line in 0..LANES {
                        E::load::<V>(from.add(line * step)).store(to.add(line * LANES));
                    }
                }
            }
        }
    });
    out[place(0, whole_cols)..place(0, cols.len().next_multiple_of(LANES))].fill(0.0);
    for col in 0..cols.len() {
        for row in if col < whole_cols { whole_rows } else { 0 }..rows.len() {
            out[place(row, col)] = b.get(rows.start + row, cols.start + col);
        }
    }
}

/// Writes the 16 × 16 elements of scaled panels from (row, col) on, as they lie in the stored form.
///
/// # Safety
/// They must lie inside `b`, at multiples of 16, and `to` must have room for them.
#[inline(always)]
unsafe fn scaled_tile<V: Vector, E: Element>(b: &Matrix<E>, row: usize, col: usize, to: *mut f32) {
    let from = b.at(row, col).as_ptr();
    let mut line = 0;
    while line < LANES {
        let (row, col) = if b.is_transposed() { (row, col + line) } else { (row + line, col) };
        let (scales, lines) = b.scales_at(row, col).expect("the panels are scaled");
        unsafe {
            let scales = V::load_f32(scales[..LANES].as_ptr());
            for line in line..LANES.min(line + lines) {
                prefetch(from.wrapping_add(line * LANES + 4 * AHEAD));
                E::load::<V>(from.add(line * LANES)).mul(scales).store(to.add(line * LANES));
            }
        }
        line += lines;
    }
}

/// Copies a block of the transposed matrix `a` into rows that are `out_row` apart.
#[inline(never)]
pub fn gather(a: Matrix<f32>, rows: Range<usize>, cols: Range<usize>, out: &mut [f32], out_row: usize) {
    assert!(a.is_transposed() && rows.end <= a.dims().0 && cols.end <= a.dims().1);
    assert!(cols.len() <= out_row && out.len() >= rows.len() * out_row);
    let (step, _) = a.strides();
    let whole_rows = rows.len() / LANES * LANES;
    let whole_cols = cols.len() / LANES * LANES;
    let to = out.as_mut_ptr();
    // SAFETY: each 16 × 16 block lies inside `a` and `out`, by the assertions above.
    wide!(V, unsafe {
        for col in (0..whole_cols).step_by(LANES) {
            for row in (0..whole_rows).step_by(LANES) {
                let from = a.at(rows.start + row, cols.start + col).as_ptr();
                V::transpose(from, step, to.add(row * out_row + col), out_row);
            }
        }
    });
    for row in 0..rows.len() {
        for col in if row < whole_rows { whole_cols } else { 0 }..cols.len() {
            out[row * out_row + col] = a.at(rows.start + row, cols.start + col)[0];
        }
    }
}
