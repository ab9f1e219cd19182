//! The innermost loops of the matmul.
//!
//! Each output is one chain of multiply-adds in rising k, whatever the tile's shape. That is why
//! a result depends on neither blocking, threads nor the number of rows.

use std::marker::PhantomData;

use super::simd::{Element, LANES, Vector, prefetch, wide};

/// How a kernel reads B and multiplies.
///
/// # Safety
/// As for [`Vector`].
pub trait Multiply<E> {
    type Vector: Vector;
    unsafe fn load(from: *const E) -> Self::Vector;
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
}

struct InF32<V>(PhantomData<V>);

impl<V: Vector, E: Element> Multiply<E> for InF32<V> {
    type Vector = V;

    #[inline(always)]
    unsafe fn load(from: *const E) -> V {
        unsafe { E::load(from) }
    }

    #[inline(always)]
    unsafe fn mul_add(a: V, b: V, sum: V) -> V {
        unsafe { a.mul_add(b, sum) }
    }
}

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
    pub unsafe fn run(&self) {
        wide!(V, unsafe { self.run_with::<InF32<V>>() })
    }

    /// # Safety
    /// As for [`Self::run`], in code that is compiled for M's instructions.
    #[inline(always)]
    pub unsafe fn run_with<M: Multiply<E>>(&self) {
        unsafe {
            match self.rows {
                1 => self.sweep::<M, 1>(),
                2 => self.sweep::<M, 2>(),
                3 => self.sweep::<M, 3>(),
                4 => self.sweep::<M, 4>(),
                5 => self.sweep::<M, 5>(),
                _ => self.sweep::<M, STRIP>(),
            }
        }
    }

    /// With B as panels of bf16, whose every two rows are read as one of pairs.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn in_pairs(self) -> Strip<f32> {
        let Self { rows, cols, depth, a, a_row, b, b_step, b_jump, c, c_row, add } = self;
        Strip {
            rows,
            cols,
            depth: depth / 2,
            a,
            a_row,
            b: b.cast(),
            b_step,
            b_jump: b_jump / 2,
            c,
            c_row,
            add,
        }
    }

    /// Covers the columns with the widest tiles that fit in registers.
    #[inline(always)]
    unsafe fn sweep<M: Multiply<E>, const R: usize>(mut self) {
        unsafe {
            while R * 4 <= M::Vector::ACCUMULATORS && self.cols >= 4 * LANES {
                self.tile::<M, R, 4>();
            }
            if R * 3 <= M::Vector::ACCUMULATORS && self.cols >= 3 * LANES {
                self.tile::<M, R, 3>();
            }
            while R * 2 <= M::Vector::ACCUMULATORS && self.cols >= 2 * LANES {
                self.tile::<M, R, 2>();
            }
            while self.cols >= LANES {
                self.tile::<M, R, 1>();
            }
            if self.cols > 0 {
                let mut edge = [[0.0; LANES]; R];
                if self.add {
                    for (r, row) in edge.iter_mut().enumerate() {
                        self.c.add(r * self.c_row).copy_to(row.as_mut_ptr(), self.cols);
                    }
                }
                Self { c: edge.as_mut_ptr().cast(), c_row: LANES, cols: LANES, ..self }.tile::<M, R, 1>();
                for (r, row) in edge.iter().enumerate() {
                    self.c.add(r * self.c_row).copy_from(row.as_ptr(), self.cols);
                }
            }
        }
    }

    /// Computes R rows of the next P panels, and moves past them.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    unsafe fn tile<M: Multiply<E>, const R: usize, const P: usize>(&mut self) {
        unsafe {
            let mut sums = [[M::Vector::splat(0.0); P]; R];
            for r in 0..R {
                // Each tile prefetches one more cache line of the next strip of A, and the tile of C below it.
                prefetch(self.a.wrapping_add((R + r) * self.a_row + self.cols - LANES));
                for p in 0..P {
                    prefetch(self.c.wrapping_add((R + r) * self.c_row + p * LANES));
                    if self.add {
                        sums[r][p] = M::Vector::load_f32(self.c.add(r * self.c_row + p * LANES));
                    }
                }
            }
            let mut a = self.a;
            let mut b = self.b;
            // Unrolling saves address arithmetic, which matters most when another thread shares the core.
            let rounds = if self.b_step == LANES { self.depth / UNROLL } else { 0 };
            for _ in 0..rounds {
                for k in 0..UNROLL {
                    self.step::<M, R, P>(&mut sums, a.add(k), b.add(k * LANES));
                }
                (a, b) = (a.wrapping_add(UNROLL), b.wrapping_add(UNROLL * LANES));
            }
            for k in 0..self.depth - rounds * UNROLL {
                self.step::<M, R, P>(&mut sums, a.add(k), b.add(k * self.b_step));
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
    unsafe fn step<M: Multiply<E>, const R: usize, const P: usize>(
        &self,
        sums: &mut [[M::Vector; P]; R],
        a: *const f32,
        b: *const E,
    ) {
        unsafe {
            let mut panels = [M::Vector::splat(0.0); P];
            for p in 0..P {
                panels[p] = M::load(b.add(p * self.b_jump));
                prefetch(b.wrapping_add(p * self.b_jump + PREFETCH_DISTANCE));
            }
            for r in 0..R {
                let value = M::Vector::splat(*a.add(r * self.a_row));
                for p in 0..P {
                    sums[r][p] = M::mul_add(value, panels[p], sums[r][p]);
                }
            }
        }
    }
}

const UNROLL: usize = 4;

/// The prefetch distance in a panel, in elements.
const PREFETCH_DISTANCE: usize = 32 * LANES;
