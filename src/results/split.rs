//! `split.json` and `split.bin`: what a run held out, and what its weights have been trained on.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::data::{ContentKey, Contents};
use crate::error::{FileContext, Result};
use crate::io::{atomic, text};

const FORMAT: u32 = 1;
pub const JSON: &str = "split.json";
/// Two little-endian u64 for each distinct training sample: the hashes of its prompt and of the whole sample.
pub const TRAINED: &str = "split.bin";

#[derive(Default, Serialize, Deserialize)]
pub struct SplitRecord {
    format: u32,
    /// The number of samples or windows that this run trained on.
    pub training_samples: usize,
    /// The number of samples dropped from training because they duplicate held-out ones.
    pub left_out: usize,
    pub held_out: Vec<ContentKey>,
    /// This and `trained` also cover the earlier runs that this one continued from.
    pub streams: Vec<TrainedStream>,
    #[serde(skip)]
    pub trained: Vec<Contents>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TrainedStream {
    /// The hashes of its files.
    pub files: Vec<String>,
    /// The token at which its training part ends.
    pub end: usize,
}

impl SplitRecord {
    pub const FILES: [&str; 2] = [TRAINED, JSON];

    pub fn of_samples(trained: Vec<Contents>) -> Self {
        Self { trained, ..Self::default() }
    }

    pub fn of_stream(stream: TrainedStream) -> Self {
        Self { streams: vec![stream], ..Self::default() }
    }

    pub fn read(run: &Path) -> Result<Option<Self>> {
        text::check_format(&run.join(JSON), FORMAT)?;
        if !run.join(JSON).exists() {
            return Ok(None);
        }
        let bytes = std::fs::read(run.join(TRAINED)).reading(&run.join(TRAINED))?;
        let key = |bytes: &[u8; 8]| ContentKey(u64::from_le_bytes(*bytes));
        let pairs = bytes.as_chunks().0.as_chunks().0.iter();
        let trained =
            pairs.map(|[prompt, whole]| Contents { prompt: key(prompt), whole: key(whole) }).collect();
        Ok(Some(Self { trained, ..text::read_json(&run.join(JSON))? }))
    }

    pub fn write(mut self, run: &Path) -> Result<()> {
        self.trained.sort_unstable();
        self.trained.dedup();
        let keys = self.trained.iter().flat_map(|sample| [sample.prompt.0, sample.whole.0]);
        atomic::write(&run.join(TRAINED), Vec::from_iter(keys.flat_map(u64::to_le_bytes)))?;
        atomic::write_json(&run.join(JSON), &Self { format: FORMAT, ..self })
    }
}
