//! A model or a draft as one file for llama.cpp, with the keys and tensors that its own converter would write.

mod architecture;
mod file;
mod tensors;
mod tokenizer;

pub use file::{check, write};
