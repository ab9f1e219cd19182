//! A `tokenizer.json`, with its chat template.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::AddedToken;

use super::chat::{CONFIG, Conversation, Rendered, Templates};
use super::{Tokenizer, pieces};
use crate::data::Sample;
use crate::error::{Error, FileContext, Result};
use crate::io::{Source, text};

pub struct Json {
    inner: tokenizers::Tokenizer,
    templates: Templates,
    source: String,
    end_token: Option<u32>,
    /// Whether each character of a token stands for one byte.
    is_byte_level: bool,
}

pub const JSON: &str = "tokenizer.json";

/// The ids of a text, and the bytes that each stands for.
struct Encoded {
    ids: Vec<u32>,
    spans: Vec<Range<usize>>,
}

/// The tokens of `added_tokens_decoder` that `tokenizer.json` lacks, in the order of their ids.
pub fn added_by_config(source: &Source) -> Result<Vec<AddedToken>> {
    #[derive(Deserialize)]
    struct TokenizerFile {
        #[serde(default)]
        added_tokens: Vec<Value>,
    }
    let config: Value = source.json(CONFIG)?.unwrap_or_default();
    let Some(listed) = config["added_tokens_decoder"].as_object() else { return Ok(Vec::new()) };
    let path = source.fetch(JSON)?;
    let file: TokenizerFile = serde_json::from_str(&text::read_json_text(&path)?).reading(&path)?;
    let known = std::collections::HashSet::<&str>::from_iter(
        file.added_tokens.iter().filter_map(|token| token["content"].as_str()),
    );
    let added = |(id, token): (&String, &Value)| {
        let content = token["content"].as_str().filter(|content| !known.contains(content))?;
        let is = |flag: &str| token[flag] == true;
        let added = AddedToken::from(content, is("special")).single_word(is("single_word"));
        Some((
            id.parse::<u32>().ok()?,
            added.lstrip(is("lstrip")).rstrip(is("rstrip")).normalized(is("normalized")),
        ))
    };
    Ok(BTreeMap::from_iter(listed.iter().filter_map(added)).into_values().collect())
}

impl Json {
    /// `template`, if given, overrides the tokenizer's chat templates.
    pub fn open(source: &Source, template: Option<&Path>) -> Result<Self> {
        let path = source.fetch(JSON)?;
        let mut inner: tokenizers::Tokenizer = text::read_json_text(&path)?.parse().reading(&path)?;
        inner.with_padding(None).with_truncation(None).reading(&path)?;
        inner.add_tokens(added_by_config(source)?).reading(&path)?;
        let templates = Templates::read(source, template)?;
        // GPT-2's files do not name an `eos_token`.
        let end_token =
            templates.special_tokens.get("eos_token").and_then(Value::as_str).unwrap_or("<|endoftext|>");
        let end_token = inner.token_to_id(end_token);
        let is_byte_level = serde_json::json!(inner.get_decoder()).to_string().contains("ByteLevel");
        Ok(Self { inner, templates, source: source.name.clone(), end_token, is_byte_level })
    }

    fn failure(&self, error: tokenizers::Error) -> Error {
        Error::input(format!("the tokenizer of {} fails: {error}", self.source))
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        // A character-level tokenizer would silently drop unknown characters.
        let by_characters = matches!(self.inner.get_decoder(), Some(tokenizers::DecoderWrapper::Fuse(_)));
        let unknown = |letter: &char| self.inner.token_to_id(letter.encode_utf8(&mut [0; 4])).is_none();
        if let Some(letter) = by_characters.then(|| text.chars().find(unknown)).flatten() {
            return Err(Error::input(format!(
                "the character {letter:?} is not in the training text, and has no id"
            ))
            .hint("remove it from the text"));
        }
        let mut ids = Vec::new();
        for (start, piece) in pieces(text) {
            let encoding = self.inner.encode_fast(piece, add_special_tokens && start == 0);
            ids.extend(encoding.map_err(|error| self.failure(error))?.get_ids());
        }
        Ok(ids)
    }

    fn encode_with_spans(&self, text: &str) -> Result<Encoded> {
        let mut encoded = Encoded { ids: Vec::new(), spans: Vec::new() };
        for (offset, piece) in pieces(text) {
            let encoding = self.inner.encode(piece, false).map_err(|error| self.failure(error))?;
            encoded.ids.extend(encoding.get_ids());
            encoded
                .spans
                .extend(encoding.get_offsets().iter().map(|(start, end)| offset + start..offset + end));
        }
        Ok(encoded)
    }

    fn label(&self, rendered: &Rendered, Encoded { ids, spans }: Encoded) -> Sample {
        let mut labelled = vec![false; ids.len()];
        for answer in &rendered.answers {
            let is_end = |index: usize| {
                spans
                    .get(index)
                    .is_some_and(|span| span.start < answer.closed && Some(ids[index]) == self.end_token)
            };
            for index in spans.partition_point(|span| span.end <= answer.text.start)..ids.len() {
                let span = &spans[index];
                let is_marker = span.end > answer.text.end && self.is_special(ids[index]);
                // Where nothing closes a turn, the model ends it with the marker of the next one.
                labelled[index] |= span.start < answer.closed || is_marker && span.start == answer.text.end;
                // The labels end at the first special token, unless EOS follows it directly. The template writes the
                // rest.
                if span.start >= answer.closed || is_marker && (is_end(index) || !is_end(index + 1)) {
                    break;
                }
            }
        }
        Sample::new(ids, labelled)
    }
}

impl Tokenizer for Json {
    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, false)
    }

    fn raw(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// Without a chat template, a single message is continued as raw text.
    fn prompt(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        match &conversation.messages[..] {
            [only] if self.templates.is_empty() => self.raw(&Conversation::text_of(only)),
            _ => self.ids(&self.templates.prompt(conversation)?, false),
        }
    }

    fn conversation(&self, conversation: &Conversation, seq_len: usize) -> Result<Vec<Sample>> {
        let mut whole = None;
        let texts = self.templates.answers(conversation, |text| {
            let (_, encoded) = whole.insert((text.to_owned(), self.encode_with_spans(text)?));
            Ok(encoded.spans.get(seq_len).map_or(text.len(), |span| span.end))
        })?;
        let sample = |rendered: &Rendered| {
            let known = whole.take_if(|(text, _)| *text == rendered.text).map(|(_, encoded)| encoded);
            Ok(self.label(rendered, known.map_or_else(|| self.encode_with_spans(&rendered.text), Ok)?))
        };
        texts.iter().map(sample).collect()
    }

    fn is_special(&self, id: u32) -> bool {
        self.token(id).is_some_and(|token| self.inner.get_added_vocabulary().is_special_token(&token))
    }

    fn decode_all(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, false).map_err(|error| self.failure(error))
    }

    fn token_bytes(&self, id: u32) -> usize {
        let Some(token) = self.token(id).filter(|_| !self.is_special(id)) else { return 1 };
        if self.is_byte_level {
            return token.chars().count();
        } else if token.len() == 6 && token.starts_with("<0x") {
            return 1;
        }
        // Decoders drop the space before a text's first token.
        let length = |ids: &[u32]| self.decode(ids).map_or(0, |text| text.len());
        length(&[id, id]).saturating_sub(length(&[id])).max(1)
    }

    fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true).map_err(|error| self.failure(error))
    }

    fn size(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    fn end_token(&self) -> Option<u32> {
        self.end_token
    }

    fn token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{base_model, fixture};

    fn with_template(template: &str) -> Json {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, template).unwrap();
        let source = &base_model("llama").files.source;
        Json::open(source, Some(file.path())).unwrap()
    }

    #[test]
    fn conversations_match_transformers() {
        let cases: Vec<Value> = text::read_json(&fixture("chat/cases.json")).unwrap();
        assert!(!cases.is_empty());
        for case in cases {
            let tokenizer = with_template(case["template"].as_str().unwrap());
            let mut conversation = Conversation::new(case["messages"].as_array().unwrap().clone());
            let sample = tokenizer.conversation(&conversation, usize::MAX).unwrap().remove(0);
            assert_eq!(json!(sample.tokens), case["ids"], "{}", case["name"]);
            assert_eq!(
                json!(Vec::from_iter(sample.labelled.into_iter().map(u8::from))),
                case["labels"],
                "{}",
                case["name"]
            );
            conversation.messages.pop();
            assert_eq!(
                json!(tokenizer.prompt(&conversation).unwrap()),
                case["prompt_ids"],
                "{}",
                case["name"]
            );
        }
    }

    #[test]
    fn values_are_printed_as_in_transformers() {
        let expected: Value = text::read_json(&fixture("chat/expressions.json")).unwrap();
        let conversation =
            Conversation { tools: expected["tools"].as_array().cloned(), ..Conversation::asking("q") };
        for case in expected["cases"].as_array().unwrap() {
            let template = case["template"].as_str().unwrap().to_owned() + "{{ messages[0].content }}";
            let text = with_template(&template).templates.prompt(&conversation).unwrap();
            assert_eq!(text.strip_suffix('q'), case["text"].as_str());
        }
    }

    #[test]
    fn a_template_that_was_saved_with_crlf_renders_the_same() {
        let tokenizer =
            with_template("{% for message in messages %}\r\nQ:\r\n{{ message.content }}\r\n{% endfor %}\r\n");
        assert_eq!(tokenizer.templates.prompt(&Conversation::asking("a")).unwrap(), "Q:\na\n");
    }
}
