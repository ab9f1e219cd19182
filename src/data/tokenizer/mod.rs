//! Tokenizers, and conversations in each one's chat format.

pub mod bpe;
mod chat;
mod files;
mod interface;
mod json;
mod pieces;
mod tekken;

pub use chat::{CONFIG, Conversation, TEMPLATE, TOOL_TEMPLATE, TemplateTexts};
pub use files::{FILES, adds_tokens, exists, hashes, is_plain, of_characters, open, open_with};
pub use interface::{Tokenizer, first_difference};
pub use json::JSON;
pub use pieces::{cut, pieces};
