//! Safetensors files, read and written one tensor at a time.

mod quantized;
mod stored;
mod writing;

pub use quantized::{ByteFormat, Quantized, e4m3};
pub(super) use stored::Layout;
pub use stored::{Stored, list, merge_lora};
pub use writing::{INDEX, PICKLED, Pending, SINGLE, WEIGHTS, write, write_model};
