//! Tokenizers, and conversations in each one's chat format.

mod files;
mod interface;
mod json;
mod tekken;
mod template;

pub use files::{FILES, exists, hashes, of_characters, open};
pub use interface::{Conversation, Tokenizer, first_difference};
