//! The keys of a task.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{DataPath, Sha256s};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskConfig {
    #[serde(flatten)]
    pub kind: TaskKind,
    /// The task's rows, in the forms that `data.path` takes.
    pub path: DataPath,
    /// The SHA-256 of the file, or one for each file.
    pub sha256: Option<Sha256s>,
    /// Reads only this many rows, from the start.
    #[schemars(range(min = 1))]
    pub limit: Option<usize>,
    /// The prompt: a minijinja template over a row's columns, or a column's name.
    pub prompt: String,
    /// The correct answer, as a template or a column's name. In multiple choice it is an index from 0, or the
    /// choice's text.
    pub answer: String,
    /// The text between a prompt and its answer.
    #[serde(default = "space")]
    pub delimiter: String,
    /// The number of few-shot examples before each prompt. They are the first rows of `shots_path`.
    #[serde(default)]
    #[schemars(range(max = 1024))]
    pub shots: usize,
    /// The rows of the few-shot examples.
    pub shots_path: Option<DataPath>,
    /// The SHA-256 of that file, or one for each file.
    pub shots_sha256: Option<Sha256s>,
    /// Applies the chat template. The prompt is a user message, after a user and an assistant turn for each example.
    #[serde(default)]
    pub chat: bool,
}

fn space() -> String {
    " ".into()
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum TaskKind {
    /// The choice with the highest log-probability wins. The metrics are `accuracy`, and `accuracy_norm`, which
    /// divides each log-probability by the choice's length in characters.
    MultipleChoice {
        /// A list with a template for each choice; or one column or expression that holds the list of choices.
        choices: Texts,
    },
    /// Scores the given answer. The metrics are `perplexity`, and `accuracy`: how often greedy decoding would
    /// produce the whole answer.
    Loglikelihood,
    /// Generates an answer greedily. The metric is `exact_match`.
    Generate {
        /// The most tokens in an answer.
        #[serde(default = "answer_tokens")]
        #[schemars(range(min = 1))]
        max_new_tokens: usize,
        /// A stop string, or a list of them. The answer ends before the first one.
        stop: Option<Texts>,
        /// A regex. Its last match, or that match's first group, is compared in place of the whole text.
        extract: Option<String>,
    },
}

fn answer_tokens() -> usize {
    256
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Texts {
    One(String),
    Many(#[schemars(length(min = 1))] Vec<String>),
}

impl Texts {
    pub fn all(&self) -> &[String] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::Many(texts) => texts,
        }
    }
}

impl TaskKind {
    pub fn writes(&self) -> bool {
        matches!(self, Self::Generate { .. })
    }

    pub fn describe(&self) -> &'static str {
        match self {
            Self::MultipleChoice { .. } => "multiple choice",
            Self::Loglikelihood => "log-likelihood",
            Self::Generate { .. } => "generated answers",
        }
    }
}

impl TaskConfig {
    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut DataPath> {
        [&mut self.path].into_iter().chain(&mut self.shots_path)
    }
}
