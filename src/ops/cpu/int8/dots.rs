//! The sums of one block, as each instruction set computes them.

use crate::ops::cpu::simd::{LANES, Portable, Vector};

/// The running sums of one row of activations with 16 outputs' weights.
///
/// # Safety
/// Every method needs the type's instructions.
pub trait Dots: Copy {
    type Floats: Vector;
    type Weights: Copy;
    /// How many of these a kernel can keep in registers, and the most rows among them.
    const ACCUMULATORS: usize;
    const ROWS: usize;
    /// Whether it reads activations as 16-bit numbers.
    const IS_WIDE: bool = false;

    unsafe fn start(correction: i32) -> Self;
    /// Four bytes of each output.
    unsafe fn load(from: *const u8) -> Self::Weights;
    unsafe fn add(self, weights: Self::Weights, quad: *const i32) -> Self;
    unsafe fn to_floats(self) -> Self::Floats;
}

/// The portable form, against which the others are checked.
#[derive(Clone, Copy)]
pub struct PortableDots([i32; LANES]);

impl Dots for PortableDots {
    type Floats = Portable;
    type Weights = [[u8; 4]; LANES];
    const ACCUMULATORS: usize = 2;
    const ROWS: usize = 2;

    #[inline(always)]
    unsafe fn start(correction: i32) -> Self {
        Self([correction; LANES])
    }

    #[inline(always)]
    unsafe fn load(from: *const u8) -> Self::Weights {
        unsafe { *from.cast() }
    }

    #[inline(always)]
    unsafe fn add(mut self, weights: Self::Weights, quad: *const i32) -> Self {
        let quad: [i8; 4] = unsafe { *quad.cast() };
        for (lane, sum) in self.0.iter_mut().enumerate() {
            for (index, &value) in quad.iter().enumerate() {
                *sum += i32::from(weights[lane][index]) * i32::from(value);
            }
        }
        self
    }

    #[inline(always)]
    unsafe fn to_floats(self) -> Portable {
        Portable(self.0.map(|sum| sum as f32))
    }
}
