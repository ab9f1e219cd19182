//! The 16-lane vector that each instruction set implements, and the types that it loads.

use candle_core::WithDType;
use half::{bf16, f16};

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
