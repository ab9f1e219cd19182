//! The endless token stream of `kind = "random"`.

use std::ops::Range;

use serde_json::json;

use super::counts::SampleCounts;
use super::request::Request;
use super::stage::Stage;
use crate::data::tokens::Windows;
use crate::data::{Dataset, Stream};
use crate::error::Result;
use crate::random::Key;

const REVISION: u32 = 1;

/// Uniform random ids, each a function of the seed and its position.
#[derive(Clone)]
pub struct Random(pub Request);

impl Stream for Random {
    fn len(&self) -> usize {
        1 << 48
    }

    fn read(&self, range: Range<usize>) -> Result<Vec<u32>> {
        let key = Key::new(self.0.seed).purpose("random tokens").purpose(&self.0.table);
        Ok(range.map(|position| key.with(position).below(self.0.vocab) as u32).collect())
    }
}

impl Random {
    pub fn run(&self) -> Result<Dataset> {
        self.0.windows(self.clone(), Windows { stride: None, start_token: None })
    }
}

impl Stage for Random {
    fn name(&self) -> &'static str {
        "draw"
    }

    fn detail(&self) -> String {
        "uniform random ids".into()
    }

    fn key(&self) -> String {
        json!([self.0.seed, self.0.vocab, self.0.seq_len, self.0.limit()]).to_string()
    }

    fn revision(&self) -> u32 {
        REVISION
    }

    fn is_cached(&self) -> Option<bool> {
        None
    }

    fn forecast(&self, _: Option<SampleCounts>) -> Option<SampleCounts> {
        Some(self.0.window_counts(&self.run().ok()?))
    }

    fn check(&self) -> Result<Option<usize>> {
        Ok(Some(self.run()?.len()))
    }
}
