//! Vector instructions, chosen at run time, behind one 16-lane type.

mod dispatch;
mod level;
mod portable;
mod vector;
#[cfg(target_arch = "x86_64")]
pub mod x86;

pub(in crate::ops) use dispatch::wide;
pub use level::{Level, allows_extensions, check_simd_variable, instructions, level};
pub use portable::Portable;
#[cfg(not(target_arch = "x86_64"))]
pub use portable::prefetch;
pub use vector::{Element, LANES, Vector};
#[cfg(target_arch = "x86_64")]
pub use x86::prefetch;
