//! What every tokenizer can do.

use serde_json::json;

use super::chat::Conversation;
use crate::data::Sample;
use crate::error::Result;

pub trait Tokenizer: Send + Sync {
    /// The text alone.
    fn encode(&self, text: &str) -> Result<Vec<u32>>;
    /// Text to continue, after whatever a sequence begins with.
    fn raw(&self, text: &str) -> Result<Vec<u32>>;
    /// A conversation, ready for the model's answer.
    fn prompt(&self, conversation: &Conversation) -> Result<Vec<u32>>;
    /// A whole conversation, in which each answer and its end marker are labelled. Answers past `seq_len` need
    /// not be, except the first. An answer that later turns shorten has a sample of its own before that.
    fn conversation(&self, conversation: &Conversation, seq_len: usize) -> Result<Vec<Sample>>;
    /// Leaves out special tokens.
    fn decode(&self, ids: &[u32]) -> Result<String>;
    /// Writes out special tokens too.
    fn decode_all(&self, ids: &[u32]) -> Result<String>;
    fn is_special(&self, id: u32) -> bool;
    fn token(&self, id: u32) -> Option<String>;
    /// The bytes of UTF-8 that a token stands for. A special token counts as one.
    fn token_bytes(&self, id: u32) -> usize;
    /// The number of ids.
    fn size(&self) -> usize;
    /// The token that ends a document.
    fn end_token(&self) -> Option<u32>;

    /// The tokens that it puts before every text.
    fn start_tokens(&self) -> Vec<u32> {
        let mut ids = self.raw("a").unwrap_or_default();
        ids.truncate(
            ids.iter().take_while(|&&id| self.is_special(id)).count().min(ids.len().saturating_sub(1)),
        );
        ids
    }

    /// The special tokens with which its chat format ends an answer, and a call of a tool.
    fn end_markers(&self) -> Vec<u32> {
        let call = json!({ "id": "call00001", "type": "function", "function": { "name": "f", "arguments": { "x": 1 } } });
        let answers = [
            json!({ "role": "assistant", "content": "a" }),
            json!({ "role": "assistant", "content": "", "tool_calls": [call] }),
        ];
        let marker = |answer| {
            let mut conversation = Conversation::asking("q");
            conversation.messages.push(answer);
            let sample = self.conversation(&conversation, usize::MAX).ok()?.pop()?;
            Some(sample.tokens[sample.labelled.iter().rposition(|&is_label| is_label)?])
        };
        answers.into_iter().filter_map(marker).filter(|&id| self.is_special(id)).collect()
    }
}

/// The first id below `vocab` that both know, and read differently.
pub fn first_difference(a: &dyn Tokenizer, b: &dyn Tokenizer, vocab: usize) -> Option<String> {
    if std::ptr::addr_eq(a, b) {
        return None;
    }
    (0..vocab as u32).find_map(|id| {
        let ours = a.token(id)?;
        let theirs = b.token(id)?;
        (ours != theirs).then(|| format!("id {id} is {ours:?} in one and {theirs:?} in the other"))
    })
}
