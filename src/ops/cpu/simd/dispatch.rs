//! Compiles code once for each instruction set, and picks one at run time.

/// Evaluates an expression in code compiled for the processor's vector instructions. In the
/// two-argument form, the first names the matching `Vector` type for the second to use.
macro_rules! wide {
    ($body:expr) => {
        $crate::ops::cpu::simd::wide!(_Unused, $body)
    };
    ($vector:ident, $body:expr) => {{
        use $crate::ops::cpu::simd;
        match simd::level() {
            simd::Level::Portable => {
                type $vector = simd::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            simd::Level::Avx2 => {
                type $vector = simd::x86::Avx2;
                simd::x86::with_avx2(
                    #[inline(always)]
                    || $body,
                )
            }
            #[cfg(target_arch = "x86_64")]
            simd::Level::Avx512 => {
                type $vector = simd::x86::Avx512;
                simd::x86::with_avx512(
                    #[inline(always)]
                    || $body,
                )
            }
        }
    }};
}
pub(in crate::ops) use wide;
