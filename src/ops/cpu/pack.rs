//! Copying blocks of a matmul's operands into the form that its kernel reads.

use std::ops::Range;

use super::bf16;
use super::matrix::{Matrix, Tile};
use super::simd::{Element, LANES, Vector, wide};

/// What a matmul multiplies. Its sums are always f32.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operands {
    F32,
    /// Rounded to bf16, and held in f32.
    Rounded,
    /// Rounded to bf16, with each two neighbours in k in the place of one f32.
    #[cfg(target_arch = "x86_64")]
    Pairs,
}

impl Operands {
    /// How many numbers take the place of one f32.
    pub fn per_word(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Pairs => 2,
            _ => 1,
        }
    }

    /// The words that `depth` steps of k take, rounded up to whole tiles.
    pub fn padded(self, depth: usize) -> usize {
        depth.div_ceil(self.per_word()).next_multiple_of(LANES)
    }

    /// Copies a block of B into panels of 16 columns, each with [`Self::padded`] rows.
    pub fn pack_right<E: Element>(
        self,
        b: Matrix<E>,
        depth: Range<usize>,
        cols: Range<usize>,
        out: &mut [f32],
    ) {
        let words = self.padded(depth.len());
        let tiles = [words / LANES, cols.len().div_ceil(LANES)];
        let block =
            Block { corner: [depth.start, cols.start], tiles, k_axis: 0, line: LANES, jump: words * LANES };
        block.copy(self, b.cut(depth.end, b.dims().1), out);
    }

    /// Copies a block of A into rows that are `line` apart.
    pub fn pack_left(
        self,
        a: Matrix<f32>,
        rows: Range<usize>,
        depth: Range<usize>,
        out: &mut [f32],
        line: usize,
    ) {
        let tiles = [rows.len().div_ceil(LANES), self.padded(depth.len()) / LANES];
        let block = Block { corner: [rows.start, depth.start], tiles, k_axis: 1, line, jump: LANES };
        block.copy(self, a.cut(rows.end, depth.end), out);
    }
}

/// Tiles of 16 × 16 words. Row r of tile (i, j) goes to `(16·i + r)·line + j·jump`.
#[derive(Clone, Copy)]
struct Block {
    corner: [usize; 2],
    tiles: [usize; 2],
    k_axis: usize,
    line: usize,
    jump: usize,
}

impl Block {
    #[inline(never)]
    fn copy<E: Element>(self, operands: Operands, matrix: Matrix<E>, out: &mut [f32]) {
        // Panels can be read only from the start of a vector.
        let is_aligned = self.corner.iter().all(|at| at.is_multiple_of(LANES));
        assert!(
            (is_aligned || matrix.strides().1 == LANES && !matrix.is_scaled()) && !self.tiles.contains(&0)
        );
        assert!(
            (LANES * self.tiles[0] - 1) * self.line + (self.tiles[1] - 1) * self.jump + LANES <= out.len()
        );
        let out = out.as_mut_ptr();
        // SAFETY: every tile lies inside `out`, by the assertion above; and `Pairs` is chosen only where it is supported.
        unsafe {
            match operands {
                #[cfg(target_arch = "x86_64")]
                Operands::Pairs => bf16::native::with_bf16(
                    #[inline(always)]
                    || self.copy_pairs(matrix, out),
                ),
                _ => wide!(V, self.copy_words::<V, E>(matrix, operands == Operands::Rounded, out)),
            }
        }
    }

    /// Visits the tiles as they lie in the source's memory, so that the processor's prefetcher can follow. `visit`
    /// gets a tile's corner in the stored form, and its place in the output. A tile has `depth` steps of k.
    #[inline(always)]
    fn for_each_tile<E: Element>(
        self,
        matrix: &Matrix<E>,
        depth: usize,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        let by_columns = matrix.is_transposed() != (matrix.strides().0 == LANES);
        let [outer, inner] = if by_columns { [self.tiles[1], self.tiles[0]] } else { self.tiles };
        let [height, width] = if self.k_axis == 0 { [depth, LANES] } else { [LANES, depth] };
        for first in 0..outer {
            for second in 0..inner {
                let (i, j) = if by_columns { (second, first) } else { (first, second) };
                let (row, col) = (self.corner[0] + i * height, self.corner[1] + j * width);
                let (r, c) = if matrix.is_transposed() { (col, row) } else { (row, col) };
                visit(r, c, i * LANES * self.line + j * self.jump);
            }
        }
    }

    #[inline(always)]
    unsafe fn copy_words<V: Vector, E: Element>(self, matrix: Matrix<E>, rounds: bool, out: *mut f32) {
        let stored = matrix.stored();
        let mut staged = Tile::default();
        self.for_each_tile(
            &matrix,
            LANES,
            #[inline(always)]
            |r, c, place| unsafe {
                let to = out.add(place);
                if is_plain(&stored, r + LANES, c + LANES) {
                    self.write::<V, E>(
                        stored.at(r, c).as_ptr(),
                        stored.strides().0,
                        matrix.is_transposed(),
                        to,
                    );
                } else {
                    stored.read_tile::<V>(r, c, &mut staged);
                    self.write::<V, f32>(staged.0.as_ptr().cast(), LANES, matrix.is_transposed(), to);
                }
                if rounds {
                    for line in 0..LANES {
                        for value in &mut *to.add(line * self.line).cast::<[f32; LANES]>() {
                            *value = bf16::round(*value);
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn write<V: Vector, E: Element>(
        self,
        from: *const E,
        step: usize,
        transposes: bool,
        to: *mut f32,
    ) {
        unsafe {
            if transposes {
                return V::transpose(from, step, to, self.line);
            }
            for line in 0..LANES {
                E::load::<V>(from.add(line * step)).store(to.add(line * self.line));
            }
        }
    }

    /// Each tile of pairs comes from two of the stored form's, which lie side by side or one below the other.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn copy_pairs<E: Element>(self, matrix: Matrix<E>, out: *mut f32) {
        use super::simd::x86::Avx512;

        let stored = matrix.stored();
        let along = (self.k_axis == 1) != matrix.is_transposed();
        let [down, right] = if along { [0, LANES] } else { [LANES, 0] };
        let mut staged = [Tile::default(); 2];
        let mut paired = Tile::default();
        self.for_each_tile(
            &matrix,
            2 * LANES,
            #[inline(always)]
            |r, c, place| unsafe {
                let (to, line) = if matrix.is_transposed() {
                    (paired.0.as_mut_ptr().cast(), LANES)
                } else {
                    (out.add(place), self.line)
                };
                if is_plain(&stored, r + down + LANES, c + right + LANES) {
                    let halves = [stored.at(r, c).as_ptr(), stored.at(r + down, c + right).as_ptr()];
                    write_pairs(halves, stored.strides().0, along, to, line);
                } else {
                    stored.read_tile::<Avx512>(r, c, &mut staged[0]);
                    stored.read_tile::<Avx512>(r + down, c + right, &mut staged[1]);
                    write_pairs::<f32>(
                        [staged[0].0.as_ptr().cast(), staged[1].0.as_ptr().cast()],
                        LANES,
                        along,
                        to,
                        line,
                    );
                }
                if matrix.is_transposed() {
                    Avx512::transpose(to.cast_const(), LANES, out.add(place), self.line);
                }
            },
        );
    }
}

/// Whether the elements before these limits exist, and can be used as they are loaded.
#[inline(always)]
fn is_plain<E: Element>(stored: &Matrix<E>, rows: usize, cols: usize) -> bool {
    rows <= stored.dims().0 && cols <= stored.dims().1 && !stored.is_scaled()
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn write_pairs<E: Element>(
    halves: [*const E; 2],
    step: usize,
    along: bool,
    to: *mut f32,
    line: usize,
) {
    use bf16::native::{ACROSS, ALONG, pairs};

    unsafe {
        if along {
            for row in 0..LANES {
                pairs(E::load(halves[0].add(row * step)), E::load(halves[1].add(row * step)), ALONG)
                    .store(to.add(row * line));
            }
        } else {
            for row in 0..LANES {
                let from = halves[row / 8].add(row % 8 * 2 * step);
                pairs(E::load(from), E::load(from.add(step)), ACROSS).store(to.add(row * line));
            }
        }
    }
}
