//! A `tokenizer.json`, with its chat template.

use serde_json::Value;

use super::template::Template;
use super::{Conversation, Tokenizer, pieces};
use crate::data::Sample;
use crate::error::{Error, FileContext, Result};
use crate::io::{Source, text};

pub struct Json {
    inner: tokenizers::Tokenizer,
    /// Fails only where it is used, since ids and raw text need none.
    template: Option<Result<Template>>,
    source: String,
    end_token: Option<u32>,
    /// Whether each character of a token stands for one byte.
    is_byte_level: bool,
}

pub const JSON: &str = "tokenizer.json";
pub const CONFIG: &str = "tokenizer_config.json";
pub const SPECIALS: &str = "special_tokens_map.json";
pub const TEMPLATE: &str = "chat_template.jinja";

impl Json {
    pub fn open(source: &Source) -> Result<Self> {
        let path = source.fetch(JSON)?;
        let mut inner: tokenizers::Tokenizer = text::read_json_text(&path)?.parse().reading(&path)?;
        inner.with_padding(None).with_truncation(None).reading(&path)?;
        let config: Value = source.json(CONFIG)?.unwrap_or_default();
        let specials: Value = source.json(SPECIALS)?.unwrap_or_default();
        let variables = ["bos_token", "eos_token", "unk_token", "pad_token"].into_iter().filter_map(|name| {
            let text = [&config[name], &specials[name]]
                .into_iter()
                .find_map(|token| token.as_str().or(token["content"].as_str()));
            Some((name.to_owned(), text?.into()))
        });
        let variables: serde_json::Map<String, Value> = variables.collect();
        // GPT-2's files do not name theirs.
        let end_token =
            inner.token_to_id(variables.get("eos_token").and_then(Value::as_str).unwrap_or("<|endoftext|>"));
        let template = match &config["chat_template"] {
            _ if source.has(TEMPLATE) => Some(text::read_text(&source.fetch(TEMPLATE)?, 1 << 20)?),
            Value::Array(named) => named
                .iter()
                .find(|entry| entry["name"] == "default")
                .and_then(|entry| entry["template"].as_str())
                .map(String::from),
            other => other.as_str().map(String::from),
        };
        let template =
            template.map(|text| Template::new(&text, variables).map_err(|error| error.within(&source.name)));
        let is_byte_level = serde_json::json!(inner.get_decoder()).to_string().contains("ByteLevel");
        Ok(Self { inner, template, source: source.name.clone(), end_token, is_byte_level })
    }

    fn failure(&self, error: tokenizers::Error) -> Error {
        Error::input(format!("the tokenizer of {} fails: {error}", self.source))
    }

    fn template(&self) -> Result<&Template> {
        let missing = || {
            Error::input(format!("{} has no chat template", self.source))
                .hint("use an instruction-tuned model, or add a chat_template.jinja to a copy of its folder")
        };
        self.template.as_ref().ok_or_else(missing)?.as_ref().map_err(Error::clone)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        // A tokenizer of characters would drop those that it does not know.
        let by_characters = matches!(self.inner.get_decoder(), Some(tokenizers::DecoderWrapper::Fuse(_)));
        let unknown = |letter: &char| self.inner.token_to_id(letter.encode_utf8(&mut [0; 4])).is_none();
        if let Some(letter) = by_characters.then(|| text.chars().find(unknown)).flatten() {
            return Err(Error::input(format!(
                "the character {letter:?} is not in the training text, and has no id"
            ))
            .hint("remove it"));
        }
        let mut ids = Vec::new();
        for (start, piece) in pieces(text) {
            let encoding = self.inner.encode_fast(piece, add_special_tokens && start == 0);
            ids.extend(encoding.map_err(|error| self.failure(error))?.get_ids());
        }
        Ok(ids)
    }

    fn is_special(&self, id: u32) -> bool {
        self.token(id).is_some_and(|token| self.inner.get_added_vocabulary().is_special_token(&token))
    }
}

impl Tokenizer for Json {
    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, false)
    }

    fn raw(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// A model with no template continues a lone message.
    fn prompt(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        match (&self.template, &conversation.messages[..]) {
            (None, [only]) => self.raw(only["content"].as_str().unwrap_or_default()),
            _ => self.ids(&self.template()?.render(conversation, true)?, false),
        }
    }

    fn conversation(&self, conversation: &Conversation, seq_len: usize) -> Result<Sample> {
        let template = self.template()?;
        let text = template.render(conversation, false)?;
        let mut ids = Vec::new();
        let mut spans = Vec::new();
        for (offset, piece) in pieces(&text) {
            let encoding = self.inner.encode(piece, false).map_err(|error| self.failure(error))?;
            ids.extend(encoding.get_ids());
            spans.extend(encoding.get_offsets().iter().map(|(start, end)| offset + start..offset + end));
        }
        let horizon = spans.get(seq_len).map_or(text.len(), |span| span.end);
        let mut labelled = vec![false; ids.len()];
        for answer in template.answers(conversation, &text, horizon)? {
            for index in spans.partition_point(|span| span.end <= answer.text.start)..ids.len() {
                let span = &spans[index];
                labelled[index] |= span.start < answer.closed;
                // The model stops at the first special token, so what follows is the template's.
                if span.start >= answer.closed || span.end > answer.text.end && self.is_special(ids[index]) {
                    break;
                }
            }
        }
        Ok(Sample::new(ids, labelled))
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
    use crate::data::{Row, chat};
    use crate::testing::{base_model, fixture};

    fn with_template(template: &str) -> Json {
        let mut tokenizer = Json::open(&base_model("llama").files.source).unwrap();
        let variables = json!({"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"});
        tokenizer.template = Some(Template::new(template, variables.as_object().unwrap().clone()));
        tokenizer
    }

    #[test]
    fn conversations_match_transformers() {
        let cases: Vec<Value> = text::read_json(&fixture("chat/cases.json")).unwrap();
        assert!(!cases.is_empty());
        for case in cases {
            let tokenizer = with_template(case["template"].as_str().unwrap());
            let mut conversation =
                Conversation { messages: case["messages"].as_array().unwrap().clone(), tools: None };
            let sample = tokenizer.conversation(&conversation, usize::MAX).unwrap();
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
    fn sharegpt_and_parts_read_like_plain_messages() {
        let read = |messages: Value| {
            let row = Row { place: String::new(), fields: [("m".into(), messages)].into_iter().collect() };
            chat::conversation(&row, "m").unwrap().messages
        };
        let plain = read(json!([{"role": "user", "content": "ab"}, {"role": "assistant", "content": "c"}]));
        let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
        assert_eq!(
            read(json!([{"from": "Human", "value": parts}, {"from": "gpt", "value": "c", "weight": null}])),
            plain
        );
    }

    #[test]
    fn a_template_that_was_saved_with_crlf_renders_the_same() {
        let tokenizer =
            with_template("{% for message in messages %}\r\nQ:\r\n{{ message.content }}\r\n{% endfor %}\r\n");
        assert_eq!(
            tokenizer.template().unwrap().render(&Conversation::asking("a"), false).unwrap(),
            "Q:\na\n"
        );
    }

    #[test]
    fn tojson_is_spaced_like_python() {
        let tokenizer = with_template("{{ tools | tojson }}");
        let conversation =
            Conversation { messages: vec![], tools: Some(vec![json!({"b": "<,\n>", "a": [1, 2], "c": {}})]) };
        assert_eq!(
            tokenizer.template().unwrap().render(&conversation, false).unwrap(),
            r#"[{"b": "<,\n>", "a": [1, 2], "c": {}}]"#
        );
    }
}
