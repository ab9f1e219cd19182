//! The stages that turn text into a token stream, and that find its characters.

use std::collections::{BTreeSet, HashSet};

use rayon::prelude::*;
use serde_json::json;

use super::counts::SampleCounts;
use super::entry::Entry;
use super::request::Request;
use super::samples::Writer;
use super::stage::Stage;
use crate::data::text::{CHARACTERS, Piece, Text};
use crate::data::tokenizer::{self, Tokenizer};
use crate::data::tokens::{IdType, Shard};
use crate::data::{DataFile, Dataset, Overlap, Sample};
use crate::error::{Error, Result};
use crate::io::{Source, Store, atomic};
use crate::monitor::Unit;

const REVISION: u32 = 1;
/// The text that is tokenized together, and then committed.
const BATCH_BYTES: usize = 4 << 20;

/// The tokenizer that the recipe names. That of characters takes one pass over `files`, which is cached.
pub fn open_tokenizer(config: &Text, store: &Store, files: &[DataFile]) -> Result<Option<Source>> {
    let source = match config.tokenizer.as_deref() {
        None => return Ok(None),
        Some(CHARACTERS) => {
            let entry = Entry::new(
                store,
                "characters",
                REVISION,
                json!([Vec::from_iter(files.iter().map(DataFile::identity)), config.text_column]),
            );
            let cached = || {
                Source::tokenizer(
                    store,
                    &std::path::absolute(&entry.folder).unwrap_or_default().to_string_lossy(),
                    None,
                )
            };
            if cached().and_then(|source| tokenizer::open(&source)).is_err() {
                let (mut alphabet, mut documents) = (BTreeSet::new(), 0);
                let read = config.read(store, files, &HashSet::new(), &mut |piece| {
                    alphabet.extend(piece.text.chars());
                    documents += usize::from(piece.opens_document);
                    store.monitor.proceed()
                });
                read.map_err(|error| error.key("data.path"))?;
                if documents == 0 {
                    return Err(Error::input(format!("{} holds no text", files[0].name)).key("data.path"));
                }
                alphabet.extend((documents > 1).then_some('\n'));
                tokenizer::of_characters(&alphabet)
                    .iter()
                    .try_for_each(|(name, file)| atomic::write_json(&entry.folder.join(name), file))?;
            }
            cached()
        }
        Some(name) => Source::tokenizer(store, name, config.revision.as_deref()),
    };
    source.map(Some).map_err(|error| error.key("data.tokenizer"))
}

pub struct TokenizeText {
    config: Text,
    request: Request,
    source: Source,
    entry: Entry,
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
        let entry = Entry::new(&request.store, "text", REVISION, identity.into());
        Ok(Self { config: config.clone(), request, source, entry })
    }

    fn encode(&self, tokenizer: &dyn Tokenizer, piece: &Piece, first: bool) -> Result<Vec<u32>> {
        let separator = match tokenizer.end_token() {
            _ if first || !piece.opens_document => Vec::new(),
            Some(end) => vec![end],
            None => tokenizer.encode("\n")?,
        };
        let ids = [separator, tokenizer.encode(&piece.text)?].concat();
        self.request.check_ids(&ids).map(|()| ids)
    }

    fn fill(&self, writer: &mut Writer) -> Result<()> {
        let Request { store, files, .. } = &self.request;
        let tokenizer = tokenizer::open(&self.source)?.expect("the graph supplies what a kind of data needs");
        let (done, task) = (
            writer.counts.rows,
            store.monitor.task(format!("tokenize {}", self.request.input()), Unit::Items, 0, 0),
        );
        let mut flush = |pieces: Vec<Piece>| {
            let start = writer.counts.rows;
            let encode = |(index, piece): (usize, &Piece)| {
                self.encode(&*tokenizer, piece, start + index == 0)
                    .map_err(|error| error.within(&piece.place))
            };
            for ids in pieces.par_iter().enumerate().map(encode).collect::<Vec<_>>() {
                writer.push(Some(&Sample::unlabelled(ids?)));
            }
            task.advance(writer.counts.tokens as u64);
            writer.commit()?;
            store.monitor.proceed()
        };
        let (mut pieces, mut seen, mut bytes) = (Vec::new(), 0, 0);
        let held_out = self.config.document_keys(store, &self.request.held_out)?;
        let left_out = self.config.read(store, files, &held_out, &mut |piece| {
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
        })?;
        flush(pieces)?;
        writer.counts.held_out = left_out;
        Ok(())
    }

    pub fn run(&self) -> Result<Dataset> {
        let counts = self.entry.samples(|writer| self.fill(writer))?.counts;
        if counts.held_out > 0 {
            let message =
                format!("{} documents are held out too, and are left out of training", counts.held_out);
            if counts.tokens == 0 {
                return Err(Error::input(format!("all {message}")).hint(Overlap::HINT).key("eval.path"));
            }
            self.request.store.monitor.warn(message);
        }
        self.windows()
    }

    /// With no labels in it, the stage's file of tokens is a plain shard.
    fn windows(&self) -> Result<Dataset> {
        self.request
            .windows(vec![Shard::open(&self.entry.tokens_path(), Some(IdType::U32))?], self.config.windows)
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
        REVISION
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
