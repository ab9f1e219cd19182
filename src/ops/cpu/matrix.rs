//! Bounds-checked views of matrices, for the kernels that index them without checks.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use rayon::prelude::*;

use super::int8;
use super::simd::{Element, LANES, Vector, prefetch};

/// 16 × 16 numbers, in whole cache lines.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Tile(pub [[f32; LANES]; LANES]);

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

/// What the elements of quantised panels are multiplied by.
#[derive(Clone, Copy)]
pub enum Scales<'a> {
    /// They are panels too, with one row for each `block` rows.
    Fp8 { values: &'a [f32], block: usize },
    /// These hold the elements too, in an order of their own.
    Int8(int8::Panels<'a>),
}

impl<'a, E: Element> Matrix<'a, E> {
    pub fn new(data: &'a [E], rows: usize, cols: usize) -> Self {
        Self::strided(data, rows, cols, cols)
    }

    pub fn strided(data: &'a [E], rows: usize, cols: usize, step: usize) -> Self {
        assert!(rows == 0 || (rows - 1) * step + cols <= data.len(), "a matrix is larger than its buffer");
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
        assert!(rows * cols.next_multiple_of(LANES) <= data.len(), "the panels are larger than their buffer");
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

    /// Its int8 form, if it has one that a matmul can read in this direction.
    pub fn int8(&self) -> Option<int8::Panels<'a>> {
        match self.scales {
            Some(Scales::Int8(panels)) if !self.transposed => Some(panels),
            _ => None,
        }
    }

    /// The FP8 scales, starting with that of the stored form's element (r, c).
    #[inline(always)]
    fn fp8_scales(&self, values: &'a [f32], block: usize, r: usize, c: usize) -> &'a [f32] {
        let blocks = (self.jump / LANES).div_ceil(block);
        &values[(c / LANES * blocks + r / block) * LANES + c % LANES..]
    }

    #[inline(always)]
    pub fn get(&self, row: usize, col: usize) -> f32 {
        let (r, c) = if self.transposed { (col, row) } else { (row, col) };
        match self.scales {
            None => self.at(row, col)[0].widen(),
            Some(Scales::Fp8 { values, block }) => {
                self.at(row, col)[0].widen() * self.fp8_scales(values, block, r, c)[0]
            }
            Some(Scales::Int8(panels)) => panels.get(r, c),
        }
    }

    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.cols);
        if self.is_scaled() || !self.transposed && self.jump != LANES {
            return out.iter_mut().enumerate().for_each(|(col, out)| *out = self.get(row, col));
        }
        let (from, step) = (self.at(row, 0), if self.transposed { self.step } else { 1 });
        for (col, out) in out.iter_mut().enumerate() {
            *out = from[col * step].widen();
        }
    }

    /// Its stored form: itself, or its transpose.
    pub fn stored(self) -> Self {
        if self.transposed { self.t() } else { self }
    }

    /// Its first rows and columns.
    pub fn cut(self, rows: usize, cols: usize) -> Self {
        assert!(rows <= self.rows && cols <= self.cols);
        Self { rows, cols, ..self }
    }

    /// Writes 16 × 16 values of the stored form from (r, c) on, which in panels are multiples of 16. Outside it they are 0.
    ///
    /// # Safety
    /// As for [`Vector`].
    #[inline(always)]
    pub unsafe fn read_tile<V: Vector>(&self, r: usize, c: usize, tile: &mut Tile) {
        let stored = self.stored();
        let lines = stored.rows.saturating_sub(r).min(LANES);
        let width = stored.cols.saturating_sub(c).min(LANES);
        if lines < LANES || width < LANES {
            tile.0 = [[0.0; LANES]; LANES];
        }
        if width < LANES {
            for line in 0..lines {
                (0..width).for_each(|lane| tile.0[line][lane] = stored.get(r + line, c + lane));
            }
            return;
        }
        let mut line = 0;
        while line < lines {
            let to = tile.0.as_flattened_mut().as_mut_ptr();
            // SAFETY: each load is of 16 elements of one row, and the tile has room for them.
            unsafe {
                match self.scales {
                    None => E::load::<V>(stored.at(r + line, c).as_ptr()).store(to.add(line * LANES)),
                    Some(Scales::Fp8 { values, block }) => {
                        let scales =
                            V::load_f32(self.fp8_scales(values, block, r + line, c)[..LANES].as_ptr());
                        let end = lines.min(line + block - (r + line) % block);
                        for line in line..end {
                            prefetch(stored.at(r + line, c).as_ptr().wrapping_add(128 * LANES));
                            E::load::<V>(stored.at(r + line, c).as_ptr())
                                .mul(scales)
                                .store(to.add(line * LANES));
                        }
                        line = end - 1;
                    }
                    Some(Scales::Int8(panels)) => return panels.read_lines::<V>(r, c, &mut tile.0[..lines]),
                }
            }
            line += 1;
        }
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
        assert_eq!(self.jump, LANES, "it is in panels already");
        out.par_chunks_mut(self.rows * LANES).enumerate().for_each(|(index, panel)| {
            let step = if self.transposed { 1 } else { self.step };
            for lane in 0..LANES.min(self.cols - index * LANES) {
                let column = self.at(0, index * LANES + lane);
                for row in 0..self.rows {
                    panel[row * LANES + lane] = column[row * step];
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
