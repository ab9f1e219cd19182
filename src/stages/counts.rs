//! What became of a stage's rows.

use serde::{Deserialize, Serialize};

use crate::data::Sample;

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct SampleCounts {
    /// The rows of input that have been dealt with.
    pub rows: usize,
    pub samples: usize,
    pub tokens: usize,
    pub labels: usize,
    pub longest: usize,
    /// Samples that lost their end to `seq_len`.
    pub cut: usize,
    /// Rows skipped because `seq_len` leaves them no label, their longest prompt, and their longest whole.
    pub too_long: usize,
    pub longest_prompt: usize,
    pub longest_skipped: usize,
    /// Rows skipped because they have no label at any length.
    pub unlabelled: usize,
    /// Documents left out because they are held out too.
    #[serde(default)]
    pub held_out: usize,
    /// The token at which a stream's held-out text starts, if the text was cut before it was tokenized.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holdout_start: Option<usize>,
}

impl SampleCounts {
    /// Cuts a sample to `seq_len`, or counts why it is skipped. An `unanswered` one needs only room for a label.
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
