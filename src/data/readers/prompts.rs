//! `kind = "prompts"`: questions that the target answers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::chat::{self, ChatFormat, Columns};
use crate::data::tokenizer::Conversation;
use crate::data::{Reader, Row, Sample, Tokenizer};
use crate::error::{Error, Result};
use crate::flow::Flow;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Prompts {
    /// The column with the user's text, or with messages, whose last answer is then regenerated; or a list of columns
    /// to join with a blank line.
    pub prompt_column: Columns,
    /// The maximum number of tokens in an answer.
    #[schemars(range(min = 1))]
    pub max_new_tokens: usize,
    /// The target's sampling temperature. 0 is greedy.
    #[schemars(range(min = 0))]
    pub temperature: f64,
    /// Nucleus sampling: samples from the most likely tokens whose probabilities add up to this. By default, from the
    /// target's generation config.
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    pub top_p: Option<f64>,
    /// Samples from this many of the most likely tokens, or from all with 0. By default, from the target's generation
    /// config.
    pub top_k: Option<usize>,
    /// Penalizes tokens that are already in the prompt or the answer. 1 turns it off. By default, from the target's
    /// generation config.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub repetition_penalty: Option<f64>,
    #[serde(flatten)]
    pub format: ChatFormat,
}

impl Default for Prompts {
    fn default() -> Self {
        Self {
            prompt_column: Columns::One("prompt".into()),
            max_new_tokens: 128,
            temperature: 0.0,
            top_p: None,
            top_k: None,
            repetition_penalty: None,
            format: ChatFormat::default(),
        }
    }
}

impl Prompts {
    /// Reads prompts from this column, with the other keys at their defaults.
    pub fn in_column(column: &str) -> Self {
        Self { prompt_column: Columns::One(column.into()), ..Self::default() }
    }

    /// A row's conversation, without its final answer.
    pub fn conversation(&self, row: &Row) -> Result<Conversation> {
        let mut conversation =
            self.format.conversation(row, chat::prompt(row, &self.prompt_column.names())?)?;
        conversation.messages.pop_if(|last| last["role"] == "assistant");
        if conversation.messages.is_empty() {
            return Err(Error::input("the row has only an answer, and no prompt").hint("remove the row"));
        }
        Ok(conversation)
    }
}

impl Reader for Prompts {
    fn name(&self) -> &'static str {
        "prompts"
    }

    fn identity(&self) -> Value {
        self.format.identify(json!(self.prompt_column))
    }

    fn columns(&self) -> Vec<&str> {
        [&self.prompt_column.names()[..], &chat::CONTEXT].concat()
    }

    fn needs_tokenizer(&self) -> bool {
        true
    }

    fn gives(&self) -> Flow {
        Flow::Prompts
    }

    fn samples(&self, row: &Row, tokenizer: Option<&dyn Tokenizer>, _: usize) -> Result<Vec<Sample>> {
        let conversation = self.conversation(row)?;
        Ok(vec![Sample::unlabelled(
            tokenizer.expect("the graph supplies what is needed").prompt(&conversation)?,
        )])
    }
}
