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
    /// The SHA-256 of the file, or one for each file. A URL needs it, and a local file is checked against it.
    pub sha256: Option<Sha256s>,
    /// The most tokens in a sample, by default the model's context. What is cut off is no label.
    /// In a token stream, the inputs of a window, which spans one token more.
    #[schemars(range(min = 2))]
    pub seq_len: Option<usize>,
    /// `shuffled` is drawn anew each epoch, `random` draws with replacement, and in `streams` each
    /// row of the batch reads its own stretch of the data.
    #[serde(default)]
    pub order: Order,
    /// Reads only the first so many rows, files or windows.
    #[schemars(range(min = 1), extend("x-displaces" = ["sample"]))]
    pub limit: Option<usize>,
    /// Reads only so many rows, clips or label files, drawn from all the files by a hash of their contents.
    /// The seed and the order of the files do not change which.
    #[schemars(range(min = 1), extend("x-displaces" = ["limit"]))]
    pub sample: Option<usize>,
    /// A count, or a share below 1, of the samples that are kept for evaluation. In a
    /// token stream, a share is of its tokens.
    pub holdout: Option<Holdout>,
    /// Which rows or clips those are. `hash`, the default, chooses them by their contents, and keeps equal prompts on
    /// one side. `end` takes the last ones, as a token stream always does.
    pub holdout_from: Option<HoldoutFrom>,
    /// Leaves out an epoch's last, short batch. By default it does, unless that is the only batch.
    pub drop_last: Option<bool>,
    /// Its schema refers to this table's, and is added once that is derived.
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

    /// Of each source.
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

    /// How many of so many samples are left once the holdout is taken off them.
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
