//! The stage that checks files of token ids, and reads them as one stream.

use rayon::prelude::*;
use serde_json::json;

use super::counts::SampleCounts;
use super::entry::Entry;
use super::request::Request;
use super::stage::Stage;
use crate::data::tokens::Tokens;
use crate::data::{Dataset, Shard, text};
use crate::error::{Error, Result};
use crate::monitor::Unit;

const REVISION: u32 = 1;
/// How many ids one thread checks at a time.
const BLOCK: usize = 1 << 18;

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
        let task = store.monitor.task(
            format!("checking the token ids in {path}"),
            Unit::Items,
            0,
            shard.count as u64,
        );
        for first in (0..shard.count).step_by(16 * BLOCK) {
            store.monitor.check_stop()?;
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
