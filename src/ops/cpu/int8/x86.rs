//! The AVX2 and VNNI forms of [`Dots`].

use std::arch::x86_64::*;

use super::dots::Dots;
use crate::ops::cpu::simd::x86::{Avx2, Avx512};

/// # Safety
/// The processor must have these instructions.
#[target_feature(enable = "avxvnni,avx2,fma,f16c")]
pub unsafe fn with_avx_vnni(work: impl FnOnce()) {
    work()
}

/// # Safety
/// The same.
#[target_feature(enable = "avx512vnni,avx512f,avx2,fma,f16c")]
pub unsafe fn with_avx512_vnni(work: impl FnOnce()) {
    work()
}

/// AVX2's products of bytes overflow, so it multiplies 16-bit numbers.
#[derive(Clone, Copy)]
pub struct Avx2Dots([__m256i; 2]);

impl Dots for Avx2Dots {
    type Floats = Avx2;
    /// For each half, the even bytes and the odd ones.
    type Weights = [[__m256i; 2]; 2];
    const ACCUMULATORS: usize = 4;
    const ROWS: usize = 4;
    const IS_WIDE: bool = true;

    #[inline(always)]
    unsafe fn start(correction: i32) -> Self {
        unsafe { Self([_mm256_set1_epi32(correction); 2]) }
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self::Weights {
        unsafe {
            let [low, high] = AvxVnniDots::load(from);
            let even = _mm256_set1_epi16(0xff);
            [
                [_mm256_and_si256(low, even), _mm256_srli_epi16::<8>(low)],
                [_mm256_and_si256(high, even), _mm256_srli_epi16::<8>(high)],
            ]
        }
    }

    #[inline(always)]
    unsafe fn add(mut self, weights: Self::Weights, quad: *const i32) -> Self {
        unsafe {
            for pair in [0, 1] {
                let values = _mm256_set1_epi32(*quad.add(pair));
                for half in [0, 1] {
                    self.0[half] =
                        _mm256_add_epi32(self.0[half], _mm256_madd_epi16(weights[half][pair], values));
                }
            }
            self
        }
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Avx2 {
        unsafe { Avx2(_mm256_cvtepi32_ps(self.0[0]), _mm256_cvtepi32_ps(self.0[1])) }
    }
}

#[derive(Clone, Copy)]
pub struct AvxVnniDots([__m256i; 2]);

impl Dots for AvxVnniDots {
    type Floats = Avx2;
    type Weights = [__m256i; 2];
    const ACCUMULATORS: usize = 6;
    const ROWS: usize = 6;

    #[inline(always)]
    unsafe fn start(correction: i32) -> Self {
        unsafe { Self([_mm256_set1_epi32(correction); 2]) }
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self::Weights {
        unsafe { [_mm256_loadu_si256(from.cast()), _mm256_loadu_si256(from.add(32).cast())] }
    }

    #[inline(always)]
    unsafe fn add(self, [low, high]: Self::Weights, quad: *const i32) -> Self {
        unsafe {
            let quad = _mm256_set1_epi32(*quad);
            Self([
                _mm256_dpbusd_avx_epi32(self.0[0], low, quad),
                _mm256_dpbusd_avx_epi32(self.0[1], high, quad),
            ])
        }
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Avx2 {
        unsafe { Avx2Dots(self.0).to_floats() }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512VnniDots(__m512i);

impl Dots for Avx512VnniDots {
    type Floats = Avx512;
    type Weights = __m512i;
    const ACCUMULATORS: usize = 12;
    const ROWS: usize = 6;

    #[inline(always)]
    unsafe fn start(correction: i32) -> Self {
        unsafe { Self(_mm512_set1_epi32(correction)) }
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> __m512i {
        unsafe { _mm512_loadu_si512(from.cast()) }
    }

    #[inline(always)]
    unsafe fn add(self, weights: __m512i, quad: *const i32) -> Self {
        unsafe { Self(_mm512_dpbusd_epi32(self.0, weights, _mm512_set1_epi32(*quad))) }
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Avx512 {
        unsafe { Avx512(_mm512_cvtepi32_ps(self.0)) }
    }
}
