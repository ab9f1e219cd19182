//! Code shared by token streams, and the two streams that need no tokenizer: files of token ids, and random ids.

use std::ops::Range;

use rayon::prelude::*;
use serde_json::json;

use super::counts::SampleCounts;
use super::entry::Entry;
use super::request::Request;
use super::stage::Stage;
use crate::data::tokens::{Tokens, Windows};
use crate::data::{Dataset, Shard, Stream, text};
use crate::error::{Error, Result};
use crate::monitor::Unit;
use crate::random::Key;

const REVISION: u32 = 1;
/// How many ids one thread checks at a time.
const BLOCK: usize = 1 << 18;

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

pub struct TokenFiles {
    pub config: Tokens,
    pub request: Request,
}

impl TokenFiles {
    /// The entry holds no samples. It only records that every id has been checked.
    fn entry(&self) -> Entry {
        Entry::new(
            &self.request.store,
            "check",
            REVISION,
            json!([self.request.contents(), self.config.dtype, self.request.vocab]),
        )
    }

    pub fn run(&self) -> Result<Dataset> {
        self.request.windows(self.shards()?, self.config.windows)
    }

    fn shards(&self) -> Result<Vec<Shard>> {
        if let Some(file) = self
            .request
            .files
            .iter()
            .find(|file| text::FILE_TYPES.extensions.contains(&file.format().0.as_str()))
        {
            return Err(Error::input(format!("{} is not a file of token ids", file.name))
                .hint("to tokenize text, set `kind = \"text\"`"));
        }
        self.request
            .files
            .iter()
            .map(|file| {
                let path = file.fetch(&self.request.store)?;
                let shard = match file.id_type {
                    Some(declared) => Shard::of_type(&path, declared)?,
                    None => Shard::open(&path, self.config.dtype, self.request.vocab)?,
                };
                if shard.count == 0 { Err(file.empty("token")) } else { Ok(shard) }
            })
            .collect()
    }

    fn check_ids(&self, shard: &Shard) -> Result<()> {
        let Request { store, vocab, .. } = &self.request;
        let path = shard.path.display();
        let check_block = |start: usize| {
            let ids = shard.read(start..shard.count.min(start + BLOCK))?;
            let Some((at, id)) = (start..).zip(ids).find(|(_, id)| !(0..*vocab as i64).contains(id)) else {
                return Ok(());
            };
            let message = format!("{path}: token {at} has the id {id}, outside the vocabulary of {vocab}");
            Err(Error::input(message).hint(format!(
                "raise `model.vocab_size`, or check `dtype`: each id was read from {} bytes",
                shard.width
            )))
        };
        let task = store.monitor.task(format!("check {path}"), Unit::Items, 0, shard.count as u64);
        for first in (0..shard.count).step_by(16 * BLOCK) {
            store.monitor.proceed()?;
            let end = shard.count.min(first + 16 * BLOCK);
            let blocks = (first..end).into_par_iter().step_by(BLOCK).map(check_block);
            blocks.find_first(Result::is_err).transpose()?;
            task.advance(end as u64);
        }
        Ok(())
    }
}

impl Stage for TokenFiles {
    fn name(&self) -> &'static str {
        "check"
    }

    fn detail(&self) -> String {
        format!("the ids of {}", self.request.input())
    }

    fn key(&self) -> String {
        json!([self.entry().key, self.request.seq_len, self.request.limit(), self.config.windows]).to_string()
    }

    fn folder(&self) -> Option<std::path::PathBuf> {
        Some(self.entry().folder)
    }

    fn revision(&self) -> u32 {
        REVISION
    }

    fn is_cached(&self) -> Option<bool> {
        Some(self.entry().counts().is_some())
    }

    fn forecast(&self, _: Option<SampleCounts>) -> Option<SampleCounts> {
        if !self.request.files.iter().all(|file| file.is_local()) {
            return None;
        }
        Some(self.request.window_counts(&self.run().ok()?))
    }

    fn check(&self) -> Result<Option<usize>> {
        self.entry().samples(|_| self.shards()?.iter().try_for_each(|shard| self.check_ids(shard)))?;
        Ok(Some(self.run()?.len()))
    }
}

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
