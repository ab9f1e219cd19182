//! Tokenizers, and conversations in each one's chat format.

mod json;
mod tekken;
mod template;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};

use crate::error::Result;
use crate::store::Source;
use crate::types::Sample;

const JSON: &str = "tokenizer.json";
pub const TEKKEN: &str = "tekken.json";

/// The files that a tokenizer is read from.
pub const FILES: [&str; 5] = [JSON, TEKKEN, json::CONFIG, json::SPECIALS, json::TEMPLATE];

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
    /// A whole conversation, in which each answer and its end marker are labelled.
    fn conversation(&self, conversation: &Conversation) -> Result<Sample>;
    /// Leaves out special tokens.
    fn decode(&self, ids: &[u32]) -> Result<String>;
    fn token(&self, id: u32) -> Option<String>;
    /// The number of ids.
    fn size(&self) -> usize;
    /// The token that ends a document.
    fn end_token(&self) -> Option<u32>;
}

pub fn exists(source: &Source) -> bool {
    source.has(JSON) || source.has(TEKKEN)
}

pub fn open(source: &Source) -> Result<Option<Arc<dyn Tokenizer>>> {
    Ok(match (source.has(JSON), source.has(TEKKEN)) {
        (true, _) => Some(Arc::new(json::Json::open(source)?)),
        (_, true) => Some(Arc::new(tekken::Tekken::read(&source.fetch(TEKKEN)?)?)),
        _ => None,
    })
}

/// The hashes of those of its files that it has.
pub fn hashes(source: &Source) -> Result<BTreeMap<String, String>> {
    FILES
        .into_iter()
        .filter(|file| source.has(file))
        .map(|file| Ok((file.into(), source.hash(file)?)))
        .collect()
}

/// The files of a tokenizer with one id for each character, in their order.
pub fn of_characters(alphabet: &BTreeSet<char>) -> [(&'static str, Value); 2] {
    let vocab: Value = alphabet.iter().map(char::to_string).zip(0..).collect();
    let config =
        json!({ "tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false });
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": [] });
    [
        (json::CONFIG, config),
        (
            JSON,
            json!({ "version": "1.0", "added_tokens": [], "decoder": { "type": "Fuse" }, "model": model }),
        ),
    ]
}

/// The first id below `vocab` that both know, and read differently.
pub fn first_difference(a: &dyn Tokenizer, b: &dyn Tokenizer, vocab: usize) -> Option<String> {
    (0..vocab as u32).find_map(|id| {
        let (ours, theirs) = (a.token(id)?, b.token(id)?);
        (ours != theirs).then(|| format!("id {id} is {ours:?} in one and {theirs:?} in the other"))
    })
}
