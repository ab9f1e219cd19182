//! The form of [`Vector`] for any processor.

use half::{bf16, f16};

use super::vector::{Element, LANES, Vector};

/// Plain arrays, which the compiler vectorises for the build's baseline (NEON, SSE2).
#[derive(Clone, Copy)]
pub struct Portable(pub [f32; LANES]);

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
    unsafe fn load_e4m3(from: *const u8) -> Self {
        Self(unsafe { *from.cast::<[u8; LANES]>() }.map(Element::widen))
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] + other.0[i]))
    }

    #[inline(always)]
    unsafe fn mul(self, factor: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i] * factor.0[i]))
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

#[cfg(not(target_arch = "x86_64"))]
pub fn prefetch<T>(_address: *const T) {}
