//! The stage that counts how often each token is a label, to choose a draft vocabulary.

use serde_json::json;

use super::entry::Entry;
use crate::data::Dataset;
use crate::error::Result;
use crate::io::Store;
use crate::models::Vocabulary;
use crate::monitor::Unit;

/// A larger dataset, such as endless random data, is subsampled evenly to this many samples.
const MAX_SAMPLES: usize = 100_000;

pub struct TokenCounts {
    pub entry: Entry,
    vocab: usize,
}

impl TokenCounts {
    pub const REVISION: u32 = 1;

    /// `data` identifies the training samples.
    pub fn new(store: &Store, data: serde_json::Value, vocab: usize) -> Self {
        Self { entry: Entry::new(store, "census", Self::REVISION, json!([data, vocab])), vocab }
    }

    pub fn is_cached(&self) -> bool {
        self.entry.cached_numbers::<u64>().is_some()
    }

    pub fn run(&self, data: &Dataset, size: usize) -> Result<Vocabulary> {
        let counts = self.entry.numbers(|| self.count(data))?;
        let vocabulary = Vocabulary::commonest(&counts, size);
        let covered: u64 = vocabulary.ids().iter().map(|&id| counts[id as usize]).sum();
        self.entry.store.monitor.note(format!(
            "the draft vocabulary of {size} tokens covers {:.1}% of the labels, which have {} distinct tokens",
            100.0 * covered as f64 / counts.iter().sum::<u64>() as f64,
            counts.iter().filter(|&&count| count > 0).count()
        ));
        Ok(vocabulary)
    }

    /// How often each token is a label.
    fn count(&self, data: &Dataset) -> Result<Vec<u64>> {
        let monitor = &self.entry.store.monitor;
        let mut counts = vec![0; self.vocab];
        let indices = (0..data.len()).step_by(data.len().div_ceil(MAX_SAMPLES));
        let task = monitor.task("choosing the draft vocabulary", Unit::Items, 0, indices.len() as u64);
        for (done, index) in (1..).zip(indices) {
            monitor.check_stop()?;
            let sample = data.get(index)?;
            let labels = sample.tokens.iter().zip(&sample.labelled).filter(|(_, labelled)| **labelled);
            labels.for_each(|(&token, _)| counts[token as usize] += 1);
            task.advance(done);
        }
        Ok(counts)
    }
}
