//! Converting OpenAI, ShareGPT and Anthropic messages to OpenAI's format.

use serde_json::{Map, Value, json};

use crate::data::Row;
use crate::error::{Error, Result};

/// The field names for a message's reasoning. `transformers` passes it to templates under the first two.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Whether the column holds messages, and not text.
pub fn are_in(row: &Row, column: &str) -> bool {
    let is_message = |item: &Value| ["role", "from"].iter().any(|key| item.get(key).is_some());
    match row.find(column) {
        Some(Value::String(text)) => {
            is_python_repr(text) || row.list(column).is_ok_and(|items| items.first().is_some_and(is_message))
        }
        other => other.is_some_and(|value| value.is_array() || value.is_object()),
    }
}

/// pandas and `datasets` write messages to CSV in Python's notation. `read` refuses those, so that the notation is not
/// trained on as if it were text.
fn is_python_repr(text: &str) -> bool {
    let has_all = |keys: [&str; 2]| keys.iter().all(|key| text.contains(key));
    text.starts_with("[{'")
        && text.ends_with("}]")
        && (has_all(["'role': '", "'content': "]) || has_all(["'from': '", "'value': "]))
}

pub fn read(row: &Row, column: &str) -> Result<Vec<Value>> {
    let items = match row.get(column)? {
        one @ Value::Object(_) => std::slice::from_ref(one).into(),
        _ => row.list(column)?,
    };
    let mut messages = Vec::new();
    for (index, item) in items.iter().enumerate() {
        add(&mut messages, item).map_err(|error| error.within(format!("`{column}[{index}]`")))?;
    }
    if messages.is_empty() {
        return Err(Error::input(format!("`{column}` is empty")).hint("remove the row"));
    }
    Ok(messages)
}

/// A list of objects from one object, a list of them, or JSON strings of either.
pub fn objects(value: &Value, what: &str) -> Result<Vec<Value>> {
    match value {
        Value::Object(_) => Ok(vec![value.clone()]),
        Value::Array(items) => {
            Ok(items.iter().map(|item| objects(item, what)).collect::<Result<Vec<_>>>()?.concat())
        }
        Value::String(text) if text.trim().is_empty() => Ok(Vec::new()),
        Value::String(text) => match serde_json::from_str::<Value>(text) {
            Ok(parsed) => objects(&parsed, what),
            Err(error) => Err(Error::input(format!("{what} is not JSON: {error}"))
                .hint("write an object, or a list of them")),
        },
        Value::Null => Ok(Vec::new()),
        _ => Err(Error::input(format!("{what} is not an object or a list of them"))),
    }
}

fn call(id: &Value, name: &Value, arguments: &Value) -> Value {
    let mut call = json!({ "type": "function", "function": { "name": name, "arguments": arguments } });
    if !id.is_null() {
        call["id"] = id.clone();
    }
    call
}

/// Converts tool calls that are written as `{name, arguments}`.
fn bare_calls(value: &Value) -> Result<Vec<Value>> {
    let arguments =
        |bare: &Value| bare.get("arguments").or(bare.get("parameters")).cloned().unwrap_or(json!({}));
    let each = objects(value, "the call")?.into_iter().map(|bare| match bare.get("function") {
        Some(_) => bare,
        None => call(&bare["id"], &bare["name"], &arguments(&bare)),
    });
    Ok(each.collect())
}

/// Converts one message and appends it. It may become several messages, or be merged into the previous one.
fn add(messages: &mut Vec<Value>, item: &Value) -> Result<()> {
    let mut fields = item.as_object().cloned().unwrap_or_default();
    fields.retain(|_, value| !value.is_null());
    let mut take = |names: [&str; 2]| names.into_iter().find_map(|name| fields.shift_remove(name));
    let raw_role = take(["role", "from"]).as_ref().and_then(Value::as_str).map(str::to_lowercase);
    let raw_role = raw_role.ok_or_else(|| Error::input("the message has no `role` or `from`"))?;
    let mut content = take(["content", "value"]);
    let mut calls = objects(&fields.shift_remove("tool_calls").unwrap_or_default(), "`tool_calls`")?;
    calls.extend(bare_calls(&fields.shift_remove("function_call").unwrap_or_default())?);
    let role = match raw_role.as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "bot" | "model" => "assistant",
        "function_call" | "tool_call" => {
            calls.extend(bare_calls(&content.replace(json!("")).unwrap_or_default())?);
            "assistant"
        }
        "tool" | "tool_response" | "function_response" => "tool",
        known @ ("system" | "developer" | "ipython" | "function" | "observation") => known,
        other => {
            return Err(Error::input(format!("the role `{other}` is not known"))
                .hint("use system, user, assistant or tool"));
        }
    };
    let is_result = ["tool", "ipython", "function", "observation"].contains(&role);
    let before = messages.len();
    let content = match content {
        Some(Value::Number(number)) => Some(number.to_string().into()),
        Some(result) if is_result => Some(result),
        Some(Value::Array(parts)) => Some(text_parts(parts, &mut fields, &mut calls, messages)?),
        Some(text @ Value::String(_)) => Some(text),
        None if !calls.is_empty() => None,
        _ => return Err(Error::input("the message has no text in `content` or `value`")),
    };
    if messages.len() > before && content == Some(json!("")) {
        return Ok(());
    } else if calls.iter().any(|call| !call.get("function").unwrap_or(call)["name"].is_string()) {
        return Err(Error::input("a tool call has no `name`"));
    }
    // Some datasets give each tool call its own message. Those are merged into one assistant message.
    if let Some(last) =
        messages.last_mut().filter(|last| raw_role.ends_with("_call") && last["role"] == "assistant")
    {
        last["tool_calls"] = [objects(&last["tool_calls"], "`tool_calls`")?, calls].concat().into();
        return Ok(());
    }
    if let Some(reasoning) = REASONING.iter().find_map(|name| fields.get(*name)).cloned() {
        fields.entry(REASONING[1]).or_insert(reasoning.clone());
        fields.insert(REASONING[0].into(), reasoning);
    }
    let standard = [
        ("role", Some(role.into())),
        ("content", content),
        ("tool_calls", (!calls.is_empty()).then(|| calls.into())),
    ];
    messages.push(
        standard
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?)))
            .chain(fields)
            .collect(),
    );
    Ok(())
}

/// Returns the text parts. Anthropic's other blocks become the message's reasoning, its tool calls, and tool results in
/// `messages`.
fn text_parts(
    parts: Vec<Value>,
    fields: &mut Map<String, Value>,
    calls: &mut Vec<Value>,
    messages: &mut Vec<Value>,
) -> Result<Value> {
    let mut texts = Vec::new();
    for part in parts {
        match (part.as_str().or(part["text"].as_str()), part["type"].as_str()) {
            (Some(text), _) => texts.push(json!({ "type": "text", "text": text })),
            (_, Some("thinking")) => drop(fields.insert(REASONING[0].into(), part["thinking"].clone())),
            (_, Some("tool_use")) => calls.push(call(&part["id"], &part["name"], &part["input"])),
            (_, Some("tool_result")) => {
                messages.push(json!({ "role": "tool", "content": part["content"], "tool_call_id": part["tool_use_id"] }));
            }
            _ => return Err(Error::input("a part of the content is not text")),
        }
    }
    Ok(if texts.is_empty() { json!("") } else { texts.into() })
}

#[cfg(test)]
#[test]
fn messages_in_pythons_notation_are_refused() {
    let row =
        |text: &str| Row { place: String::new(), fields: Map::from_iter([("prompt".into(), text.into())]) };
    for text in ["[{'content': 'Hi', 'role': 'user'}]", "[{'from': 'human', 'value': 'Hi'}]"] {
        assert!(are_in(&row(text), "prompt"), "{text}");
        assert!(read(&row(text), "prompt").unwrap_err().to_string().contains("not a list in JSON"));
    }
    for text in ["[{'name': 'Ann', 'role': 'nurse'}]", "Explain [{'role': 'user', 'content': 'Hi'}]"] {
        assert!(!are_in(&row(text), "prompt"), "{text}");
    }
}
