//! A conversation, in OpenAI's form.

use serde_json::{Map, Value, json};

/// Roles that only some templates know, each with its standard equivalent.
const RARE_ROLES: [(&str, &str); 4] =
    [("developer", "system"), ("ipython", "tool"), ("function", "tool"), ("observation", "tool")];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    /// Further variables of the template, such as `enable_thinking`.
    pub kwargs: Map<String, Value>,
}

impl Conversation {
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, ..Self::default() }
    }

    pub fn asking(text: &str) -> Self {
        Self::new(vec![json!({ "role": "user", "content": text })])
    }

    /// With only its first `count` messages.
    pub fn first(&self, count: usize) -> Self {
        Self {
            messages: self.messages[..count].into(),
            tools: self.tools.clone(),
            kwargs: self.kwargs.clone(),
        }
    }

    /// Replaces each rare role that is not `known` with its standard equivalent.
    pub fn with_standard_roles(mut self, known: impl Fn(&str) -> bool) -> Self {
        for message in &mut self.messages {
            if let Some((_, usual)) =
                RARE_ROLES.iter().find(|(rare, _)| message["role"] == *rare && !known(rare))
            {
                message["role"] = json!(usual);
            }
        }
        self
    }

    /// The text of a message, whether its content is a string or a list of parts.
    pub fn text_of(message: &Value) -> String {
        match &message["content"] {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            Value::Array(parts) if parts.iter().all(|part| part["text"].is_string()) => {
                parts.iter().filter_map(|part| part["text"].as_str()).collect()
            }
            other => super::python::dumps(other, &Default::default()),
        }
    }
}
