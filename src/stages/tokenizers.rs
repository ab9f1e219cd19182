//! The tokenizer that the data names: a stored one, or one that a stage makes from the text.

use std::collections::{BTreeSet, HashSet};
use std::sync::mpsc;

use serde_json::{Value, json};

use super::entry::Entry;
use crate::data::text::{BPE, CHARACTERS, Text, holding_out};
use crate::data::tokenizer::{self, bpe};
use crate::data::{DataFile, Holdout};
use crate::error::{Error, Result};
use crate::io::atomic::{self, FolderLock};
use crate::io::{Source, Store};
use crate::monitor::Unit;

const REVISION: u32 = 1;
const USUAL_SIZE: usize = 8192;

/// The text of one source.
pub struct Corpus<'a> {
    pub config: &'a Text,
    /// Those that train, and those with the held-out ones that the same path names.
    pub files: &'a [DataFile],
    pub all_files: &'a [DataFile],
    /// Files whose documents stay out of training.
    pub held_out: &'a [DataFile],
    pub holdout: Option<Holdout>,
}

fn identities(files: &[DataFile]) -> Vec<Value> {
    files.iter().map(DataFile::identity).collect()
}

impl Corpus<'_> {
    fn identity(&self) -> Value {
        json!([identities(self.files), identities(self.held_out), self.config.text_column])
    }

    /// Under a tokenizer that is trained on it, the byte at which its holdout starts. There are no tokens to count yet.
    pub fn holdout_start(&self, store: &Store) -> Result<Option<usize>> {
        let Some(holdout) = self.holdout.filter(|_| self.config.tokenizer.as_deref() == Some(BPE)) else {
            return Ok(None);
        };
        let count = || {
            let mut bytes = 0;
            self.config.read(
                store,
                self.files,
                &self.config.document_keys(store, self.held_out)?,
                &mut |piece| {
                    bytes += piece.text.len();
                    store.monitor.proceed()
                },
            )?;
            Ok(vec![bytes])
        };
        let bytes = Entry::new(store, "length", REVISION, self.identity()).numbers(count)?[0];
        holdout.remainder(bytes.max(1)).map(Some)
    }
}

/// All the `corpora` name the same one. Making one takes a pass over their text, which is cached.
pub fn open_tokenizer(store: &Store, corpora: &[Corpus]) -> Result<Option<Source>> {
    let Some(config) = corpora.first().map(|corpus| corpus.config) else { return Ok(None) };
    if config.tokenizer_size.is_some() && config.tokenizer.as_deref() != Some(BPE) {
        return Err(Error::input("only a tokenizer that is trained has a size to choose")
            .hint("set `tokenizer = \"bpe\"`, or remove this key")
            .key("data.tokenizer_size"));
    }
    let source = match config.tokenizer.as_deref() {
        None => return Ok(None),
        Some(CHARACTERS) => {
            let each = corpora
                .iter()
                .flat_map(|own| [json!(identities(own.all_files)), json!(own.config.text_column)]);
            made(&Entry::new(store, "characters", REVISION, each.collect()), || of_characters(store, corpora))
        }
        Some(BPE) => {
            let size = config.tokenizer_size.unwrap_or(USUAL_SIZE);
            let each = Value::from_iter(corpora.iter().map(|own| json!([own.identity(), own.holdout])));
            made(&Entry::new(store, "bpe", REVISION, json!([each, size])), || train(store, corpora, size))
        }
        Some(name) => Source::tokenizer(store, name, config.revision.as_deref()),
    };
    source.map(Some).map_err(|error| error.key("data.tokenizer"))
}

type Files = [(&'static str, Value); 2];

fn made(entry: &Entry, make: impl FnOnce() -> Result<Files>) -> Result<Source> {
    let folder = std::path::absolute(&entry.folder).unwrap_or_default();
    let cached = || {
        let source = Source::tokenizer(&entry.store, &folder.to_string_lossy(), None)?;
        tokenizer::open(&source).map(|_| source)
    };
    cached().or_else(|_| {
        let _lock = FolderLock::wait(&folder, &entry.store.monitor)?;
        if cached().is_err() {
            let files = make().map_err(|error| error.key("data.path"))?;
            files.iter().try_for_each(|(name, file)| atomic::write_json(&folder.join(name), file))?;
        }
        cached()
    })
}

fn of_characters(store: &Store, corpora: &[Corpus]) -> Result<Files> {
    let mut alphabet = BTreeSet::new();
    for Corpus { config, all_files, .. } in corpora {
        let mut documents = 0;
        config.read(store, all_files, &HashSet::new(), &mut |piece| {
            alphabet.extend(piece.text.chars());
            documents += usize::from(piece.opens_document);
            store.monitor.proceed()
        })?;
        if documents == 0 {
            return Err(Error::input(format!("{} holds no text", all_files[0].name)));
        }
        alphabet.extend((documents > 1).then_some('\n'));
    }
    Ok(tokenizer::of_characters(&alphabet))
}

/// The trainer pulls its texts, so another thread reads them.
fn train(store: &Store, corpora: &[Corpus], size: usize) -> Result<Files> {
    let (sender, texts) = mpsc::sync_channel(64);
    let read = move || {
        let task = store.monitor.task("train the tokenizer", Unit::Bytes, 0, 0);
        let mut bytes = 0;
        for corpus @ Corpus { config, files, held_out, .. } in corpora {
            let mut send = holding_out(corpus.holdout_start(store)?, |piece, is_held_out| {
                bytes += piece.text.len() as u64;
                task.advance(bytes);
                // A trainer that has gone says why itself.
                let _ = (!is_held_out).then(|| sender.send(piece.text));
                store.monitor.proceed()
            });
            config.read(store, files, &config.document_keys(store, held_out)?, &mut send)?;
        }
        Ok::<_, Error>(())
    };
    let files = std::thread::scope(|scope| {
        let reader = scope.spawn(read);
        let files = bpe::train(texts.into_iter(), size);
        reader.join().expect("reading does not panic").and(files)
    })?;
    let found = files[1].1["model"]["vocab"].as_object().map_or(0, |vocab| vocab.len());
    if found < size {
        store
            .monitor
            .note(format!("the training text has only enough for a tokenizer of {found} ids, not {size}"));
    }
    Ok(files)
}
