//! What every tokenizer can do.

use serde_json::json;

use super::chat::Conversation;
use crate::data::Sample;
use crate::error::Result;

pub trait Tokenizer: Send + Sync {
    /// Encodes text without adding special tokens.
    fn encode(&self, text: &str) -> Result<Vec<u32>>;
    /// Encodes text to continue, with the special tokens that start a sequence, such as BOS.
    fn raw(&self, text: &str) -> Result<Vec<u32>>;
    /// Encodes a conversation with the generation prompt.
    fn prompt(&self, conversation: &Conversation) -> Result<Vec<u32>>;
    /// Encodes a whole conversation, labelling each answer and its end marker. Answers past `seq_len` need not be
    /// labelled, except the first. An answer that the template shortens once later turns follow gets its own sample,
    /// before the whole one.
    fn conversation(&self, conversation: &Conversation, seq_len: usize) -> Result<Vec<Sample>>;
    /// Skips special tokens.
    fn decode(&self, ids: &[u32]) -> Result<String>;
    /// Keeps special tokens.
    fn decode_all(&self, ids: &[u32]) -> Result<String>;
    fn is_special(&self, id: u32) -> bool;
    fn token(&self, id: u32) -> Option<String>;
    /// The number of UTF-8 bytes that a token stands for. A special token counts as one.
    fn token_bytes(&self, id: u32) -> usize;
    /// The vocabulary size.
    fn size(&self) -> usize;
    /// The token that ends a document.
    fn end_token(&self) -> Option<u32>;

    /// The tokens that it puts before every text.
    fn start_tokens(&self) -> Vec<u32> {
        let mut ids = self.raw("a").unwrap_or_default();
        let leading = ids.iter().take_while(|&&id| self.is_special(id)).count();
        // The last token is the text's own.
        ids.truncate(leading.min(ids.len().saturating_sub(1)));
        ids
    }

    /// The special tokens with which its chat format ends an answer or a tool call.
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

/// Describes the first id below `vocab` that the two tokenizers map to different tokens.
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
