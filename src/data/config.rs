//! The `[data]` table of a recipe.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DataKind, DataPath, Holdout, HoldoutFrom, Order, Prompts, Selection, Sha256s};
use crate::error::Result;
use crate::flow::Flow;

/// The training data.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DataConfig {
    #[serde(flatten)]
    pub kind: DataKind,
    /// A file, a folder, a glob, an `https://` URL, an `hf://datasets/OWNER/NAME/FILE`, a `shipped://FILE`, or a
    /// list of these. Every kind but `random` needs it.
    pub path: Option<DataPath>,
    /// The SHA-256 of the file, or one for each file. It is required for a URL, and a local file is checked against it.
    pub sha256: Option<Sha256s>,
    /// The maximum number of tokens in a sample, by default the model's context length. Longer samples are truncated.
    /// In a token stream, the number of inputs in a window, which spans one more token.
    #[schemars(range(min = 2))]
    pub seq_len: Option<usize>,
    /// The order of the samples. `shuffled` reshuffles each epoch, `sequential` keeps the files' order, `random`
    /// samples with replacement, and in `streams` each row of the batch reads its own contiguous part of the data.
    #[serde(default)]
    pub order: Order,
    /// Reads only this many rows, files or windows, from the start.
    #[schemars(range(min = 1), extend("x-displaces" = ["sample"]))]
    pub limit: Option<usize>,
    /// Reads only this many rows, clips or label files, chosen from all the files by a hash of their contents. The
    /// choice does not depend on the seed or on the order of the files.
    #[schemars(range(min = 1), extend("x-displaces" = ["limit"]))]
    pub sample: Option<usize>,
    /// The samples to hold out for evaluation: a count, or a fraction below 1. In a token stream, a fraction is of its
    /// tokens.
    pub holdout: Option<Holdout>,
    /// How held-out rows or clips are chosen. `hash`, the default, chooses by their contents, and keeps samples with
    /// the same prompt on the same side. `end` takes the last ones, as a token stream always does.
    pub holdout_from: Option<HoldoutFrom>,
    /// Drops an epoch's last batch if it is incomplete. On by default, unless that is the only batch.
    pub drop_last: Option<bool>,
    /// Its schema refers to this table's, so it is added after that has been derived.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(skip)]
    pub mix: Vec<MixEntry>,
}

/// One source of a mixture, with all that it inherits from `[data]`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MixEntry {
    pub name: String,
    pub weight: f64,
    #[serde(flatten)]
    pub data: DataConfig,
}

impl DataConfig {
    /// The sources of its mixture, or else itself.
    pub fn sources(&self) -> Vec<&Self> {
        if self.mix.is_empty() { vec![self] } else { self.mix.iter().map(|entry| &entry.data).collect() }
    }

    pub fn sources_mut(&mut self) -> Vec<&mut Self> {
        if self.mix.is_empty() {
            vec![self]
        } else {
            self.mix.iter_mut().map(|entry| &mut entry.data).collect()
        }
    }

    /// The dotted key of a source's table.
    pub fn table(&self, source: usize) -> String {
        if self.mix.is_empty() { "data".into() } else { format!("data.mix.{source}") }
    }

    pub fn weight(&self, source: usize) -> f64 {
        self.mix.get(source).map_or(1.0, |entry| entry.weight)
    }

    /// The kind of each source.
    pub fn kinds(&self) -> impl Iterator<Item = &DataKind> {
        self.sources().into_iter().map(|source| &source.kind)
    }

    /// Whether any source needs this from the models.
    pub fn needs(&self, flow: Flow) -> bool {
        self.kinds().any(|kind| kind.needs().contains(&flow))
    }

    /// The length of the target's longest answers, if it writes any.
    pub fn max_new_tokens(&self) -> Option<usize> {
        self.kinds().filter_map(DataKind::max_new_tokens).max()
    }

    /// The sources whose prompts the target answers.
    pub fn prompts(&self) -> impl Iterator<Item = &Prompts> {
        self.kinds()
            .filter_map(|kind| if let DataKind::Prompts(prompts) = kind { Some(prompts) } else { None })
    }

    /// How many of these samples are left for training after the holdout.
    pub fn remainder(&self, samples: usize) -> Result<usize> {
        self.holdout.map_or(Ok(samples), |holdout| holdout.remainder(samples))
    }

    /// The part of the data that `limit` or `sample` asks for. A recipe never has both.
    pub fn selection(&self) -> Selection {
        self.sample.map_or(Selection::first(self.limit), Selection::Sample)
    }
}

#[cfg(test)]
#[test]
fn limit_and_sample_become_a_selection() {
    let selection =
        |keys| toml::from_str::<DataConfig>(&format!("kind = 'tokenized'\n{keys}")).unwrap().selection();
    assert_eq!(
        ["", "limit = 3", "sample = 4"].map(selection),
        [Selection::All, Selection::First(3), Selection::Sample(4)]
    );
}
