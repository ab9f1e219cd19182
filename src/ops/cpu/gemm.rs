//! The matmul `C (+)= A·B`: its blocking for the caches, and its split over threads.
//!
//! A is f32 and row-major, or the transpose of such a matrix. B may be any [`Matrix`].

use std::cell::RefCell;
use std::ops::Range;
use std::time::Instant;

use rayon::prelude::*;

use super::kernel::{STRIP, Strip, gather, pack};
use super::matrix::{Matrix, Out};
use super::memory::{assume_init, uninit};
use super::simd::{Element, LANES};

/// A packed block of B is at most `DEPTH × WIDTH`, and stays in the L2 cache.
const DEPTH: usize = 288;
const WIDTH: usize = 288;
/// Rows of a transposed A that are gathered at a time: whole strips and whole panels.
const HEIGHT: usize = 48;
/// Up to this many rows, B is read where it lies, since a packed copy would hardly be reused.
const FEW_ROWS: usize = 4 * STRIP;
/// Panels are also read where they lie while A has no more elements than this, and so stays in the L2 cache.
const SMALL_A: usize = 112 << 10;
/// Rows that are worth packing B once more for.
const TASK_ROWS: usize = 192;
/// Multiply-adds that are worth a second thread.
const WORTH_SPLITTING: usize = 1 << 16;

/// `A·B` in new memory, on all threads.
pub fn matmul<E: Element>(a: Matrix<f32>, b: Matrix<E>) -> Vec<f32> {
    let rows = a.dims().0;
    let cols = b.dims().1;
    let mut c = uninit(rows * cols);
    parallel(Out::uninit(&mut c, rows, cols), a, b, false);
    // SAFETY: `parallel` wrote all of C.
    unsafe { assume_init(c) }
}

/// Writes every element of C, on all threads. It reads C only with `add`.
pub fn parallel<E: Element>(c: Out, a: Matrix<f32>, b: Matrix<E>, add: bool) {
    let (m, n, k) = checked_dims(&c, &a, &b, add);
    let threads = rayon::current_num_threads();
    if threads == 1 || m * n * k < WORTH_SPLITTING {
        return block(c, a, b, (0, 0), add, false);
    }
    // Each task packs its own columns of B, so columns are split first. Rows are split to have several tasks
    // for each thread, since shared cores do not run equally fast.
    let column_tasks = n.div_ceil(WIDTH);
    let wanted = if a.is_transposed() { threads } else { 8 * threads };
    let row_tasks = wanted.div_ceil(column_tasks).min(m / TASK_ROWS).max(1);
    let column_tasks = (column_tasks * row_tasks).next_multiple_of(threads).div_ceil(row_tasks);
    let rows = split(0..m, row_tasks, HEIGHT);
    let cols = split(0..n, column_tasks, LANES);
    let tasks: Vec<_> = rows.flat_map(|rows| cols.clone().map(move |cols| (rows.clone(), cols))).collect();
    tasks.into_par_iter().with_max_len(1).for_each(|(rows, cols)| {
        let corner = (rows.start, cols.start);
        // SAFETY: the tasks tile C without overlap.
        block(unsafe { c.part(rows, cols) }, a, b, corner, add, false);
    });
}

/// The same on this thread.
pub fn serial<E: Element>(c: Out, a: Matrix<f32>, b: Matrix<E>, add: bool) {
    checked_dims(&c, &a, &b, add);
    block(c, a, b, (0, 0), add, false);
}

/// `A·Aᵀ`, of which it computes one half and mirrors that.
pub fn gram(a: Matrix<f32>) -> Vec<f32> {
    let side = a.dims().0;
    let mut c = uninit(side * side);
    let whole = Out::uninit(&mut c, side, side);
    checked_dims(&whole, &a, &a.t(), false);
    let tasks = Vec::from_iter(split(0..side, side.div_ceil(WIDTH), LANES));
    tasks.into_par_iter().rev().with_max_len(1).for_each(|cols| {
        // SAFETY: the tasks have different columns.
        block(unsafe { whole.part(0..cols.end, cols.clone()) }, a, a.t(), (0, cols.start), false, true);
    });
    for first in (0..side).step_by(LANES) {
        for row in first..side {
            (first..row.min(first + LANES)).for_each(|col| c[row * side + col] = c[col * side + row]);
        }
    }
    // SAFETY: the tasks wrote the diagonal and all above it, and the rest is a copy of that.
    unsafe { assume_init(c) }
}

/// This machine's matmul speed in FLOP/s, from a probe of a few milliseconds.
pub fn matmul_rate() -> f64 {
    const N: usize = 384;
    let a = vec![0.5f32; N * N];
    let mut c = vec![0.0; N * N];
    let seconds = (0..16).map(|_| {
        let start = Instant::now();
        parallel(Out::new(&mut c, N, N), Matrix::new(&a, N, N), Matrix::new(&a, N, N), false);
        start.elapsed().as_secs_f64()
    });
    2.0 * (N * N * N) as f64 / seconds.fold(f64::INFINITY, f64::min)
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

/// At most `parts` nearly equal pieces of `range`, each starting at a multiple of `unit` from its start.
fn split(range: Range<usize>, parts: usize, unit: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let units = range.len().div_ceil(unit);
    let Range { start, end } = range;
    let parts = parts.min(units);
    let edge = move |part: usize| end.min(start + units * part / parts * unit);
    (0..parts).map(move |part| edge(part)..edge(part + 1))
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([f32; LANES]);

thread_local! {
    static SCRATCH: RefCell<Vec<CacheLine>> =
        RefCell::new(vec![CacheLine([0.0; LANES]); DEPTH * (WIDTH + HEIGHT) / LANES]);
}

/// Computes the block `c` of C, which starts at row `top` and column `left`. With `upper`, it may leave out
/// what lies below C's diagonal.
fn block<E: Element>(
    mut c: Out,
    a: Matrix<f32>,
    b: Matrix<E>,
    (top, left): (usize, usize),
    add: bool,
    upper: bool,
) {
    let (m, n) = c.dims();
    let k = a.dims().1;
    let (c, c_row) = c.raw();
    let a_step = a.strides().0;
    let (b_step, b_jump) = b.strides();
    let small = m <= FEW_ROWS || b_step == LANES && m * k <= SMALL_A;
    if small && !a.is_transposed() && b.has_whole_vectors() {
        for cols in split(0..n, if m <= STRIP { 1 } else { n.div_ceil(4 * LANES) }, 4 * LANES) {
            for row in (0..m).step_by(STRIP) {
                let strip = Strip {
                    rows: STRIP.min(m - row),
                    cols: cols.len(),
                    depth: k,
                    a: a.at(top + row, 0).as_ptr(),
                    a_row: a_step,
                    b: b.at(0, left + cols.start).as_ptr(),
                    b_step,
                    b_jump,
                    c: c.wrapping_add(row * c_row + cols.start),
                    c_row,
                    add,
                };
                // SAFETY: the strip lies inside the three views, and B has whole vectors.
                unsafe { strip.run() };
            }
        }
        return;
    }
    SCRATCH.with_borrow_mut(|scratch| {
        // SAFETY: a cache line is 16 floats and nothing else.
        let scratch =
            unsafe { std::slice::from_raw_parts_mut(scratch.as_mut_ptr().cast(), scratch.len() * LANES) };
        let (packed_b, packed_a) = scratch.split_at_mut(DEPTH * WIDTH);
        for cols in split(0..n, n.div_ceil(WIDTH), LANES) {
            for depth in split(0..k, k.div_ceil(DEPTH), LANES) {
                pack(b, depth.clone(), left + cols.start..left + cols.end, packed_b);
                for row in (0..m).step_by(STRIP) {
                    let (a, a_row) = if a.is_transposed() {
                        if row % HEIGHT == 0 {
                            gather(a, top + row..top + m.min(row + HEIGHT), depth.clone(), packed_a, DEPTH);
                        }
                        (packed_a[row % HEIGHT * DEPTH..].as_ptr(), DEPTH)
                    } else {
                        (a.at(top + row, depth.start).as_ptr(), a_step)
                    };
                    let skipped =
                        if upper { (top + row).saturating_sub(left + cols.start) / LANES * LANES } else { 0 };
                    let strip = Strip {
                        rows: STRIP.min(m - row),
                        cols: cols.len() - skipped,
                        depth: depth.len(),
                        a,
                        a_row,
                        b: packed_b[skipped * depth.len()..].as_ptr(),
                        b_step: LANES,
                        b_jump: depth.len() * LANES,
                        c: c.wrapping_add(row * c_row + cols.start + skipped),
                        c_row,
                        add: add || depth.start > 0,
                    };
                    // SAFETY: the strip lies inside C, A or its gathered copy, and the packed B.
                    unsafe { strip.run() };
                }
            }
        }
    });
}
