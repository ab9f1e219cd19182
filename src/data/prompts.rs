//! `kind = "prompts"`: questions that the target answers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::template::Conversation;
use super::{Answering, Reader, Row, Tokenizer, chat};
use crate::error::Result;
use crate::types::Sample;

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

    fn answering(&self) -> Option<Answering> {
        Some(Answering { max_new_tokens: self.max_new_tokens, temperature: self.temperature })
    }

    fn sample(&self, row: &Row, tokenizer: Option<&Tokenizer>) -> Result<Sample> {
        let column = &self.prompt_column;
        let mut conversation = match row.get(column)? {
            Value::Array(_) => chat::conversation(row, column)?,
            _ => Conversation::asking(&row.text(column)?),
        };
        conversation.messages.pop_if(|last| last["role"] == "assistant");
        tokenizer.expect("the graph supplies what is needed").prompt(&conversation).map(Sample::unlabelled)
    }
}
