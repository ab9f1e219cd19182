//! bf16 operands: how numbers are rounded, and the processor's instruction that multiplies two pairs at once.
//!
//! The product of two bf16 numbers is exact in f32. So the f32 kernel on rounded operands is a portable
//! equivalent of the instruction, and gives the same bits.

/// The bits of 2⁻⁵⁶. Smaller numbers become 0, so that no sum is ever subnormal: the instruction would drop one
/// that the f32 kernel keeps.
const SMALLEST: u32 = (127 - 56) << 23;

/// To the nearest bf16, and at a tie to the even one.
#[inline(always)]
pub fn round(value: f32) -> f32 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
    if value.is_nan() {
        f32::NAN
    } else if rounded << 1 < SMALLEST << 1 {
        0.0
    } else {
        f32::from_bits(rounded)
    }
}

#[cfg(target_arch = "x86_64")]
pub mod native {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::SMALLEST;
    use crate::ops::cpu::kernel::Multiply;
    use crate::ops::cpu::simd::x86::Avx512;

    pub fn is_supported() -> bool {
        is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512bw")
    }

    /// # Safety
    /// The processor must support it.
    #[target_feature(enable = "avx512bf16,avx512bw,avx512f,avx2,fma,f16c")]
    pub unsafe fn with_bf16<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    /// Makes 16 pairs of 32 numbers: pair i of number `i·stride` and the one `gap` after it. The instruction
    /// adds the high half's product first, so the earlier number goes there.
    const fn pairing(stride: u16, gap: u16) -> __m512i {
        let mut order = [0u16; 32];
        let mut pair = 0;
        while pair < 16 {
            order[2 * pair + 1] = pair as u16 * stride;
            order[2 * pair] = pair as u16 * stride + gap;
            pair += 1;
        }
        // SAFETY: both are 64 bytes that may hold anything.
        unsafe { transmute(order) }
    }

    /// The pairings of neighbours in one row, and of the same column in two rows.
    pub const ALONG: __m512i = pairing(2, 1);
    pub const ACROSS: __m512i = pairing(1, 16);

    /// Rounds 32 numbers as [`super::round`] does, and pairs them.
    #[inline(always)]
    pub unsafe fn pairs(first: Avx512, second: Avx512, pairing: __m512i) -> Avx512 {
        unsafe {
            let rounded = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second.0, first.0));
            let paired = _mm512_permutexvar_epi16(pairing, rounded);
            let kept = _mm512_cmpge_epu16_mask(
                _mm512_slli_epi16::<1>(paired),
                _mm512_set1_epi16((SMALLEST >> 15) as i16),
            );
            Avx512(_mm512_castsi512_ps(_mm512_maskz_mov_epi16(kept, paired)))
        }
    }

    /// Multiplies pairs, each of which takes the place of one f32. With `PLAIN`, B is bf16 panels as they are stored.
    pub struct InPairs<const PLAIN: bool>;

    impl<const PLAIN: bool> Multiply<f32> for InPairs<PLAIN> {
        type Vector = Avx512;

        #[inline(always)]
        unsafe fn load(from: *const f32) -> Avx512 {
            unsafe {
                let loaded = _mm512_loadu_si512(from.cast());
                Avx512(_mm512_castsi512_ps(if PLAIN {
                    _mm512_permutexvar_epi16(ACROSS, loaded)
                } else {
                    loaded
                }))
            }
        }

        #[inline(always)]
        unsafe fn mul_add(a: Avx512, b: Avx512, sum: Avx512) -> Avx512 {
            unsafe {
                Avx512(_mm512_dpbf16_ps(
                    sum.0,
                    transmute::<__m512, __m512bh>(a.0),
                    transmute::<__m512, __m512bh>(b.0),
                ))
            }
        }
    }
}
