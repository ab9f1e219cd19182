//! The stage that turns text into a token stream.

use std::cell::Cell;
use std::sync::Arc;

use rayon::prelude::*;
use serde_json::json;

use super::counts::SampleCounts;
use super::entry::Entry;
use super::request::Request;
use super::samples::Writer;
use super::stage::Stage;
use crate::data::text::{Piece, Text, holding_out};
use crate::data::tokenizer::{self, Tokenizer};
use crate::data::{DataFile, Dataset, IdType, Overlap, Sample, Shard};
use crate::error::{Error, Result};
use crate::monitor::Unit;

/// How much text is tokenized between commits.
const BATCH_BYTES: usize = 4 << 20;

pub struct TokenizeText {
    config: Text,
    request: Request,
    tokenizer: Arc<dyn Tokenizer>,
    /// The tokens that start each document, such as BOS.
    start: Vec<u32>,
    entry: Entry,
    revision: u32,
}

impl TokenizeText {
    pub fn new(config: &Text, request: Request) -> Result<Self> {
        let source = request.tokenizer.clone().unwrap_or_else(|| request.model_files.source.clone());
        let mut identity = vec![
            json!(request.contents()),
            json!(tokenizer::hashes(&source)?),
            json!(config.text_column),
            json!(request.vocab),
        ];
        if !request.held_out.is_empty() {
            identity.push(request.held_out.iter().map(DataFile::identity).collect());
        }
        identity.extend(request.holdout_start.map(|start| json!(start)));
        let tokenizer = tokenizer::open(&source)?.expect("the graph supplies what a kind of data needs");
        let start = tokenizer.start_tokens();
        // Revision 1 caches stay valid if the tokenizer has no start tokens and its config adds no tokens.
        let revision = if start.is_empty() && !tokenizer::adds_tokens(&source)? { 1 } else { 2 };
        let entry = Entry::new(&request.store, "text", revision, identity.into());
        Ok(Self { config: config.clone(), request, tokenizer, start, entry, revision })
    }

    fn encode(&self, piece: &Piece, first: bool) -> Result<Vec<u32>> {
        let separator = match self.tokenizer.end_token() {
            _ if first || !piece.opens_document => Vec::new(),
            Some(end) => vec![end],
            None => self.tokenizer.encode("\n")?,
        };
        let start = if piece.opens_document { &self.start[..] } else { &[] };
        let ids = [&separator, start, &self.tokenizer.encode(&piece.text)?].concat();
        self.request.check_ids(&ids).map(|()| ids)
    }

    fn fill(&self, writer: &mut Writer) -> Result<()> {
        let Request { store, files, .. } = &self.request;
        let first_held_out = Cell::new(None);
        let done = writer.counts.rows;
        let task = store.monitor.task(format!("tokenizing {}", self.request.input()), Unit::Items, 0, 0);
        let mut flush = |pieces: Vec<Piece>| {
            let start = writer.counts.rows;
            let encode = |(index, piece): (usize, &Piece)| {
                self.encode(piece, start + index == 0).map_err(|error| error.within(&piece.place))
            };
            for ids in pieces.par_iter().enumerate().map(encode).collect::<Vec<_>>() {
                if first_held_out.get() == Some(writer.counts.rows) {
                    writer.counts.holdout_start = Some(writer.counts.tokens);
                }
                writer.push([&Sample::unlabelled(ids?)]);
            }
            task.advance(writer.counts.tokens as u64);
            writer.commit()?;
            store.monitor.check_stop()
        };
        let mut pieces = Vec::new();
        let mut seen = 0;
        let mut bytes = 0;
        let held_out = self.config.document_keys(store, &self.request.held_out)?;
        let visit = |piece: Piece, is_held_out: bool| {
            if is_held_out && first_held_out.get().is_none() {
                first_held_out.set(Some(seen));
            }
            seen += 1;
            if seen > done {
                bytes += piece.text.len() + piece.place.len();
                pieces.push(piece);
            }
            if bytes >= BATCH_BYTES {
                bytes = 0;
                flush(std::mem::take(&mut pieces))?;
            }
            Ok(())
        };
        let left_out =
            self.config.read(store, files, &held_out, &mut holding_out(self.request.holdout_start, visit))?;
        flush(pieces)?;
        // If documents begin with start tokens, the last one gets an end token too.
        if let Some(end) = self.tokenizer.end_token().filter(|_| !self.start.is_empty() && seen > 0) {
            writer.push([&Sample::unlabelled(vec![end])]);
        }
        writer.counts.held_out = left_out;
        Ok(())
    }

    pub fn run(&self) -> Result<Dataset> {
        let counts = self.entry.samples(|writer| self.fill(writer))?.counts;
        if counts.held_out > 0 {
            let message = format!(
                "{} documents are also in the held-out data, so they are left out of training",
                counts.held_out
            );
            if counts.tokens == 0 {
                return Err(Error::input(format!("all {message}")).hint(Overlap::HINT).key("eval.path"));
            }
            self.request.store.monitor.warn(message);
        }
        self.windows()
    }

    /// No token here has the label bit, so `tokens.bin` is a plain u32 shard.
    fn windows(&self) -> Result<Dataset> {
        let shard = Shard::of_type(&self.entry.tokens_path(), IdType::U32)?;
        let mut windows = self.request.windows(vec![shard], self.config.windows)?;
        windows.holdout_start = self.entry.counts().and_then(|counts| counts.holdout_start);
        Ok(windows)
    }
}

impl Stage for TokenizeText {
    fn name(&self) -> &'static str {
        "tokenize"
    }

    fn detail(&self) -> String {
        format!("the text of {}", self.request.input())
    }

    fn key(&self) -> String {
        json!([self.entry.key, self.request.seq_len, self.request.limit(), self.config.windows]).to_string()
    }

    fn folder(&self) -> Option<std::path::PathBuf> {
        Some(self.entry.folder.clone())
    }

    fn revision(&self) -> u32 {
        self.revision
    }

    fn is_cached(&self) -> Option<bool> {
        Some(self.entry.counts().is_some())
    }

    fn forecast(&self, _: Option<SampleCounts>) -> Option<SampleCounts> {
        self.entry.counts().and_then(|_| Some(self.request.window_counts(&self.windows().ok()?)))
    }

    fn check(&self) -> Result<Option<usize>> {
        Ok(Some(self.run()?.len()))
    }
}
