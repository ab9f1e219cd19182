//! The `[data]` table of a recipe.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DataKind, DataPath, Holdout, HoldoutFrom, Order, Selection, Sha256s};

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
}

impl DataConfig {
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
