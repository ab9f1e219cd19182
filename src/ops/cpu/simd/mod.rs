//! Vector instructions, chosen at run time, behind one 16-lane type.

use std::sync::LazyLock;

use candle_core::WithDType;
use half::{bf16, f16};

pub const LANES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// The widest instructions that this processor has. `RUNNER_SIMD=avx2` or `portable` caps them.
pub fn level() -> Level {
    static LEVEL: LazyLock<Level> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let cap = std::env::var("RUNNER_SIMD").unwrap_or_default();
            if cap != "portable" && has!("avx2") && has!("fma") && has!("f16c") {
                return if cap != "avx2" && has!("avx512f") { Level::Avx512 } else { Level::Avx2 };
            }
        }
        Level::Portable
    });
    *LEVEL
}

/// Evaluates an expression in code compiled for the processor's vector instructions. In the
/// two-argument form, the first names the matching [`Vector`] type for the second to use.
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

/// Sixteen f32 lanes.
///
/// # Safety
/// Every method needs the type's instructions, and each pointer must be valid for 16 elements.
pub trait Vector: Copy {
    /// How many of these a kernel can keep in registers as running sums.
    const ACCUMULATORS: usize;

    unsafe fn splat(value: f32) -> Self;
    unsafe fn load_f32(from: *const f32) -> Self;
    unsafe fn load_bf16(from: *const bf16) -> Self;
    unsafe fn load_f16(from: *const f16) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// `self * factor + sum`
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self;
    /// Writes the transpose of 16 rows, `step` apart, as rows that are `to_step` apart.
    unsafe fn transpose<E: Element>(from: *const E, step: usize, to: *mut f32, to_step: usize);
}

/// A type that weights are stored in.
pub trait Element: WithDType {
    fn widen(self) -> f32;
    /// # Safety
    /// As for [`Vector`].
    unsafe fn load<V: Vector>(from: *const Self) -> V;
}

macro_rules! element {
    ($type:ty, $load:ident) => {
        impl Element for $type {
            #[inline(always)]
            fn widen(self) -> f32 {
                self.into()
            }

            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self) -> V {
                unsafe { V::$load(from) }
            }
        }
    };
}
element!(f32, load_f32);
element!(bf16, load_bf16);
element!(f16, load_f16);

/// Plain arrays, which the compiler vectorises for the build's baseline (NEON, SSE2).
#[derive(Clone, Copy)]
pub struct Portable([f32; LANES]);

impl Vector for Portable {
    const ACCUMULATORS: usize = 6;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> Self {
        Self(unsafe { *from.cast() })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        Self(unsafe { *from.cast::<[u16; LANES]>() }.map(|bits| f32::from_bits(u32::from(bits) << 16)))
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        Self(unsafe { *from.cast::<[f16; LANES]>() }.map(f32::from))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        unsafe { *to.cast() = self.0 }
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self {
        // Without a fused instruction, `mul_add` would be a slow library call.
        let fused = cfg!(any(target_arch = "aarch64", target_feature = "fma"));
        Self(std::array::from_fn(|i| {
            if fused { self.0[i].mul_add(factor.0[i], sum.0[i]) } else { self.0[i] * factor.0[i] + sum.0[i] }
        }))
    }

    #[inline(always)]
    unsafe fn transpose<E: Element>(from: *const E, step: usize, to: *mut f32, to_step: usize) {
        for row in 0..LANES {
            for column in 0..LANES {
                unsafe { *to.add(column * to_step + row) = (*from.add(row * step + column)).widen() }
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86;
