//! The kinds of `[model]` that are ordinary decoders.

pub mod gpt2;
pub mod llama;
pub mod pretrained;
pub mod scratch;
