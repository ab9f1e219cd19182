//! Counts of the samples that a stage produced, and of the rows that it cut or skipped.

use serde::{Deserialize, Serialize};

use crate::data::Sample;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct SampleCounts {
    /// Input rows processed so far.
    pub rows: usize,
    pub samples: usize,
    pub tokens: usize,
    pub labels: usize,
    pub longest: usize,
    /// Samples that were truncated to `seq_len`.
    pub cut: usize,
    /// Rows skipped because no label fits in `seq_len`. The next two are their longest prompt and their longest full
    /// length.
    pub too_long: usize,
    pub longest_prompt: usize,
    pub longest_skipped: usize,
    /// Rows skipped because they have no label at any length.
    pub unlabelled: usize,
    /// Documents dropped because the held-out data has them too.
    #[serde(default)]
    pub held_out: usize,
    /// The token at which a stream's held-out text starts, if the text was cut before it was tokenized.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holdout_start: Option<usize>,
}

impl SampleCounts {
    /// Truncates a sample to `seq_len`, or counts it as skipped. An `unanswered` prompt needs no label, only room for
    /// one.
    pub fn fit(&mut self, mut sample: Sample, seq_len: usize, unanswered: bool) -> Option<Sample> {
        let (prompt, length) = (sample.prompt_len(), sample.tokens.len());
        if prompt == 0 || prompt == length && !unanswered {
            self.unlabelled += 1;
            return None;
        } else if prompt >= seq_len {
            self.skip_too_long(prompt, length);
            return None;
        }
        self.cut += usize::from(length > seq_len);
        sample.truncate(seq_len);
        Some(sample)
    }

    /// Counts a row of this `length` whose `prompt` fills `seq_len`.
    pub fn skip_too_long(&mut self, prompt: usize, length: usize) {
        self.too_long += 1;
        self.longest_prompt = self.longest_prompt.max(prompt);
        self.longest_skipped = self.longest_skipped.max(length);
    }
}
