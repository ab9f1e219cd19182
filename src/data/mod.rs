//! Data: where samples come from, how rows become samples, and the order in which they are read.

pub mod audio;
mod chat;
mod files;
mod order;
mod prompts;
mod pseudo_labels;
mod row;
mod table;
pub mod tokenized;
pub mod tokenizer;

use std::ops::Range;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use files::Wanted;
pub use files::{DataFile, DataPath, Sha256s};
pub use order::{Order, Position, Sampler};
pub use prompts::Prompts;
pub use pseudo_labels::LabelFile;
pub use row::Row;
pub use table::read_rows;
use tokenizer::Tokenizer;

use crate::error::{Error, Result};
use crate::store::Store;
use crate::types::{Flow, Sample};

/// The training data.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DataConfig {
    #[serde(flatten)]
    pub kind: DataKind,
    /// A file, a folder, a glob, an `https://` URL, an `hf://datasets/OWNER/NAME/FILE`, or a list of these.
    pub path: DataPath,
    /// The SHA-256 of the file, or one for each file. A URL needs it, and a local file is checked against it.
    pub sha256: Option<Sha256s>,
    /// The most tokens in a sample, by default the model's context. What is cut off is no label.
    #[schemars(range(min = 2))]
    pub seq_len: Option<usize>,
    /// `shuffled` is drawn anew each epoch, `random` draws with replacement, and in `streams` each
    /// row of the batch reads its own stretch of the data.
    #[serde(default)]
    pub order: Order,
    /// Reads only the first so many rows.
    #[schemars(range(min = 1))]
    pub limit: Option<usize>,
    /// A count, or a share below 1, of the samples at the end that are kept for evaluation.
    pub holdout: Option<Holdout>,
    /// Leaves out an epoch's last, short batch. By default it does, unless that is the only batch.
    pub drop_last: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum DataKind {
    /// Rows of `input_ids` and `loss_mask`, where 1 marks a token to be predicted.
    Tokenized,
    /// Conversations, in the model's own chat template. The assistant's answers are the labels.
    Chat(chat::Chat),
    /// Prompts, which the target answers. Its answers are the labels.
    Prompts(Prompts),
    /// Clips, from a folder or a manifest, which a Voxtral target transcribes. Its transcripts are the labels.
    Audio(audio::Audio),
    /// Stored labels of clips: `.pt` or safetensors files with `input_ids`, `audio_embeds` and `teacher_token_ids`.
    PseudoLabels,
}

impl DataKind {
    /// What it needs from the models.
    pub fn needs(&self) -> Vec<Flow> {
        match self {
            Self::Tokenized => vec![],
            Self::Chat(_) => vec![Flow::Tokenizer],
            Self::Prompts(_) => vec![Flow::Tokenizer, Flow::TargetDecoding],
            Self::Audio(_) => vec![Flow::AudioInput, Flow::TargetDecoding],
            Self::PseudoLabels => vec![Flow::AudioInput],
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

    /// The files that it reads. Where each file is one sample, `limit` applies to them.
    pub fn files(
        &self,
        store: &Store,
        path: &DataPath,
        sha256: Option<&Sha256s>,
        limit: Option<usize>,
    ) -> Result<Vec<DataFile>> {
        let limit = limit.unwrap_or(usize::MAX);
        match self {
            Self::Audio(config) => {
                config.clips(store, path.resolve(store, sha256, &audio::WANTED, limit)?, limit)
            }
            Self::PseudoLabels => path.resolve(store, sha256, &pseudo_labels::WANTED, limit),
            _ => path.resolve(store, sha256, &table::WANTED, usize::MAX),
        }
    }
}

/// Turns the rows of one kind of data into samples.
pub trait Reader: Send + Sync {
    fn name(&self) -> &'static str;
    /// The settings that its samples depend on.
    fn identity(&self) -> serde_json::Value;
    fn needs_tokenizer(&self) -> bool;
    /// Samples, or prompts that the target has yet to answer.
    fn gives(&self) -> Flow {
        Flow::Samples
    }
    /// `tokenizer` is there if it is needed.
    fn sample(&self, row: &Row, tokenizer: Option<&dyn Tokenizer>) -> Result<Sample>;
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Holdout {
    Count(#[schemars(range(min = 1))] usize),
    Share(#[schemars(extend("exclusiveMinimum" = 0, "exclusiveMaximum" = 1))] f64),
}

impl Holdout {
    /// How many of `total` samples are left for training.
    pub fn remainder(self, total: usize) -> Result<usize> {
        let rest = match self {
            Self::Count(count) => total.saturating_sub(count),
            // The margin keeps 0.9 × 10 from rounding down to 8.
            Self::Share(share) => (((1.0 - share) * total as f64 + 1e-9) as usize).min(total - 1),
        };
        if rest == 0 {
            return Err(Error::input(format!("the holdout leaves none of the {total} samples to train on"))
                .hint("hold out fewer, or name separate data in `eval.path`")
                .key("data.holdout"));
        }
        Ok(rest)
    }
}

/// Samples by index, which need not fit in memory.
pub trait Samples {
    fn len(&self) -> usize;
    fn get(&self, index: usize) -> Result<Sample>;
}

impl Samples for Vec<Sample> {
    fn len(&self) -> usize {
        self.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        Ok(self[index].clone())
    }
}

/// A stretch of some samples.
#[derive(Clone)]
pub struct Dataset {
    samples: Arc<dyn Samples + Send + Sync>,
    range: Range<usize>,
}

impl Dataset {
    pub fn new(samples: impl Samples + Send + Sync + 'static) -> Self {
        Self { range: 0..samples.len(), samples: Arc::new(samples) }
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn get(&self, index: usize) -> Result<Sample> {
        self.samples.get(self.range.start + index)
    }

    pub fn gather<T: FromIterator<Sample>>(&self, indices: impl IntoIterator<Item = usize>) -> Result<T> {
        indices.into_iter().map(|index| self.get(index)).collect()
    }

    /// The first `count` samples, and the rest.
    pub fn split(&self, count: usize) -> (Self, Self) {
        let middle = self.range.start + count.min(self.len());
        (
            Self { range: self.range.start..middle, ..self.clone() },
            Self { range: middle..self.range.end, ..self.clone() },
        )
    }
}
