//! Vector instructions, chosen at run time, behind one 16-lane type.

mod dispatch;
mod level;
mod portable;
mod vector;
#[cfg(target_arch = "x86_64")]
pub mod x86;

pub(in crate::ops) use dispatch::wide;
pub use level::{Level, instructions, level};
pub use portable::Portable;
pub use vector::{Element, LANES, Vector};
