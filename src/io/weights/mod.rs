//! Safetensors files, read and written one tensor at a time.

mod fp8;
mod stored;
mod writing;

pub use fp8::{Fp8Matrices, e4m3};
pub(super) use stored::Layout;
pub use stored::{Stored, list};
pub use writing::{INDEX, Pending, SINGLE, write, write_model};
