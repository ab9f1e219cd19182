//! The kinds of data, and the files that each one reads.

use std::path::Path;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::search::Search;
use super::selection::Selector;
use super::{
    DataFile, DataPath, Prompts, Selection, Sha256s, audio, chat, pseudo_labels, table, text, tokens,
};
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::io::Store;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum DataKind {
    /// Rows of `input_ids` and `loss_mask`, where 1 marks a token to be predicted.
    Tokenized,
    /// Conversations, in the model's own chat template. The assistant's answers are the labels.
    Chat(chat::Chat),
    /// Prompts, which the target answers. Its answers are the labels.
    Prompts(Prompts),
    /// Clips, from a folder, a manifest or Parquet files, which a speech target transcribes. Its transcripts are the labels.
    Audio(audio::Audio),
    /// Stored labels of clips: `.pt` or safetensors files with `input_ids`, `audio_embeds` and `teacher_token_ids`.
    PseudoLabels,
    /// A token stream from text: `.txt` files, or rows with one document each.
    #[schemars(extend("x-lacks" = ["sample"]))]
    Text(text::Text),
    /// A token stream from `.bin` files (raw, llm.c or Megatron), `.npy` files, or datatrove's `.ds` files.
    #[schemars(extend("x-lacks" = ["sample"]))]
    Tokens(tokens::Tokens),
    /// An endless stream of uniform random token ids. Evaluation uses a separate stream.
    #[schemars(extend("x-lacks" = ["path", "sha256", "holdout", "holdout_from", "sample"]))]
    Random,
    /// No training data, for a recipe that only evaluates a model on tasks. It is the default without a `[data]` table.
    #[schemars(extend("x-lacks" = ["path", "sha256", "holdout", "holdout_from", "sample", "limit", "mix"]))]
    None,
}

/// The files of rows that a path names.
pub fn row_files(store: &Store, path: &DataPath, sha256: Option<&Sha256s>) -> Result<Vec<DataFile>> {
    path.resolve(store, sha256, &Search::all(&table::FILE_TYPES))
}

impl DataKind {
    /// What it needs from the models.
    pub fn needs(&self) -> Vec<Flow> {
        match self {
            Self::Text(text) => Vec::from_iter(text.tokenizer.is_none().then_some(Flow::Tokenizer)),
            Self::Tokenized | Self::Tokens(_) | Self::Random | Self::None => vec![],
            Self::Chat(_) => vec![Flow::Tokenizer],
            Self::Prompts(_) => vec![Flow::Tokenizer, Flow::TargetDecoding],
            Self::Audio(_) => vec![Flow::AudioInput, Flow::TargetDecoding],
            Self::PseudoLabels => vec![Flow::AudioInput],
        }
    }

    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    /// Whether it generates its samples, held-out ones included.
    pub fn is_endless(&self) -> bool {
        matches!(self, Self::Random)
    }

    /// How a stream that is read from files is cut into windows.
    pub fn windows(&self) -> Option<tokens::Windows> {
        match self {
            Self::Text(text::Text { windows, .. }) | Self::Tokens(tokens::Tokens { windows, .. }) => {
                Some(*windows)
            }
            _ => None,
        }
    }

    /// Pins its tokenizer, if it names one, to a recorded revision.
    pub fn pin(&mut self, revision: impl Fn(&str) -> Option<String>) {
        if let Self::Text(text) = self {
            text.revision = text.tokenizer.as_deref().and_then(revision);
        }
    }

    pub fn tokenizer_mut(&mut self) -> Option<&mut String> {
        if let Self::Text(text) = self { text.tokenizer.as_mut() } else { None }
    }

    /// The file that overrides the model's chat template.
    pub fn chat_template(&self) -> Option<&Path> {
        match self {
            Self::Chat(chat::Chat { format, .. }) | Self::Prompts(Prompts { format, .. }) => {
                format.chat_template.as_deref().map(Path::new)
            }
            _ => None,
        }
    }

    /// The length of the target's answers, if it writes any.
    pub fn max_new_tokens(&self) -> Option<usize> {
        match self {
            Self::Prompts(Prompts { max_new_tokens, .. })
            | Self::Audio(audio::Audio { max_new_tokens, .. }) => Some(*max_new_tokens),
            _ => None,
        }
    }

    /// The files that it reads. Where each file is one sample, `selection` applies to them. A file of many rows
    /// or clips is listed whole, and its reader applies `selection`.
    pub fn files(
        &self,
        store: &Store,
        path: Option<&DataPath>,
        sha256: Option<&Sha256s>,
        selection: Selection,
    ) -> Result<Vec<DataFile>> {
        let path = match (path, self.is_endless() || self.is_none()) {
            (Some(path), false) => path,
            (None, true) => return Ok(Vec::new()),
            (Some(_), true) => {
                let kind = if self.is_none() { "this kind of data" } else { "random data" };
                return Err(Error::input(format!("{kind} reads no files"))
                    .hint("drop the path with `unset` or `--unset`"));
            }
            (None, false) => {
                return Err(Error::input("`data.path` is missing").hint("name a file, a folder or a URL"));
            }
        };
        let all = |wanted| path.resolve(store, sha256, &Search::all(wanted));
        match self {
            Self::Text(_) => all(&text::FILE_TYPES),
            Self::Tokens(config) => config.declare(store, all(&tokens::FILE_TYPES)?),
            Self::Audio(config) => audio::find_files(store, path, sha256, config, selection),
            Self::PseudoLabels => {
                let search =
                    Search { limit: selection.rows_to_scan(), ..Search::all(&pseudo_labels::FILE_TYPES) };
                let mut chosen = Selector::new(selection);
                for file in path.resolve(store, sha256, &search)? {
                    chosen.offer(Some(file.hash.clone()), file);
                }
                Ok(chosen.finish())
            }
            Self::Tokenized | Self::Chat(_) | Self::Prompts(_) | Self::Random | Self::None => {
                all(&table::FILE_TYPES)
            }
        }
    }
}
