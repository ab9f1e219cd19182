//! The matmul `C (+)= A·B`, and its blocking for the caches.
//!
//! A is f32 and row-major, or the transpose of such a matrix. B may be any [`Matrix`].

use std::cell::RefCell;

use candle_core::DType;
use rayon::prelude::*;

use super::int8;
use super::kernel::{STRIP, Strip};
use super::matrix::{Matrix, Out, Tile};
use super::memory::{assume_init, uninit};
use super::pack::Operands;
use super::simd::{Element, LANES};
use super::tasks::{HEIGHT, Tasks, split};

/// Up to this many rows of A, B is read in place, since a packed copy would hardly be reused.
const FEW_ROWS: usize = 4 * STRIP;
/// A B in panels is also read in place while A has at most this many 32-bit words, and so stays in the L2 cache.
const SMALL_A: usize = 112 << 10;
/// With AVX-512, panels are read in place for any number of rows, in groups of about this many words of A.
const GROUP_WORDS: usize = 64 << 10;
/// That holds only while a row of A has at most this many words.
const LONGEST_IN_PLACE: usize = 3072;

/// Whether the processor has AVX-512, and with it a larger L2 cache.
fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    if super::simd::level() == super::simd::Level::Avx512 {
        return true;
    }
    false
}

/// The most rows and columns of a packed block of B, which stays in the L2 cache.
fn block_size() -> (usize, usize) {
    if has_avx512() { (384, 384) } else { (288, 288) }
}

/// A matmul's precision and kernels.
#[derive(Debug, Clone, Copy)]
pub struct Gemm {
    pub operands: Operands,
    /// For a B in int8.
    pub int8: fn() -> int8::Kernel,
}

impl Gemm {
    /// `A·B` in new memory, on all threads.
    pub fn matmul<E: Element>(self, a: Matrix<f32>, b: Matrix<E>) -> Vec<f32> {
        let rows = a.dims().0;
        let cols = b.dims().1;
        let mut c = uninit(rows * cols);
        self.parallel(Out::uninit(&mut c, rows, cols), a, b, false);
        // SAFETY: `parallel` wrote all of C.
        unsafe { assume_init(c) }
    }

    /// Writes every element of C, on all threads. It reads C only with `add`.
    pub fn parallel<E: Element>(self, c: Out, a: Matrix<f32>, b: Matrix<E>, add: bool) {
        let dims @ (m, _, k) = checked_dims(&c, &a, &b, add);
        let words = k / self.operands.per_word();
        let width = block_size().1;
        if let Some(weights) = b.int8() {
            let kernel = (self.int8)();
            let rows = kernel.quantize(a);
            Tasks::by_columns(dims, width, true)
                .run(c, |c, corner| kernel.multiply(c, &rows, weights, corner, add));
        } else if has_avx512()
            && m >= 2 * HEIGHT
            && words <= LONGEST_IN_PLACE
            && !a.is_transposed()
            && b.strides().0 == LANES
            && self.reads_in_place(&b, 1)
        {
            Tasks::by_rows(dims, (GROUP_WORDS / words).max(HEIGHT))
                .run(c, |c, corner| self.block_in_place(c, a, b, corner, add));
        } else {
            Tasks::by_columns(dims, width, !a.is_transposed())
                .run(c, |c, corner| self.block(c, a, b, corner, add, false));
        }
    }

    /// The same on this thread.
    pub fn serial(self, c: Out, a: Matrix<f32>, b: Matrix<f32>, add: bool) {
        checked_dims(&c, &a, &b, add);
        self.block(c, a, b, (0, 0), add, false);
    }

    /// `A·Aᵀ`, of which it computes one half and mirrors that.
    pub fn gram(self, a: Matrix<f32>) -> Vec<f32> {
        let side = a.dims().0;
        let mut c = uninit(side * side);
        let whole = Out::uninit(&mut c, side, side);
        checked_dims(&whole, &a, &a.t(), false);
        let width = block_size().1;
        let tasks = Vec::from_iter(split(0..side, side.div_ceil(width), unit(width)));
        tasks.into_par_iter().rev().with_max_len(1).for_each(|cols| {
            // SAFETY: the tasks have different columns.
            self.block(
                unsafe { whole.part(0..cols.end, cols.clone()) },
                a,
                a.t(),
                (0, cols.start),
                false,
                true,
            );
        });
        // SAFETY: the tasks wrote the diagonal and all above it, and the rest is a copy of that.
        unsafe {
            mirror(c.as_mut_ptr().cast(), side);
            assume_init(c)
        }
    }

    /// Computes the block `c` of C, which starts at row `top` and column `left`. With `upper`, it may leave out
    /// what lies below C's diagonal.
    fn block<E: Element>(
        self,
        mut c: Out,
        a: Matrix<f32>,
        b: Matrix<E>,
        (top, left): (usize, usize),
        add: bool,
        upper: bool,
    ) {
        let operands = self.operands;
        let (m, n) = c.dims();
        let k = a.dims().1;
        if m == 0 {
            return;
        } else if !a.is_transposed() && self.reads_in_place(&b, m) {
            return self.block_in_place(c, a, b, (top, left), add);
        }
        let (c, c_row) = c.raw();
        let (most_words, width) = block_size();
        let most_depth = most_words * operands.per_word();
        let packs_a = a.is_transposed() || operands != Operands::F32;
        // An odd number of cache lines keeps A's rows out of each other's cache sets.
        let line = ((most_words / LANES) | 1) * LANES;
        with_scratch(most_words * width + HEIGHT * line, |scratch| {
            let (packed_b, packed_a) = scratch.split_at_mut(most_words * width);
            for cols in split(0..n, n.div_ceil(width), unit(width)) {
                for depth in split(0..k, k.div_ceil(most_depth), LANES * operands.per_word()) {
                    operands.pack_right(b, depth.clone(), left + cols.start..left + cols.end, packed_b);
                    let padded = operands.padded(depth.len());
                    for row in (0..m).step_by(STRIP) {
                        let (a, a_row) = if packs_a {
                            if row % HEIGHT == 0 {
                                operands.pack_left(
                                    a,
                                    top + row..top + m.min(row + HEIGHT),
                                    depth.clone(),
                                    packed_a,
                                    line,
                                );
                            }
                            (packed_a[row % HEIGHT * line..].as_ptr(), line)
                        } else {
                            (a.at(top + row, depth.start).as_ptr(), a.strides().0)
                        };
                        let skipped = if upper {
                            (top + row).saturating_sub(left + cols.start) / LANES * LANES
                        } else {
                            0
                        };
                        assert!(skipped < cols.len(), "a task of a Gram matrix is wider than a block");
                        let strip = Strip {
                            rows: STRIP.min(m - row),
                            cols: cols.len() - skipped,
                            depth: depth.len().div_ceil(operands.per_word()),
                            a,
                            a_row,
                            b: packed_b[skipped * padded..].as_ptr(),
                            b_step: LANES,
                            b_jump: padded * LANES,
                            c: c.wrapping_add(row * c_row + cols.start + skipped),
                            c_row,
                            add: add || depth.start > 0,
                        };
                        // SAFETY: the strip lies inside C, A or its packed copy, and the packed B.
                        unsafe {
                            match operands {
                                #[cfg(target_arch = "x86_64")]
                                Operands::Pairs => run_pairs::<false>(&strip),
                                _ => strip.run(),
                            }
                        }
                    }
                }
            }
        });
    }

    /// Whether B is better read in place than packed, for this many rows of A. In bf16 that needs bf16 panels, which
    /// are already rounded.
    fn reads_in_place<E: Element>(self, b: &Matrix<E>, rows: usize) -> bool {
        let k = b.dims().0;
        let per_word = self.operands.per_word();
        let is_panels = b.strides().0 == LANES;
        let is_small = rows <= FEW_ROWS || is_panels && rows * k <= SMALL_A * per_word;
        let is_rounded = E::DTYPE == DType::BF16 && is_panels && k.is_multiple_of(per_word);
        is_small && b.has_whole_vectors() && (self.operands == Operands::F32 || is_rounded)
    }

    fn block_in_place<E: Element>(
        self,
        mut c: Out,
        a: Matrix<f32>,
        b: Matrix<E>,
        (top, left): (usize, usize),
        add: bool,
    ) {
        let operands = self.operands;
        let (m, n) = c.dims();
        let k = a.dims().1;
        let (c, c_row) = c.raw();
        let (b_step, b_jump) = b.strides();
        let sweep = |a: &[f32], a_row: usize| {
            for cols in split(0..n, if m <= STRIP { 1 } else { n.div_ceil(4 * LANES) }, 4 * LANES) {
                for row in (0..m).step_by(STRIP) {
                    let strip = Strip {
                        rows: STRIP.min(m - row),
                        cols: cols.len(),
                        depth: k,
                        a: a[row * a_row..].as_ptr(),
                        a_row,
                        b: b.at(0, left + cols.start).as_ptr(),
                        b_step,
                        b_jump,
                        c: c.wrapping_add(row * c_row + cols.start),
                        c_row,
                        add,
                    };
                    // SAFETY: the strip lies inside the three views, and B has whole vectors.
                    unsafe {
                        match operands {
                            #[cfg(target_arch = "x86_64")]
                            Operands::Pairs => run_pairs::<true>(&strip.in_pairs()),
                            _ => strip.run(),
                        }
                    }
                }
            }
        };
        if operands == Operands::F32 {
            return sweep(a.at(top, 0), a.strides().0);
        }
        let line = operands.padded(k) + LANES;
        with_scratch(m.next_multiple_of(LANES) * line, |packed| {
            operands.pack_left(a, top..top + m, 0..k, packed, line);
            sweep(packed, line);
        });
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(never)]
unsafe fn run_pairs<const PLAIN: bool>(strip: &Strip<f32>) {
    use super::bf16::native::{InPairs, with_bf16};
    unsafe {
        with_bf16(
            #[inline(always)]
            || strip.run_with::<InPairs<PLAIN>>(),
        )
    }
}

/// The columns of the widest tile that blocks of this width hold whole.
fn unit(width: usize) -> usize {
    if width.is_multiple_of(4 * LANES) { 4 * LANES } else { LANES }
}

/// Copies what lies above the diagonal of a square matrix to below it.
///
/// # Safety
/// `c` must be valid for the whole matrix, and written from the diagonal on.
unsafe fn mirror(c: *mut f32, side: usize) {
    use super::simd::{Vector, wide};

    let whole = side / LANES * LANES;
    wide!(V, unsafe {
        for row in (0..whole).step_by(LANES) {
            for col in (0..row).step_by(LANES) {
                V::transpose(c.add(col * side + row).cast_const(), side, c.add(row * side + col), side);
            }
        }
        for row in 0..side {
            for col in if row < whole { row / LANES * LANES } else { 0 }..row {
                *c.add(row * side + col) = *c.add(col * side + row);
            }
        }
    })
}

fn checked_dims<E: Element>(c: &Out, a: &Matrix<f32>, b: &Matrix<E>, add: bool) -> (usize, usize, usize) {
    let (m, k) = a.dims();
    let (_, n) = b.dims();
    assert!(
        k > 0 && b.dims().0 == k && c.dims() == (m, n),
        "{:?} = {:?} x {:?}",
        c.dims(),
        a.dims(),
        b.dims()
    );
    assert_eq!(a.strides().1, LANES, "the left operand cannot be in panels");
    assert!(!add || c.is_initialised(), "a matmul cannot add to uninitialised memory");
    (m, n, k)
}

/// Calls `work` with this many floats of thread-local scratch memory, aligned to a cache line.
fn with_scratch(floats: usize, work: impl FnOnce(&mut [f32])) {
    thread_local! {
        static SCRATCH: RefCell<Vec<Tile>> = const { RefCell::new(Vec::new()) };
    }
    SCRATCH.with_borrow_mut(|tiles| {
        let needed = floats.div_ceil(LANES * LANES);
        if tiles.len() < needed {
            tiles.resize(needed, Tile::default());
        }
        // SAFETY: a tile is 256 floats and nothing else.
        work(unsafe { std::slice::from_raw_parts_mut(tiles.as_mut_ptr().cast(), floats) })
    });
}
