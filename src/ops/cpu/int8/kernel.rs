//! The loops of the int8 matmul, and the instruction sets that they are compiled for.

use half::bf16;

use super::blocks::{BLOCK, HEADER, Panels, QUADS, Rows};
use super::dots::{Dots, PortableDots};
#[cfg(target_arch = "x86_64")]
use super::x86;
use crate::ops::cpu::matrix::{Matrix, Out};
use crate::ops::cpu::simd::{self, LANES, Vector, prefetch};

/// This many words of activations stay in the L2 cache while the weights stream past.
const CACHED_WORDS: usize = 72 << 10;
/// The prefetch distance for weights, in bytes.
const PREFETCH_DISTANCE: usize = 2048;

/// Only [`Kernel::supported`] and [`Kernel::PORTABLE`] give one, so the processor has its instructions.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Kernel(Instructions);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
}

impl Kernel {
    pub const PORTABLE: Self = Self(Instructions::Portable);

    /// Those that may be used, the fastest last.
    pub fn supported() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if simd::level() >= simd::Level::Avx2 {
            let extends = simd::allows_extensions();
            let all = [
                (Instructions::Portable, true),
                (Instructions::Avx2, true),
                (Instructions::AvxVnni, extends && is_x86_feature_detected!("avxvnni")),
                (Instructions::Avx512Vnni, extends && is_x86_feature_detected!("avx512vnni")),
            ];
            return all.into_iter().filter(|(_, is_there)| *is_there).map(|(own, _)| Self(own)).collect();
        }
        vec![Self::PORTABLE]
    }

    /// A distinct index for each kernel, below 4.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Instructions::Portable => "PORTABLE",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Instructions::AvxVnni => "AVX-VNNI",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512Vnni => "AVX512-VNNI",
        }
    }

    fn is_wide(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.0 == Instructions::Avx2 {
            return true;
        }
        false
    }

    pub fn quantize(self, a: Matrix<f32>) -> Rows {
        assert!(!a.is_transposed());
        Rows::quantize(a.at(0, 0), a.dims(), a.strides().0, self.is_wide())
    }

    /// Computes the block `c` of `rows·weights`, which starts at row `top` and column `left`.
    pub fn multiply(self, mut c: Out, rows: &Rows, weights: Panels, (top, left): (usize, usize), add: bool) {
        let (m, n) = c.dims();
        let blocks = rows.blocks;
        let a_row = blocks * Rows::block_words(rows.is_wide);
        assert!(weights.blocks == blocks && rows.is_wide == self.is_wide() && left.is_multiple_of(LANES));
        let (c, c_row) = c.raw();
        let scales = left * blocks..(left + n).next_multiple_of(LANES) * blocks;
        let all = Matmul {
            rows: m,
            cols: n,
            blocks,
            a: rows.words[top * a_row..(top + m) * a_row].as_ptr(),
            a_row,
            bytes: weights.bytes[scales.start * BLOCK..scales.end * BLOCK].as_ptr(),
            scales: weights.scales[scales].as_ptr(),
            c,
            c_row,
            add,
        };
        // SAFETY: the matmul lies inside the slices above and inside C, and the processor has the instructions.
        unsafe {
            match self.0 {
                Instructions::Portable => all.run::<PortableDots>(),
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx2 => simd::x86::with_avx2(
                    #[inline(always)]
                    || all.run::<x86::Avx2Dots>(),
                ),
                #[cfg(target_arch = "x86_64")]
                Instructions::AvxVnni => x86::with_avx_vnni(
                    #[inline(always)]
                    || all.run::<x86::AvxVnniDots>(),
                ),
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx512Vnni => x86::with_avx512_vnni(
                    #[inline(always)]
                    || all.run::<x86::Avx512VnniDots>(),
                ),
            }
        }
    }
}

/// Some rows of activations times some panels of weights.
#[derive(Clone, Copy)]
struct Matmul {
    rows: usize,
    cols: usize,
    blocks: usize,
    a: *const i32,
    a_row: usize,
    bytes: *const u8,
    scales: *const bf16,
    c: *mut f32,
    c_row: usize,
    add: bool,
}

impl Matmul {
    /// The part that starts at (`row`, `col`), with at most `rows` and `cols`.
    #[inline(always)]
    fn part(self, (row, rows): (usize, usize), (col, cols): (usize, usize)) -> Self {
        Self {
            rows: rows.min(self.rows - row),
            cols: cols.min(self.cols - col),
            a: self.a.wrapping_add(row * self.a_row),
            bytes: self.bytes.wrapping_add(col * self.blocks * BLOCK),
            scales: self.scales.wrapping_add(col * self.blocks),
            c: self.c.wrapping_add(row * self.c_row + col),
            ..self
        }
    }

    #[inline(always)]
    unsafe fn run<D: Dots>(self) {
        let height = (CACHED_WORDS / self.a_row).max(1).next_multiple_of(D::ROWS);
        let width = D::ACCUMULATORS / D::ROWS * LANES;
        for top in (0..self.rows).step_by(height) {
            for left in (0..self.cols).step_by(width) {
                let column = self.part((top, height), (left, width));
                for row in (0..column.rows).step_by(D::ROWS) {
                    let strip = column.part((row, D::ROWS), (0, width));
                    unsafe {
                        match strip.rows {
                            1 => strip.strip::<D, 1>(),
                            2 => strip.strip::<D, 2>(),
                            3 if D::ROWS >= 3 => strip.strip::<D, 3>(),
                            4 if D::ROWS >= 4 => strip.strip::<D, 4>(),
                            5 if D::ROWS >= 5 => strip.strip::<D, 5>(),
                            6 if D::ROWS >= 6 => strip.strip::<D, 6>(),
                            _ => unreachable!("a strip has at most `D::ROWS` rows"),
                        }
                    }
                }
            }
        }
    }

    /// Of one or two panels, the last of which may be partial.
    #[inline(always)]
    unsafe fn strip<D: Dots, const R: usize>(self) {
        unsafe {
            if D::ACCUMULATORS >= 2 * D::ROWS && self.cols == 2 * LANES {
                return self.tile::<D, R, 2>();
            }
            for left in (0..self.cols).step_by(LANES) {
                let panel = self.part((0, R), (left, LANES));
                let is_partial = panel.cols < LANES;
                let mut edge = [[0.0; LANES]; R];
                if is_partial && self.add {
                    for (r, row) in edge.iter_mut().enumerate() {
                        panel.c.add(r * self.c_row).copy_to(row.as_mut_ptr(), panel.cols);
                    }
                }
                let whole = if is_partial {
                    Self { c: edge.as_mut_ptr().cast(), c_row: LANES, ..panel }
                } else {
                    panel
                };
                whole.tile::<D, R, 1>();
                if is_partial {
                    for (r, row) in edge.iter().enumerate() {
                        panel.c.add(r * self.c_row).copy_from(row.as_ptr(), panel.cols);
                    }
                }
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    unsafe fn tile<D: Dots, const R: usize, const P: usize>(self) {
        unsafe {
            let mut sums = [[D::Floats::splat(0.0); P]; R];
            for r in 0..R {
                for p in 0..P {
                    if self.add {
                        sums[r][p] = D::Floats::load_f32(self.c.add(r * self.c_row + p * LANES));
                    }
                }
            }
            for block in 0..self.blocks {
                let a = self.a.add(block * Rows::block_words(D::IS_WIDE));
                let mut dots = [[D::start(0); P]; R];
                for r in 0..R {
                    dots[r] = [D::start(*a.add(r * self.a_row)); P];
                }
                for quad in 0..QUADS {
                    for p in 0..P {
                        let from = self.bytes.add(((p * self.blocks + block) * QUADS + quad) * 4 * LANES);
                        prefetch(from.wrapping_add(PREFETCH_DISTANCE));
                        let weights = D::load(from);
                        for r in 0..R {
                            dots[r][p] = dots[r][p].add(
                                weights,
                                a.add(r * self.a_row + HEADER + (quad << usize::from(D::IS_WIDE))),
                            );
                        }
                    }
                }
                for p in 0..P {
                    let from = self.scales.add((p * self.blocks + block) * LANES);
                    prefetch(from.wrapping_add(PREFETCH_DISTANCE / BLOCK * 2));
                    let scales = D::Floats::load_bf16(from);
                    for r in 0..R {
                        let both = scales.mul(D::Floats::splat(*a.add(r * self.a_row + 1).cast::<f32>()));
                        sums[r][p] = sums[r][p].add(dots[r][p].to_floats().mul(both));
                    }
                }
            }
            for r in 0..R {
                for p in 0..P {
                    sums[r][p].store(self.c.add(r * self.c_row + p * LANES));
                }
            }
        }
    }
}
