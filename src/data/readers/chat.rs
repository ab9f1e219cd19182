//! `kind = "chat"`: conversations whose answers are the labels.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::messages;
use crate::data::tokenizer::Conversation;
use crate::data::{Reader, Row, Sample, Tokenizer};
use crate::error::{Error, Result};

const MESSAGES: [&str; 3] = ["messages", "conversations", "conversation"];
/// Alpaca's and Dolly's columns. The later ones are appended to the first if a row has them.
const INSTRUCTION: [&str; 3] = ["instruction", "input", "context"];
const RESPONSES: [&str; 3] = ["response", "completion", "output"];
/// The columns that a row may have beside its messages.
pub const CONTEXT: [&str; 4] = ["system", "tools", "functions", "chat_template_kwargs"];

/// A column, or several whose texts are joined by a blank line.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Columns {
    One(String),
    Many(#[schemars(length(min = 1))] Vec<String>),
}

impl Columns {
    pub fn names(&self) -> Vec<&str> {
        match self {
            Self::One(name) => vec![name],
            Self::Many(names) => names.iter().map(String::as_str).collect(),
        }
    }
}

/// How conversations are rendered.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ChatFormat {
    /// A Jinja file that overrides the model's chat template. It is also saved in the export.
    #[schemars(extend("format" = "path", "x-outside-id" = true))]
    pub chat_template: Option<String>,
    /// Variables for the chat template, such as `{ enable_thinking = false }`. A row's `chat_template_kwargs` column
    /// overrides them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("additionalProperties" = { "x-any": true }))]
    pub chat_template_kwargs: BTreeMap<String, Value>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Chat {
    /// The column of OpenAI or ShareGPT messages, by default `messages`, `conversations` or `conversation`.
    #[schemars(extend("x-displaces" = ["prompt_column", "response_column"]))]
    pub messages_column: Option<String>,
    /// For rows with one answer each: the column with the user's text or the messages so far, or a list of columns to
    /// join with a blank line. By default `prompt`, or `instruction` with `input` or `context`.
    #[schemars(extend("x-displaces" = ["messages_column"]))]
    pub prompt_column: Option<Columns>,
    /// The column with the answer, by default `response`, `completion` or `output`.
    #[schemars(extend("x-displaces" = ["messages_column"]))]
    pub response_column: Option<String>,
    #[serde(flatten)]
    pub format: ChatFormat,
}

impl Chat {
    fn is_exchange(&self) -> bool {
        self.prompt_column.is_some() || self.response_column.is_some()
    }

    /// The messages of a row with a prompt and a response. Only the response is labelled.
    fn exchange(&self, row: &Row) -> Result<Vec<Value>> {
        let has = |name: &&str| row.cell(name).is_some();
        let columns = match &self.prompt_column {
            Some(columns) => columns.names(),
            None if !has(&"prompt") && has(&INSTRUCTION[0]) => INSTRUCTION.into_iter().filter(has).collect(),
            None => vec!["prompt"],
        };
        let mut all = prompt(row, &columns)?;
        all.iter_mut()
            .filter(|message| message["role"] == "assistant")
            .for_each(|message| message["weight"] = 0.into());
        let found = RESPONSES.into_iter().find(|name| row.find(name).is_some());
        let column = self.response_column.as_deref().or(found).unwrap_or(RESPONSES[0]);
        if messages::are_in(row, column) {
            all.extend(messages::read(row, column)?);
        } else {
            all.push(json!({ "role": "assistant", "content": row.text(column)? }));
        }
        Ok(all)
    }
}

impl Reader for Chat {
    fn name(&self) -> &'static str {
        "chat"
    }

    fn identity(&self) -> Value {
        let Self { messages_column, prompt_column, response_column, format } = self;
        format.identify(json!({
            "messages_column": messages_column,
            "prompt_column": prompt_column,
            "response_column": response_column,
        }))
    }

    fn columns(&self) -> Vec<&str> {
        let mut columns = Vec::from(CONTEXT);
        columns.extend(self.messages_column.as_deref());
        if self.messages_column.is_none() {
            columns.extend(MESSAGES.into_iter().filter(|_| !self.is_exchange()));
            columns.extend(
                self.prompt_column.as_ref().map_or([&["prompt"], &INSTRUCTION[..]].concat(), Columns::names),
            );
            columns.extend(self.response_column.as_deref().map_or(RESPONSES.into(), |column| vec![column]));
        }
        columns
    }

    fn needs_tokenizer(&self) -> bool {
        true
    }

    fn samples(&self, row: &Row, tokenizer: Option<&dyn Tokenizer>, seq_len: usize) -> Result<Vec<Sample>> {
        let has_any = |names: &[&str]| names.iter().any(|name| row.cell(name).is_some());
        let is_exchange = self.is_exchange() || has_any(&["prompt", INSTRUCTION[0]]) && has_any(&RESPONSES);
        let found = MESSAGES
            .into_iter()
            .find(|name| row.find(name).is_some() || !is_exchange && row.cell(name).is_some());
        let messages = match self.messages_column.as_deref().or(found).filter(|_| !self.is_exchange()) {
            Some(column) => messages::read(row, column)?,
            None if is_exchange => self.exchange(row)?,
            None => {
                let columns = row.fields.keys().map(String::as_str).collect::<Vec<_>>().join("`, `");
                return Err(Error::input("the row has no `messages` or `conversations`").hint(format!(
                    "set `data.prompt_column` and `data.response_column`, or `data.messages_column`; the row has `{columns}`"
                )));
            }
        };
        tokenizer
            .expect("the graph supplies what is needed")
            .conversation(&self.format.conversation(row, messages)?, seq_len)
    }
}

/// The messages in one column, or else one user message with the text of these columns. Empty columns are skipped,
/// unless all are empty.
pub fn prompt(row: &Row, columns: &[&str]) -> Result<Vec<Value>> {
    if let [only] = columns
        && messages::are_in(row, only)
    {
        return messages::read(row, only);
    }
    let is_empty = |column: &&str| {
        row.cell(column)
            .is_some_and(|cell| cell.as_str().map_or(cell.is_null(), |text| text.trim().is_empty()))
    };
    let texts = columns
        .iter()
        .filter(|column| !is_empty(column) || columns.iter().all(is_empty))
        .map(|column| row.text(column));
    Ok(Conversation::asking(&texts.collect::<Result<Vec<_>>>()?.join("\n\n")).messages)
}

impl ChatFormat {
    /// Adds `chat_template_kwargs` to a reader's identity, if there are any.
    pub(super) fn identify(&self, settings: Value) -> Value {
        if self.chat_template_kwargs.is_empty() {
            settings
        } else {
            json!([settings, self.chat_template_kwargs])
        }
    }

    /// Adds the row's `system`, tools and variables, if it has any.
    pub(super) fn conversation(&self, row: &Row, mut messages: Vec<Value>) -> Result<Conversation> {
        if let Some(system) =
            row.find("system").filter(|system| *system != "" && messages[0]["role"] != "system")
        {
            messages.insert(0, json!({ "role": "system", "content": system }));
        }
        let objects = |column: &str| {
            messages::objects(row.find(column).unwrap_or(&Value::Null), &format!("`{column}`"))
        };
        let functions = objects("functions")?
            .into_iter()
            .map(|function| json!({ "type": "function", "function": function }));
        let tools = Vec::from_iter(objects("tools")?.into_iter().chain(functions));
        let row_kwargs = objects("chat_template_kwargs")?
            .into_iter()
            .filter_map(|table| table.as_object().cloned())
            .flatten();
        let kwargs = self.chat_template_kwargs.clone().into_iter().chain(row_kwargs).collect();
        let has_tools = !tools.is_empty() || row.find("tools").is_some_and(|tools| *tools != "");
        Ok(Conversation { messages, tools: has_tools.then_some(tools), kwargs })
    }
}
