//! `kind = "prompts"`: questions that the target answers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::data::{Reader, Row, Sample, Tokenizer, chat};
use crate::error::Result;
use crate::flow::Flow;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Prompts {
    /// The column of the user's text, or of messages, whose last answer is then written anew.
    pub prompt_column: String,
    /// The most tokens in an answer.
    #[schemars(range(min = 1))]
    pub max_new_tokens: usize,
    /// The target's sampling temperature. 0 is greedy.
    #[schemars(range(min = 0))]
    pub temperature: f64,
}

impl Default for Prompts {
    fn default() -> Self {
        Self { prompt_column: "prompt".into(), max_new_tokens: 128, temperature: 0.0 }
    }
}

impl Reader for Prompts {
    fn name(&self) -> &'static str {
        "prompts"
    }

    fn identity(&self) -> Value {
        json!(self.prompt_column)
    }

    fn needs_tokenizer(&self) -> bool {
        true
    }

    fn gives(&self) -> Flow {
        Flow::Prompts
    }

    fn sample(&self, row: &Row, tokenizer: Option<&dyn Tokenizer>) -> Result<Sample> {
        let column = &self.prompt_column;
        let lists_messages = row.list(column).is_ok_and(|items| items.first().is_some_and(Value::is_object));
        let mut conversation =
            if lists_messages { chat::conversation(row, column)? } else { chat::question(row, column)? };
        conversation.messages.pop_if(|last| last["role"] == "assistant");
        tokenizer.expect("the graph supplies what is needed").prompt(&conversation).map(Sample::unlabelled)
    }
}
