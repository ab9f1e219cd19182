//! The AVX2 and AVX-512 forms of [`Vector`].

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::level::{Level, level};
use super::vector::{Element, Vector};

#[inline(always)]
pub fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    #[target_feature(enable = "avx2,fma,f16c")]
    fn run<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
    assert!(level() >= Level::Avx2);
    // SAFETY: `level` detected these features.
    unsafe { run(work) }
}

#[inline(always)]
pub fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    #[target_feature(enable = "avx512f,avx2,fma,f16c")]
    fn run<R>(work: impl FnOnce() -> R) -> R {
        work()
    }
    assert!(level() >= Level::Avx512);
    // SAFETY: `level` detected these features.
    unsafe { run(work) }
}

/// Sixteen E4M3 numbers as f16 ones, each 2⁻⁸ of its value.
#[inline(always)]
unsafe fn e4m3_as_f16(from: *const u8) -> __m256i {
    unsafe {
        let moved = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
        _mm256_andnot_si256(_mm256_set1_epi16(0x4000), moved)
    }
}

#[derive(Clone, Copy)]
pub struct Avx2(pub __m256, pub __m256);

impl Vector for Avx2 {
    const ACCUMULATORS: usize = 6;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        unsafe { Self(_mm256_set1_ps(value), _mm256_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> Self {
        unsafe { Self(_mm256_loadu_ps(from), _mm256_loadu_ps(from.add(8))) }
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        unsafe {
            let low = _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())));
            let high = _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.add(8).cast())));
            Self(_mm256_castsi256_ps(low), _mm256_castsi256_ps(high))
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        unsafe {
            let low = _mm_loadu_si128(from.cast());
            let high = _mm_loadu_si128(from.add(8).cast());
            Self(_mm256_cvtph_ps(low), _mm256_cvtph_ps(high))
        }
    }

    #[inline(always)]
    unsafe fn load_e4m3(from: *const u8) -> Self {
        unsafe {
            let halves = e4m3_as_f16(from);
            let low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
            Self(low, _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves))).mul(Self::splat(256.0))
        }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        unsafe { Self(_mm256_add_ps(self.0, other.0), _mm256_add_ps(self.1, other.1)) }
    }

    #[inline(always)]
    unsafe fn mul(self, factor: Self) -> Self {
        unsafe { Self(_mm256_mul_ps(self.0, factor.0), _mm256_mul_ps(self.1, factor.1)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        unsafe {
            _mm256_storeu_ps(to, self.0);
            _mm256_storeu_ps(to.add(8), self.1);
        }
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        unsafe { Self(_mm256_fmadd_ps(self.0, factor.0, sum.0), _mm256_fmadd_ps(self.1, factor.1, sum.1)) }
    }

    #[inline(always)]
    unsafe fn transpose<E: Element>(from: *const E, step: usize, to: *mut f32, to_step: usize) {
        unsafe {
            for first in [0, 8] {
                let mut left = [_mm256_setzero_ps(); 8];
                let mut right = [_mm256_setzero_ps(); 8];
                for row in 0..8 {
                    Self(left[row], right[row]) = E::load(from.add((first + row) * step));
                }
                transpose_eight(left, to.add(first), to_step);
                transpose_eight(right, to.add(8 * to_step + first), to_step);
            }
        }
    }
}

/// Writes the transpose of an 8 × 8 block as rows that are `step` apart.
#[inline(always)]
unsafe fn transpose_eight(rows: [__m256; 8], to: *mut f32, step: usize) {
    unsafe {
        // quads[h][c]: column c of rows 4h..4h+4 in the low half, and column c + 4 in the high half.
        let mut quads = [[_mm256_setzero_ps(); 4]; 2];
        for (quad, r) in quads.iter_mut().zip(rows.chunks_exact(4)) {
            let a = _mm256_unpacklo_ps(r[0], r[1]);
            let b = _mm256_unpacklo_ps(r[2], r[3]);
            let c = _mm256_unpackhi_ps(r[0], r[1]);
            let d = _mm256_unpackhi_ps(r[2], r[3]);
            quad[0] = _mm256_shuffle_ps::<0x44>(a, b);
            quad[1] = _mm256_shuffle_ps::<0xEE>(a, b);
            quad[2] = _mm256_shuffle_ps::<0x44>(c, d);
            quad[3] = _mm256_shuffle_ps::<0xEE>(c, d);
        }
        for (column, (&top, &bottom)) in quads[0].iter().zip(&quads[1]).enumerate() {
            _mm256_storeu_ps(to.add(column * step), _mm256_permute2f128_ps::<0x20>(top, bottom));
            _mm256_storeu_ps(to.add((column + 4) * step), _mm256_permute2f128_ps::<0x31>(top, bottom));
        }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(pub __m512);

impl Vector for Avx512 {
    const ACCUMULATORS: usize = 24;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        unsafe { Self(_mm512_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> Self {
        unsafe { Self(_mm512_loadu_ps(from)) }
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        unsafe {
            let bits = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits)))
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        unsafe { Self(_mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_e4m3(from: *const u8) -> Self {
        unsafe { Self(_mm512_cvtph_ps(e4m3_as_f16(from))).mul(Self::splat(256.0)) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        unsafe { Self(_mm512_add_ps(self.0, other.0)) }
    }

    #[inline(always)]
    unsafe fn mul(self, factor: Self) -> Self {
        unsafe { Self(_mm512_mul_ps(self.0, factor.0)) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        unsafe { Self(_mm512_fmadd_ps(self.0, factor.0, sum.0)) }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
    unsafe fn transpose<E: Element>(from: *const E, step: usize, to: *mut f32, to_step: usize) {
        unsafe {
            // quads[q][c]: in its quarter j, column 4j + c of rows 4q..4q+4.
            let mut quads = [[_mm512_setzero_ps(); 4]; 4];
            for q in 0..4 {
                let mut r = [_mm512_setzero_ps(); 4];
                for row in 0..4 {
                    Self(r[row]) = E::load(from.add((4 * q + row) * step));
                }
                let a = _mm512_unpacklo_ps(r[0], r[1]);
                let b = _mm512_unpacklo_ps(r[2], r[3]);
                let c = _mm512_unpackhi_ps(r[0], r[1]);
                let d = _mm512_unpackhi_ps(r[2], r[3]);
                quads[q][0] = _mm512_shuffle_ps::<0x44>(a, b);
                quads[q][1] = _mm512_shuffle_ps::<0xEE>(a, b);
                quads[q][2] = _mm512_shuffle_ps::<0x44>(c, d);
                quads[q][3] = _mm512_shuffle_ps::<0xEE>(c, d);
            }
            for column in 0..4 {
                let a = _mm512_shuffle_f32x4::<0x44>(quads[0][column], quads[1][column]);
                let b = _mm512_shuffle_f32x4::<0x44>(quads[2][column], quads[3][column]);
                let c = _mm512_shuffle_f32x4::<0xEE>(quads[0][column], quads[1][column]);
                let d = _mm512_shuffle_f32x4::<0xEE>(quads[2][column], quads[3][column]);
                _mm512_storeu_ps(to.add(column * to_step), _mm512_shuffle_f32x4::<0x88>(a, b));
                _mm512_storeu_ps(to.add((column + 4) * to_step), _mm512_shuffle_f32x4::<0xDD>(a, b));
                _mm512_storeu_ps(to.add((column + 8) * to_step), _mm512_shuffle_f32x4::<0x88>(c, d));
                _mm512_storeu_ps(to.add((column + 12) * to_step), _mm512_shuffle_f32x4::<0xDD>(c, d));
            }
        }
    }
}

/// Asks for a cache line, which need not exist.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}
