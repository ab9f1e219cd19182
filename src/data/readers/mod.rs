//! One file for each kind of data: its keys, and how its files become samples.

pub mod chat;
pub mod messages;
pub mod prompts;
pub mod pseudo_labels;
pub mod reader;
pub mod text;
pub mod tokenized;
pub mod tokens;
