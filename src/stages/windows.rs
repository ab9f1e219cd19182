//! Cutting a token stream into windows of `seq_len`.

use super::counts::SampleCounts;
use super::request::Request;
use crate::data::tokens::Windows;
use crate::data::{Dataset, Stream};
use crate::error::{Error, Result};

impl Request {
    pub(super) fn windows(&self, stream: impl Stream + 'static, windows: Windows) -> Result<Dataset> {
        let (tokens, seq_len) = (stream.len(), self.seq_len);
        if tokens <= seq_len {
            let message = format!(
                "{} has {tokens} tokens, but one window of `seq_len` = {seq_len} needs {}",
                self.input(),
                seq_len + 1
            );
            return Err(Error::input(message).hint("lower `seq_len`").key("data.seq_len"));
        }
        Ok(Dataset::windows(stream, seq_len, windows.stride.unwrap_or(seq_len)).first(self.limit()))
    }

    pub(super) fn window_counts(&self, dataset: &Dataset) -> SampleCounts {
        let (samples, longest) = (dataset.len(), self.seq_len);
        SampleCounts {
            samples,
            tokens: samples * longest,
            labels: samples * longest,
            longest,
            ..SampleCounts::default()
        }
    }
}
