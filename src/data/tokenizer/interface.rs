//! What every tokenizer can do.

use serde_json::{Value, json};

use crate::data::Sample;
use crate::error::Result;

/// Messages in OpenAI's form.
#[derive(Debug, Clone)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
}

impl Conversation {
    pub fn asking(text: &str) -> Self {
        Self { messages: vec![json!({ "role": "user", "content": text })], tools: None }
    }
}

pub trait Tokenizer: Send + Sync {
    /// The text alone.
    fn encode(&self, text: &str) -> Result<Vec<u32>>;
    /// Text to continue, after whatever a sequence begins with.
    fn raw(&self, text: &str) -> Result<Vec<u32>>;
    /// A conversation, ready for the model's answer.
    fn prompt(&self, conversation: &Conversation) -> Result<Vec<u32>>;
    /// A whole conversation, in which each answer and its end marker are labelled. Answers past `seq_len` need
    /// not be, except the first.
    fn conversation(&self, conversation: &Conversation, seq_len: usize) -> Result<Sample>;
    /// Leaves out special tokens.
    fn decode(&self, ids: &[u32]) -> Result<String>;
    fn token(&self, id: u32) -> Option<String>;
    /// The bytes of UTF-8 that a token stands for. A special token counts as one.
    fn token_bytes(&self, id: u32) -> usize;
    /// The number of ids.
    fn size(&self) -> usize;
    /// The token that ends a document.
    fn end_token(&self) -> Option<u32>;
}

/// The first id below `vocab` that both know, and read differently.
pub fn first_difference(a: &dyn Tokenizer, b: &dyn Tokenizer, vocab: usize) -> Option<String> {
    (0..vocab as u32).find_map(|id| {
        let ours = a.token(id)?;
        let theirs = b.token(id)?;
        (ours != theirs).then(|| format!("id {id} is {ours:?} in one and {theirs:?} in the other"))
    })
}
