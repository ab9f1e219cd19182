//! From a task's rows to tokens, split between prompt and answer as lm-evaluation-harness splits them.

use std::ops::ControlFlow;

use regex::Regex;
use serde_json::{Value, json};

use super::config::{TaskConfig, TaskKind, Texts};
use super::template::RowTemplate;
use crate::data::tokenizer::{Conversation, Tokenizer};
use crate::data::{DataFile, Row, read_rows, row_files};
use crate::error::{Error, Result};
use crate::io::{Store, hash};

const BETWEEN_SHOTS: &str = "\n\n";

#[derive(Clone)]
pub struct TaskFiles {
    pub rows: Vec<DataFile>,
    pub shots: Vec<DataFile>,
}

/// One row with its templates filled in.
struct RenderedRow {
    place: String,
    prompt: String,
    choices: Vec<String>,
    answer: Value,
}

pub struct Question {
    pub prompt: Vec<u32>,
    /// What is scored: the choices, or the answer alone. Each has its tokens and its length in characters.
    pub continuations: Vec<(Vec<u32>, usize)>,
    /// The index of the correct continuation.
    pub right: usize,
    pub answer: String,
}

pub struct Task {
    pub name: String,
    pub kind: TaskKind,
    pub extract: Option<Regex>,
    pub questions: Vec<Question>,
}

impl TaskFiles {
    pub fn find(config: &TaskConfig, store: &Store) -> Result<Self> {
        let rows =
            row_files(store, &config.path, config.sha256.as_ref()).map_err(|error| error.key("path"))?;
        let shots = match (&config.shots_path, config.shots) {
            (None, 1..) => {
                return Err(Error::input("the task sets `shots`, but has no rows to take the examples from")
                    .hint("set `shots_path`")
                    .key("shots"));
            }
            (Some(path), 1..) => row_files(store, path, config.shots_sha256.as_ref())
                .map_err(|error| error.key("shots_path"))?,
            _ => Vec::new(),
        };
        Templates::new(config)?;
        extraction(config).map(|_| Self { rows, shots })
    }

    pub fn all(&self) -> impl Iterator<Item = &DataFile> {
        self.rows.iter().chain(&self.shots)
    }

    pub fn identity(&self) -> Value {
        [&self.rows, &self.shots].map(|files| Value::from_iter(files.iter().map(DataFile::identity))).into()
    }
}

fn extraction(config: &TaskConfig) -> Result<Option<Regex>> {
    let TaskKind::Generate { extract: Some(pattern), .. } = &config.kind else { return Ok(None) };
    Regex::new(pattern)
        .map(Some)
        .map_err(|error| Error::input(format!("`extract` is not a valid regex: {error}")).key("extract"))
}

struct Templates {
    prompt: RowTemplate,
    answer: RowTemplate,
    choices: Vec<RowTemplate>,
    /// Whether the one template of `choices` gives them all.
    is_list: bool,
}

impl Templates {
    fn new(config: &TaskConfig) -> Result<Self> {
        let choices =
            if let TaskKind::MultipleChoice { choices } = &config.kind { Some(choices) } else { None };
        Ok(Self {
            prompt: RowTemplate::new("prompt", &config.prompt)?,
            answer: RowTemplate::new("answer", &config.answer)?,
            choices: choices
                .iter()
                .flat_map(|own| own.all())
                .map(|own| RowTemplate::choice(own, matches!(choices, Some(Texts::One(_)))))
                .collect::<Result<_>>()?,
            is_list: matches!(choices, Some(Texts::One(_))),
        })
    }

    fn render(&self, row: &Row) -> Result<RenderedRow> {
        let choices = match self.is_list {
            true => self.choices[0].list(row)?,
            false => self.choices.iter().map(|choice| choice.text(row)).collect::<Result<_>>()?,
        };
        if choices.iter().any(String::is_empty) || self.is_list && choices.is_empty() {
            return Err(Error::input("a choice is empty, or the row has no choices")
                .hint("fill it in, or remove the row")
                .key("choices"));
        }
        Ok(RenderedRow {
            place: row.place.clone(),
            prompt: self.prompt.text(row)?,
            choices,
            answer: self.answer.value(row)?,
        })
    }

    /// Reads up to `limit` rows, each with the index and the text of its correct answer.
    fn read(
        &self,
        store: &Store,
        files: &[DataFile],
        limit: usize,
    ) -> Result<Vec<(RenderedRow, usize, String)>> {
        let all = [&self.prompt, &self.answer].into_iter().chain(&self.choices);
        let columns = Vec::from_iter(all.flat_map(|template| &template.columns).map(String::as_str));
        let mut rows = Vec::new();
        read_rows(store, files, &columns, &mut |row| {
            store.monitor.check_stop()?;
            rows.push(self.render(&row).map_err(|error| error.within(&row.place))?);
            Ok(if rows.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        let answers = rows
            .iter()
            .map(|row| self.answer.as_text(row.answer.clone()).map_err(|error| error.within(&row.place)));
        let answers: Vec<String> = answers.collect::<Result<_>>()?;
        if self.choices.is_empty() {
            return Ok(rows.into_iter().zip(answers).map(|(row, answer)| (row, 0, answer)).collect());
        }
        let right = right_choices(&rows, &answers).map_err(|error| error.key("answer"))?;
        let each = rows.into_iter().zip(right).map(|(row, right)| {
            let answer = row.choices[right].clone();
            (row, right, answer)
        });
        Ok(each.collect())
    }
}

/// All the answers are indices, or all are texts. Where choices are numbers themselves, they may be either.
fn right_choices(rows: &[RenderedRow], answers: &[String]) -> Result<Vec<usize>> {
    let as_index = |(row, answer): (&RenderedRow, &String)| {
        // A table library writes whole numbers as `1.0` once their column has had a gap.
        answer.trim().trim_end_matches(".0").parse().ok().filter(|&index| index < row.choices.len())
    };
    let as_text = |(row, answer): (&RenderedRow, &String)| {
        row.choices.iter().position(|choice| choice.trim() == answer.trim())
    };
    let pairs = || rows.iter().zip(answers);
    match (
        pairs().map(as_index).collect::<Option<Vec<_>>>(),
        pairs().map(as_text).collect::<Option<Vec<_>>>(),
    ) {
        (Some(indices), Some(texts))
            if indices != texts && !rows.iter().all(|row| row.answer.is_number()) =>
        {
            Err(Error::input("the answers could be the choices' indices or their texts").hint(
                "make them indices with `| int`, as in `{{ label | int }}` or `{{ choices.index(label) }}`",
            ))
        }
        (Some(right), _) | (_, Some(right)) => Ok(right),
        (None, None) => {
            let reading = if pairs().filter_map(as_index).count() >= pairs().filter_map(as_text).count() {
                as_index
            } else {
                as_text
            };
            let (row, answer) =
                pairs().find(|&pair| reading(pair).is_none()).expect("neither reading fits all");
            Err(Error::input(format!(
                "{}: the answer {answer:?} is none of its {} choices",
                row.place,
                row.choices.len()
            ))
            .hint("give all answers as indices from 0, or all as the choice's text; `| int` turns true and false into indices"))
        }
    }
}

/// What comes before a row's answer.
enum Prompt {
    /// The text, and whether the tokenizer should add its special start tokens, such as BOS.
    Text(String, bool),
    /// Token ids, for a chat format whose text would not encode back to the same ids.
    Tokens(Vec<u32>),
}

impl Prompt {
    fn new(
        config: &TaskConfig,
        shots: &[(&str, &str)],
        prompt: &str,
        tokenizer: &dyn Tokenizer,
    ) -> Result<Self> {
        if !config.chat {
            let solved = shots
                .iter()
                .flat_map(|(prompt, answer)| [prompt, config.delimiter.as_str(), answer, BETWEEN_SHOTS]);
            return Ok(Self::Text(solved.chain([prompt]).collect(), true));
        }
        let turns = shots
            .iter()
            .flat_map(|&(prompt, answer)| [("user", prompt), ("assistant", answer)])
            .chain([("user", prompt)]);
        let ids = tokenizer.prompt(&Conversation::new(
            turns.map(|(role, text)| json!({ "role": role, "content": text })).collect(),
        ))?;
        let text = tokenizer.decode_all(&ids)?;
        Ok(if tokenizer.encode(&text)? == ids { Self::Text(text, false) } else { Self::Tokens(ids) })
    }

    /// The whole prompt's tokens. An empty prompt becomes the end-of-text token.
    fn tokens(&self, tokenizer: &dyn Tokenizer) -> Result<Vec<u32>> {
        let ids = match self {
            Self::Text(text, true) => tokenizer.raw(text)?,
            Self::Text(text, false) => tokenizer.encode(text)?,
            Self::Tokens(ids) => ids.clone(),
        };
        let ids = if ids.is_empty() { Vec::from_iter(tokenizer.end_token()) } else { ids };
        if ids.is_empty() {
            Err(Error::input("the prompt is empty, and the tokenizer has no token to begin with")
                .key("prompt"))
        } else {
            Ok(ids)
        }
    }

    /// The tokens of the prompt and of each continuation. Trailing white space moves to the continuations, and each
    /// is the tokens of the joined text after the prompt's.
    fn split(
        &self,
        continuations: &[String],
        tokenizer: &dyn Tokenizer,
    ) -> Result<(Vec<u32>, Vec<Vec<u32>>)> {
        let (text, adds_start) = match self {
            Self::Text(text, adds_start) if !text.trim().is_empty() => (text, *adds_start),
            _ => {
                return Ok((
                    self.tokens(tokenizer)?,
                    continuations.iter().map(|own| tokenizer.encode(own)).collect::<Result<_>>()?,
                ));
            }
        };
        let prompt = Self::Text(text.trim_end().into(), adds_start).tokens(tokenizer)?;
        let each = continuations.iter().map(|own| {
            let whole = Self::Text(format!("{text}{own}"), adds_start).tokens(tokenizer)?;
            Ok(whole.get(prompt.len()..).unwrap_or_default().into())
        });
        let each = each.collect::<Result<_>>()?;
        Ok((prompt, each))
    }
}

impl Task {
    /// Reads, checks and tokenizes the rows, for a model with this vocabulary size and context length.
    pub fn read(
        name: &str,
        config: &TaskConfig,
        files: &TaskFiles,
        tokenizer: &dyn Tokenizer,
        [vocab, context]: [usize; 2],
        store: &Store,
    ) -> Result<Self> {
        let templates = Templates::new(config)?;
        // One spare example, in case a row is itself among the examples.
        let examples = templates.read(store, &files.shots, config.shots + 1)?;
        let delimiter = if config.chat { "" } else { &config.delimiter };
        let question = |(row, right, answer): &(RenderedRow, usize, String)| {
            let others = examples
                .iter()
                .filter(|(other, ..)| (&other.prompt, &other.choices) != (&row.prompt, &row.choices));
            let shots = Vec::from_iter(
                others.take(config.shots).map(|(other, _, answer)| (other.prompt.as_str(), answer.as_str())),
            );
            if shots.len() < config.shots {
                return Err(Error::input(format!("`shots_path` has only {} other rows", shots.len()))
                    .hint("lower `shots`")
                    .key("shots"));
            }
            let prompt = Prompt::new(config, &shots, &row.prompt, tokenizer)?;
            let scored = match config.kind {
                TaskKind::MultipleChoice { .. } => &row.choices[..],
                TaskKind::Loglikelihood => std::slice::from_ref(answer),
                TaskKind::Generate { .. } => &[],
            };
            let (prompt, continuations) = match scored {
                [] => (prompt.tokens(tokenizer)?, Vec::new()),
                _ => prompt.split(
                    &Vec::from_iter(scored.iter().map(|own| format!("{delimiter}{own}"))),
                    tokenizer,
                )?,
            };
            if continuations.iter().any(|own| own.is_empty() || own.len() > context) {
                return Err(Error::input(format!(
                    "an answer has no tokens of its own, or more than the model's context of {context}"
                ))
                .hint("check the row, and the task's `delimiter`"));
            } else if let Some(id) =
                continuations.iter().flatten().chain(&prompt).find(|&&id| id as usize >= vocab)
            {
                return Err(Error::input(format!(
                    "the token id {id} is outside the model's vocabulary of {vocab}"
                )));
            }
            let continuations =
                continuations.into_iter().zip(scored.iter().map(|own| own.chars().count())).collect();
            Ok(Question { prompt, continuations, right: *right, answer: answer.clone() })
        };
        let rows = templates.read(store, &files.rows, config.limit.unwrap_or(usize::MAX))?;
        let questions = rows.iter().map(|row| question(row).map_err(|error| error.within(&row.0.place)));
        let task = Self {
            name: name.into(),
            kind: config.kind.clone(),
            extract: extraction(config)?,
            questions: questions.collect::<Result<_>>()?,
        };
        match config.kind {
            _ if task.questions.is_empty() => Err(Error::input("the task has no rows").key("path")),
            TaskKind::Generate { max_new_tokens, .. } if max_new_tokens >= context => Err(Error::input(
                format!("`max_new_tokens` leaves no room for a prompt in the model's context of {context}"),
            )
            .hint("lower it")
            .key("max_new_tokens")),
            _ => Ok(task),
        }
    }

    /// A hash of all that a model's scores depend on.
    pub fn identity(&self) -> String {
        let each = self
            .questions
            .iter()
            .map(|own| hash::of_json(&json!([own.prompt, own.continuations, own.right, own.answer])));
        hash::of_json(&json!([self.kind, Vec::from_iter(each)]))
    }
}
