//! Datasets and templates disagree on the format of tool calls and contents. A conversation is passed to its template
//! as written, and is converted only if the template would fail on it, garble it or drop part of it.

use serde_json::{Value, json};

use super::conversation::Conversation;
use super::python::dumps;
use super::template::{OUT_OF_FUEL, Template};
use crate::error::{Error, Result};

/// A marker that no real text contains and no template escapes.
const MARK: &str = "mark7f3a9c";

/// The conversions of a message, in groups of alternatives. Later groups are tried first.
const CHANGES: [&[fn(&mut Value)]; 4] =
    [&[empty_content, null_content], &[content_as_text, content_as_parts], &[nest_calls], &[flip_arguments]];

/// The objects with each call's `name` and `arguments`.
fn functions(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.map(|call| if call["function"].is_object() { &mut call["function"] } else { call })
}

fn empty_content(message: &mut Value) {
    if message["content"].is_null() {
        message["content"] = json!("");
    }
}

fn null_content(message: &mut Value) {
    if message["tool_calls"].is_array() && Conversation::text_of(message).is_empty() {
        message["content"] = Value::Null;
    }
}

fn content_as_text(message: &mut Value) {
    if !message["content"].is_null() {
        message["content"] = Conversation::text_of(message).into();
    }
}

fn content_as_parts(message: &mut Value) {
    if message["content"].is_string() {
        message["content"] = json!([{ "type": "text", "text": message["content"] }]);
    }
}

/// From `{name, arguments}` to `{type, function: {name, arguments}}`.
fn nest_calls(message: &mut Value) {
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if !call["function"].is_object() {
            call["function"] = json!({ "name": call["name"], "arguments": call["arguments"] });
            call["type"] = json!("function");
        }
    }
}

/// Converts arguments from a JSON string, as in OpenAI's API, to an object, or the other way round.
fn flip_arguments(message: &mut Value) {
    for function in functions(message) {
        function["arguments"] = match function["arguments"].take() {
            Value::String(text) if text.trim().is_empty() => json!({}),
            Value::String(text) => serde_json::from_str(&text).unwrap_or(text.into()),
            other => dumps(&other, &Default::default()).into(),
        };
    }
}

impl Template {
    /// The conversation in the first format that this template renders completely.
    pub fn fit(&self, conversation: &Conversation) -> Result<Conversation> {
        let names = |role: &str| {
            ['"', '\''].iter().any(|quote| self.source.contains(&format!("== {quote}{role}{quote}")))
        };
        let written = conversation.clone().with_standard_roles(|role| role != "function" && names(role));
        let is_plain = |message: &Value| message["content"].is_string() && !message["tool_calls"].is_array();
        if written.messages.iter().all(is_plain) && !self.source.contains("type") {
            return Ok(written);
        }
        // A few templates write only the name of a call.
        self.first_shape(written.clone(), "arguments").or_else(|error| {
            if error.to_string() == OUT_OF_FUEL {
                Err(error)
            } else {
                self.first_shape(written, "name").map_err(|_| error)
            }
        })
    }

    /// `field` is the part of a tool call that the template must render.
    fn first_shape(&self, written: Conversation, field: &str) -> Result<Conversation> {
        let Err(error) = self.check(&written, field) else { return Ok(written) };
        let mut tried = vec![written];
        for changes in CHANGES.iter().rev().filter(|_| error.to_string() != OUT_OF_FUEL) {
            let earlier = tried.len();
            for (change, index) in
                changes.iter().flat_map(|change| (0..earlier).map(move |index| (change, index)))
            {
                let mut changed = tried[index].clone();
                changed.messages.iter_mut().for_each(change);
                if tried.contains(&changed) {
                    continue;
                } else if self.check(&changed, field).is_ok() {
                    return Ok(changed);
                }
                tried.push(changed);
            }
        }
        Err(error)
    }

    /// Renders the conversation with markers in the calls' `field` and in the contents, and checks that they come out
    /// intact.
    fn check(&self, conversation: &Conversation, field: &str) -> Result<()> {
        let mut marked = conversation.clone();
        let mut expected = Vec::new();
        for (index, message) in marked.messages.iter_mut().enumerate() {
            let mark = format!("{MARK}{index}x");
            for function in functions(message) {
                let arguments = json!({ "key": format!("{mark}call") });
                function[field] = match function[field].as_str() {
                    _ if field == "name" => arguments["key"].clone(),
                    Some(_) => dumps(&arguments, &Default::default()).into(),
                    None => arguments,
                };
                expected.push((index, format!("{mark}call"), "tool call"));
            }
            let is_user = message["role"] == "user";
            match message.get_mut("content") {
                Some(Value::Array(parts)) if parts.last().is_some_and(|part| part["text"].is_string()) => {
                    parts.last_mut().expect("it has one")["text"] = format!("{mark}{MARK}").into();
                }
                Some(Value::String(text)) if is_user => *text = format!("{mark}{MARK}"),
                _ => continue,
            }
            expected.extend(is_user.then_some((index, mark, "text")));
        }
        let text = self.render(&marked, false)?;
        let refuse = |what: String| {
            Err(Error::input(format!("the chat template {what}"))
                .hint("use a model whose template takes such messages, or name one in `data.chat_template`"))
        };
        // Some templates keep only the last exchange's calls, or only the last question.
        let last = |kind| expected.iter().rfind(|(.., what)| *what == kind);
        for (index, mark, what) in [last("tool call"), last("text")].into_iter().flatten() {
            let is_shown = |text: &str| text.contains(mark);
            if !is_shown(&text) && !is_shown(&self.render(&marked.first(index + 1), false)?) {
                return refuse(format!("leaves out the {what} of message {index}"));
            }
        }
        let garbled =
            [format!(r#"\"key\": \"{MARK}"#), format!("'text': '{MARK}"), format!(r#""text": "{MARK}"#)];
        if garbled.iter().any(|garbled| text.contains(garbled)) {
            return refuse("writes a message's JSON in place of its text".into());
        }
        Ok(())
    }
}
