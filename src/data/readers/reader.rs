//! What a kind of data that comes in rows must implement.

use crate::data::{Row, Sample, Tokenizer};
use crate::error::Result;
use crate::flow::Flow;

/// Turns the rows of one kind of data into samples.
pub trait Reader: Send + Sync {
    fn name(&self) -> &'static str;
    /// The settings that its samples depend on.
    fn identity(&self) -> serde_json::Value;
    /// Every column that it may read.
    fn columns(&self) -> Vec<&str>;
    fn needs_tokenizer(&self) -> bool;
    /// Samples, or prompts that the target has yet to answer.
    fn gives(&self) -> Flow {
        Flow::Samples
    }
    /// `tokenizer` is set if `needs_tokenizer` is true. Labels past `seq_len` may be omitted, except the first. Most
    /// rows give one sample.
    fn samples(&self, row: &Row, tokenizer: Option<&dyn Tokenizer>, seq_len: usize) -> Result<Vec<Sample>>;
}
