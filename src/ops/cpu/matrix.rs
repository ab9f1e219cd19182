//! Bounds-checked views of matrices, for the kernels that index them without checks.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use rayon::prelude::*;

use super::simd::{Element, LANES};

/// A matrix to read. Element (r, c) of the stored form lies at `r·step + (c / 16)·jump + c % 16`,
/// which covers both row-major matrices and panels; `transposed` views that form's transpose.
#[derive(Clone, Copy)]
pub struct Matrix<'a, E> {
    data: &'a [E],
    rows: usize,
    cols: usize,
    step: usize,
    jump: usize,
    transposed: bool,
    /// Whether the stored form's last group of 16 columns can be read whole.
    padded: bool,
    scales: Option<Scales<'a>>,
}

/// What the elements of panels are multiplied by. They are panels too, with one row for each `block` rows.
#[derive(Clone, Copy)]
pub struct Scales<'a> {
    pub values: &'a [f32],
    pub block: usize,
}

impl<'a, E: Element> Matrix<'a, E> {
    pub fn new(data: &'a [E], rows: usize, cols: usize) -> Self {
        Self::strided(data, rows, cols, cols)
    }

    pub fn strided(data: &'a [E], rows: usize, cols: usize, step: usize) -> Self {
        assert!(rows == 0 || (rows - 1) * step + cols <= data.len(), "a matrix outruns its memory");
        Self {
            data,
            rows,
            cols,
            step,
            jump: LANES,
            transposed: false,
            padded: cols.is_multiple_of(LANES),
            scales: None,
        }
    }

    /// Panels of 16 columns, each `[rows, 16]`: the form that a matmul reads fastest.
    pub fn panels(data: &'a [E], rows: usize, cols: usize) -> Self {
        assert!(rows * cols.next_multiple_of(LANES) <= data.len(), "panels outrun their memory");
        Self {
            data,
            rows,
            cols,
            step: LANES,
            jump: rows * LANES,
            transposed: false,
            padded: true,
            scales: None,
        }
    }

    pub fn scaled(self, scales: Option<Scales<'a>>) -> Self {
        Self { scales, ..self }
    }

    pub fn is_scaled(&self) -> bool {
        self.scales.is_some()
    }

    /// The scales from that of element (row, col) on, and how many rows of the stored form share them from there.
    #[inline(always)]
    pub fn scales_at(&self, row: usize, col: usize) -> Option<(&'a [f32], usize)> {
        let Scales { values, block } = self.scales?;
        let (r, c) = if self.transposed { (col, row) } else { (row, col) };
        let blocks = (self.jump / LANES).div_ceil(block);
        Some((&values[(c / LANES * blocks + r / block) * LANES + c % LANES..], block - r % block))
    }

    #[inline(always)]
    pub fn get(&self, row: usize, col: usize) -> f32 {
        let value = self.at(row, col)[0].widen();
        self.scales_at(row, col).map_or(value, |(scales, _)| value * scales[0])
    }

    pub fn t(self) -> Self {
        Self { rows: self.cols, cols: self.rows, transposed: !self.transposed, ..self }
    }

    pub fn dims(&self) -> (usize, usize) {
        (self.rows, self.cols)
    }

    pub fn is_transposed(&self) -> bool {
        self.transposed
    }

    /// Whether 16 consecutive columns can be used as they are loaded, at every multiple of 16.
    pub fn has_whole_vectors(&self) -> bool {
        !self.transposed && self.padded && !self.is_scaled()
    }

    /// The distances between the stored form's rows, and between its groups of 16 columns.
    pub fn strides(&self) -> (usize, usize) {
        (self.step, self.jump)
    }

    /// The memory from element (row, col) on.
    #[inline(always)]
    pub fn at(&self, row: usize, col: usize) -> &'a [E] {
        let (r, c) = if self.transposed { (col, row) } else { (row, col) };
        &self.data[r * self.step + c / LANES * self.jump + c % LANES..]
    }

    /// Copies it into the form that [`Matrix::panels`] views, and leaves the padding as it is.
    pub fn write_panels(self, out: &mut [E]) {
        out.par_chunks_mut(self.rows * LANES).enumerate().for_each(|(index, panel)| {
            for (row, lanes) in panel.chunks_exact_mut(LANES).enumerate() {
                for (lane, col) in lanes.iter_mut().zip(index * LANES..self.cols) {
                    *lane = self.at(row, col)[0];
                }
            }
        });
    }
}

/// A row-major matrix to write. Its memory may be uninitialised, so it hands out no references to it.
pub struct Out<'a> {
    start: *mut f32,
    rows: usize,
    cols: usize,
    step: usize,
    /// Whether the memory held numbers from the start, which may then be added to.
    initialised: bool,
    memory: PhantomData<&'a mut [f32]>,
}

// SAFETY: an `Out` is an exclusive borrow. A shared one gives access only through `part`, which is unsafe.
unsafe impl Send for Out<'_> {}
unsafe impl Sync for Out<'_> {}

impl<'a> Out<'a> {
    pub fn new(data: &'a mut [f32], rows: usize, cols: usize) -> Self {
        Self::strided(data, rows, cols, cols)
    }

    pub fn strided(data: &'a mut [f32], rows: usize, cols: usize, step: usize) -> Self {
        assert!(cols <= step && (rows == 0 || (rows - 1) * step + cols <= data.len()));
        Self { start: data.as_mut_ptr(), rows, cols, step, initialised: true, memory: PhantomData }
    }

    /// A matrix that takes up all of `data`, so that writing the one initialises the other.
    pub fn uninit(data: &'a mut [MaybeUninit<f32>], rows: usize, cols: usize) -> Self {
        assert_eq!(rows * cols, data.len());
        Self {
            start: data.as_mut_ptr().cast(),
            rows,
            cols,
            step: cols,
            initialised: false,
            memory: PhantomData,
        }
    }

    pub fn is_initialised(&self) -> bool {
        self.initialised
    }

    pub fn dims(&self) -> (usize, usize) {
        (self.rows, self.cols)
    }

    /// The first element, and the distance between rows.
    pub fn raw(&mut self) -> (*mut f32, usize) {
        (self.start, self.step)
    }

    /// Writes a whole row: `values` times `scale`.
    #[inline(always)]
    pub fn write_row(&mut self, row: usize, values: &[f32], scale: f32) {
        assert!(row < self.rows && values.len() == self.cols);
        // SAFETY: the row lies inside the borrowed memory, and only numbers are written to it.
        let to: &mut [MaybeUninit<f32>] =
            unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.step).cast(), self.cols) };
        for (to, value) in to.iter_mut().zip(values) {
            to.write(value * scale);
        }
    }

    /// A block of this matrix, for one thread to write.
    ///
    /// # Safety
    /// Parts that are alive at the same time must not overlap.
    pub unsafe fn part(&self, rows: Range<usize>, cols: Range<usize>) -> Out<'_> {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let start = self.start.wrapping_add(rows.start * self.step + cols.start);
        Out { start, rows: rows.len(), cols: cols.len(), ..*self }
    }
}
