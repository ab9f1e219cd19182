//! Tokenizers, and conversations in each one's chat format.

mod files;
mod interface;
mod json;
mod pieces;
mod tekken;
mod template;
mod template_guard;

pub use files::{FILES, exists, hashes, of_characters, open};
pub use interface::{Conversation, Tokenizer, first_difference};
pub use pieces::{cut, pieces};
