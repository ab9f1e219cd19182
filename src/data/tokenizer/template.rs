//! Chat templates, rendered as `transformers` renders them, and where their answers lie.

use std::ops::Range;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Conversation, template_guard};
use crate::data::row::memory;
use crate::error::{Error, Result};

/// Stands in for an answer. No template changes it, and no text holds it.
const PLACEHOLDER: &str = "\u{10FFFD}answer\u{10FFFD}";
/// A template's budget for one conversation grows with its size. A unit pays for an instruction, or 64 bytes.
const LEAST_FUEL: usize = 1_000_000;
const MOST_FUEL: usize = 8_000_000;
/// Finding each answer takes a rendering of the whole conversation.
const MAX_ANSWERS: usize = 512;

/// Bytes of a rendered conversation.
pub struct Answer {
    pub text: Range<usize>,
    /// The end of what the template writes to close the turn.
    pub closed: usize,
}

pub struct Template {
    environment: Environment<'static>,
    /// `bos_token` and the like.
    variables: Map<String, Value>,
}

impl Template {
    pub fn new(source: &str, variables: Map<String, Value>) -> Result<Self> {
        // Generation markers are an extension of `transformers` that renders as its contents.
        let markers =
            regex::Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("a valid pattern");
        let source = markers.replace_all(source, |found: &regex::Captures| {
            format!("{}{}{}", &found[1], if found.get(2).is_some() { "endif" } else { "if true" }, &found[3])
        });
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?,
        );
        environment.set_debug(false);
        environment.add_function(template_guard::FUNCTION, template_guard::check_depth);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| -> Result<(), minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        // Today's date would make the same recipe give other samples tomorrow.
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, jiff::civil::date(2025, 1, 1).at(0, 0, 0, 0))
                .unwrap_or_default()
        });
        environment.add_filter("tojson", to_json);
        // Jinja reads any line ending as a newline.
        let source = template_guard::guarded(&source.replace("\r\n", "\n"));
        environment.add_template_owned("chat_template", source).map_err(failure)?;
        Ok(Self { environment, variables })
    }

    pub fn render(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let mut context = self.variables.clone();
        context.insert("messages".into(), json!(conversation.messages));
        context.insert("tools".into(), json!(conversation.tools));
        context.insert("add_generation_prompt".into(), add_generation_prompt.into());
        let size: usize = context.values().map(memory).sum();
        let mut environment = self.environment.clone();
        environment.set_fuel(Some((LEAST_FUEL + 4 * size).min(MOST_FUEL) as u64));
        environment
            .get_template("chat_template")
            .and_then(|template| template.render(Serde(&context)))
            .map_err(failure)
    }

    /// The answers in a conversation's `text`, up to the first that starts past the byte `horizon`. An answer is the
    /// part that changes when its message is replaced, which needs no markers and survives templates that trim or rewrite.
    pub fn answers(&self, conversation: &Conversation, text: &str, horizon: usize) -> Result<Vec<Answer>> {
        let mut answers: Vec<Answer> = Vec::new();
        for (index, message) in conversation.messages.iter().enumerate() {
            if message["role"] != "assistant" || message["weight"] == 0.0 {
                continue;
            } else if answers.last().is_some_and(|last| last.text.start > horizon) {
                break;
            } else if answers.len() == MAX_ANSWERS {
                return Err(Error::input(format!(
                    "`seq_len` holds more than the limit of {MAX_ANSWERS} of its answers"
                ))
                .hint("split the conversation, or lower `seq_len`"));
            }
            let mut changed = conversation.clone();
            changed.messages[index] = json!({ "role": "assistant", "content": PLACEHOLDER });
            let around = |conversation: &Conversation| -> Result<(String, String)> {
                let text = self.render(conversation, false)?;
                let (before, after) = text.split_once(PLACEHOLDER).ok_or_else(|| {
                    Error::input(format!("the chat template leaves out the text of message {index}"))
                })?;
                Ok((before.into(), after.into()))
            };
            let (before, after) = around(&changed)?;
            let start = shared(text.chars(), before.chars());
            let end = text.len() - shared(text[start..].chars().rev(), after.chars().rev());
            // The template may itself write what the answer begins with, such as `<think>`.
            let whole = message["content"].as_str().and_then(|content| text[..end].strip_suffix(content));
            changed.messages.truncate(index + 1);
            let closing = shared(text[end..].chars(), around(&changed)?.1.trim_end().chars());
            answers.push(Answer {
                text: whole.map_or(start, |before| before.len().min(start))..end,
                closed: end + closing,
            });
        }
        Ok(answers)
    }
}

/// The bytes that two texts have in common before they first differ.
fn shared(a: impl Iterator<Item = char>, b: impl Iterator<Item = char>) -> usize {
    a.zip(b).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()
}

fn failure(error: minijinja::Error) -> Error {
    if error.kind() == ErrorKind::OutOfFuel {
        return Error::input("the chat template fails: it passes the limit of its instructions and memory")
            .hint("look for a loop that never ends, or a text that keeps growing");
    }
    Error::input(format!("the chat template fails: {error}"))
}

/// Python's `json.dumps`, whose spaces become tokens, and which leaves HTML alone.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let indent: Option<usize> = options.get("indent")?;
    let mut bytes = Vec::new();
    let spaces = vec![b' '; indent.unwrap_or(0).min(64)];
    let formatter = serde_json::ser::PrettyFormatter::with_indent(&spaces);
    value
        .serialize(&mut serde_json::Serializer::with_formatter(&mut bytes, formatter))
        .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(if indent.is_some() { text.into() } else { text.replace(",\n", ", ").replace('\n', "") })
}
