//! The keys of a task.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::data::{DataPath, Sha256s};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskConfig {
    #[serde(flatten)]
    pub kind: TaskKind,
    /// Its rows, in the forms that `data.path` takes.
    pub path: DataPath,
    /// The SHA-256 of the file, or one for each file.
    pub sha256: Option<Sha256s>,
    /// Reads only the first so many rows.
    #[schemars(range(min = 1))]
    pub limit: Option<usize>,
    /// A minijinja template over a row's columns, or the name of one.
    pub prompt: String,
    /// The same for the right answer. In multiple choice it is an index from 0, or the choice's text.
    pub answer: String,
    /// What stands between a prompt and its answer.
    #[serde(default = "space")]
    pub delimiter: String,
    /// How many solved examples come before each prompt: the first rows of `shots_path`.
    #[serde(default)]
    #[schemars(range(max = 1024))]
    pub shots: usize,
    /// Their rows.
    pub shots_path: Option<DataPath>,
    /// The SHA-256 of that file, or one for each file.
    pub shots_sha256: Option<Sha256s>,
    /// Puts the prompt in the chat template, as a user's message after a turn for each example.
    #[serde(default)]
    pub chat: bool,
}

fn space() -> String {
    " ".into()
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum TaskKind {
    /// The choice with the highest log-probability wins. It gives `accuracy`, and `accuracy_norm`, which divides each by its characters.
    MultipleChoice {
        /// A template for each; or one column or expression that holds their list.
        choices: Texts,
    },
    /// Scores the answer. It gives `accuracy`, where greedy decoding writes all of it, and `perplexity`.
    Loglikelihood,
    /// Writes an answer greedily, and gives `exact_match`.
    Generate {
        /// The most tokens in an answer.
        #[serde(default = "answer_tokens")]
        #[schemars(range(min = 1))]
        max_new_tokens: usize,
        /// An answer ends before this text, or the first of these.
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
