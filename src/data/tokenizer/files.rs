//! The files that a tokenizer is stored in.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use super::json::JSON;
use super::{Tokenizer, chat, json, tekken};
use crate::error::{Error, Result};
use crate::io::Source;

pub const TEKKEN: &str = "tekken.json";

/// The files that a tokenizer is read from.
pub const FILES: [&str; 5] = [JSON, TEKKEN, chat::CONFIG, chat::SPECIALS, chat::TEMPLATE];

pub fn exists(source: &Source) -> bool {
    source.has(JSON) || source.has(TEKKEN)
}

pub fn open(source: &Source) -> Result<Option<Arc<dyn Tokenizer>>> {
    open_with(source, None)
}

/// `template`, if given, overrides the tokenizer's chat templates.
pub fn open_with(source: &Source, template: Option<&Path>) -> Result<Option<Arc<dyn Tokenizer>>> {
    source.shared(json!(["tokenizer", template.map(Path::to_string_lossy)]), || read(source, template))
}

fn read(source: &Source, template: Option<&Path>) -> Result<Option<Arc<dyn Tokenizer>>> {
    Ok(match (source.has(JSON), source.has(TEKKEN)) {
        (true, _) => Some(Arc::new(json::Json::open(source, template)?)),
        (_, true) if template.is_some() => {
            return Err(Error::input(
                "a Tekken tokenizer has a chat format of its own, and takes no template",
            )
            .hint("remove `chat_template`"));
        }
        (_, true) => Some(Arc::new(tekken::Tekken::read(&source.fetch(TEKKEN)?)?)),
        _ => None,
    })
}

/// Whether its config has tokens that its `tokenizer.json` lacks.
pub fn adds_tokens(source: &Source) -> Result<bool> {
    source.shared("adds tokens".into(), || Ok(source.has(JSON) && !json::added_by_config(source)?.is_empty()))
}

/// Whether its `tokenizer.json` has all its tokens, and its chat template only wraps each message's text.
pub fn is_plain(source: &Source) -> Result<bool> {
    let find =
        || Ok(!source.has(JSON) || chat::Templates::read(source, None)?.is_plain() && !adds_tokens(source)?);
    source.shared("is plain".into(), find)
}

/// The hashes of its tokenizer files.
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
        (chat::CONFIG, config),
        (
            JSON,
            json!({ "version": "1.0", "added_tokens": [], "decoder": { "type": "Fuse" }, "model": model }),
        ),
    ]
}
