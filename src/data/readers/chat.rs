//! `kind = "chat"`: conversations whose answers are the labels.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::data::tokenizer::Conversation;
use crate::data::{Reader, Row, Sample, Tokenizer};
use crate::error::{Error, Result};

const MESSAGES: [&str; 2] = ["messages", "conversations"];
/// The columns that a row may have beside its messages.
pub const CONTEXT: [&str; 2] = ["system", "tools"];

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Chat {
    /// The column of OpenAI or ShareGPT messages, by default `messages` or `conversations`.
    #[schemars(extend("x-displaces" = ["prompt_column", "response_column"]))]
    pub messages_column: Option<String>,
    /// The column of the user's text, for rows with one exchange each.
    #[schemars(extend("x-displaces" = ["messages_column"]))]
    pub prompt_column: Option<String>,
    /// The column of the answer to it.
    #[schemars(extend("x-displaces" = ["messages_column"]))]
    pub response_column: Option<String>,
}

impl Reader for Chat {
    fn name(&self) -> &'static str {
        "chat"
    }

    fn identity(&self) -> Value {
        json!(self)
    }

    fn columns(&self) -> Vec<&str> {
        let own = match (self.prompt_column.as_deref(), self.response_column.as_deref()) {
            (None, None) => self.messages_column.as_deref().map_or(MESSAGES.into(), |column| vec![column]),
            (prompt, response) => vec![prompt.unwrap_or("prompt"), response.unwrap_or("response")],
        };
        [&own[..], &CONTEXT].concat()
    }

    fn needs_tokenizer(&self) -> bool {
        true
    }

    fn sample(&self, row: &Row, tokenizer: Option<&dyn Tokenizer>, seq_len: usize) -> Result<Sample> {
        let conversation = if self.prompt_column.is_some() || self.response_column.is_some() {
            let mut conversation = question(row, self.prompt_column.as_deref().unwrap_or("prompt"))?;
            let answer = row.text(self.response_column.as_deref().unwrap_or("response"))?;
            conversation.messages.push(json!({ "role": "assistant", "content": answer }));
            conversation
        } else {
            let usual = MESSAGES.into_iter().find(|name| row.cell(name).is_some());
            let column = self.messages_column.as_deref().or(usual).ok_or_else(|| {
                let columns = row.fields.keys().map(String::as_str).collect::<Vec<_>>().join("`, `");
                Error::input("the row has no `messages` or `conversations`")
                    .hint(format!("set `data.prompt_column` and `data.response_column`, or `data.messages_column`; the row has `{columns}`"))
            })?;
            conversation(row, column)?
        };
        tokenizer.expect("the graph supplies what is needed").conversation(&conversation, seq_len)
    }
}

/// Reads a column of messages, in OpenAI's or ShareGPT's form, into OpenAI's.
pub fn conversation(row: &Row, column: &str) -> Result<Conversation> {
    let items = row.list(column)?;
    let each = items
        .iter()
        .enumerate()
        .map(|(index, item)| message(item).map_err(|e| e.within(format!("`{column}[{index}]`"))));
    let messages: Vec<Value> = each.collect::<Result<_>>()?;
    if messages.is_empty() {
        return Err(Error::input(format!("`{column}` is empty")).hint("remove the row"));
    }
    with_context(row, messages)
}

/// Reads a column of text as a user's message.
pub fn question(row: &Row, column: &str) -> Result<Conversation> {
    with_context(row, Conversation::asking(&row.text(column)?).messages)
}

/// Adds the row's `system` and `tools`, if it has any.
fn with_context(row: &Row, mut messages: Vec<Value>) -> Result<Conversation> {
    if let Some(system) = row.find("system").filter(|system| *system != "" && messages[0]["role"] != "system")
    {
        messages.insert(0, json!({ "role": "system", "content": system }));
    }
    let tools = row.find("tools").filter(|tools| *tools != "").map(|_| row.list("tools")).transpose()?;
    Ok(Conversation { messages, tools: tools.map(Vec::from) })
}

fn message(item: &Value) -> Result<Value> {
    let mut fields = item.as_object().cloned().unwrap_or_default();
    fields.retain(|_, value| !value.is_null());
    let mut take = |names: [&str; 2]| names.into_iter().find_map(|name| fields.shift_remove(name));
    let role = take(["role", "from"]);
    let content = take(["content", "value"]);
    let role = match role.as_ref().and_then(Value::as_str).map(str::to_lowercase).as_deref() {
        Some("user" | "human") => "user",
        Some("assistant" | "gpt" | "bot" | "model") => "assistant",
        Some("system" | "developer") => "system",
        Some("tool" | "observation") => "tool",
        Some(other) => {
            return Err(Error::input(format!("the role `{other}` is not known"))
                .hint("use system, user, assistant or tool"));
        }
        None => return Err(Error::input("the message has no `role` or `from`")),
    };
    let content = match content {
        Some(Value::String(text)) => text,
        Some(Value::Number(number)) => number.to_string(),
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| part.as_str().or(part["text"].as_str()));
            texts
                .collect::<Option<String>>()
                .ok_or_else(|| Error::input("a part of the content is not text"))?
        }
        None if fields.contains_key("tool_calls") => String::new(),
        _ => return Err(Error::input("the message has no text in `content` or `value`")),
    };
    fields.extend([("role".into(), role.into()), ("content".into(), content.into())]);
    Ok(fields.into())
}
