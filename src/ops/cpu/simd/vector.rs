//! The 16-lane vector that each instruction set implements, and the types that it loads.

use candle_core::WithDType;
use half::{bf16, f16};

use crate::io::weights::e4m3;

pub const LANES: usize = 16;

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
    unsafe fn load_e4m3(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul(self, factor: Self) -> Self;
    /// `self * factor + sum`
    unsafe fn mul_add(self, factor: Self, sum: Self) -> Self;
    /// Writes the transpose of 16 rows, `step` apart, as rows that are `to_step` apart.
    unsafe fn transpose<E: Element>(from: *const E, step: usize, to: *mut f32, to_step: usize);
}

/// A type that weights are stored in. Bytes are FP8 numbers.
pub trait Element: WithDType {
    fn widen(self) -> f32;
    /// # Safety
    /// As for [`Vector`].
    unsafe fn load<V: Vector>(from: *const Self) -> V;
}

macro_rules! element {
    ($type:ty, $load:ident, $widen:expr) => {
        impl Element for $type {
            #[inline(always)]
            fn widen(self) -> f32 {
                $widen(self)
            }

            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self) -> V {
                unsafe { V::$load(from) }
            }
        }
    };
}
element!(f32, load_f32, f32::from);
element!(bf16, load_bf16, f32::from);
element!(f16, load_f16, f32::from);
element!(u8, load_e4m3, e4m3);
