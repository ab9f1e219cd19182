//! Safetensors files, read and written one tensor at a time.

mod quantized;
mod stored;
mod writing;

pub use quantized::{ByteFormat, Quantized, e4m3};
pub(super) use stored::Layout;
pub use stored::{Stored, list};
pub use writing::{INDEX, Pending, SINGLE, write, write_model};
