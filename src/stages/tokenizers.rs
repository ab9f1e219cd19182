//! The tokenizer that the data names: an existing one, or one that a stage trains on the text.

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
const DEFAULT_BPE_SIZE: usize = 8192;

/// The text of one source.
pub struct Corpus<'a> {
    pub config: &'a Text,
    /// The training files.
    pub files: &'a [DataFile],
    /// Every file that the path names, held-out ones included.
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

    /// The byte offset at which the holdout starts, if the tokenizer is trained on this text. There are no tokens to
    /// count before that.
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
                    store.monitor.check_stop()
                },
            )?;
            Ok(vec![bytes])
        };
        let bytes = Entry::new(store, "length", REVISION, self.identity()).numbers(count)?[0];
        holdout.remainder(bytes.max(1)).map(Some)
    }
}

/// Opens the tokenizer, which all `corpora` share. Building one takes a pass over their text, and is cached.
pub fn open_tokenizer(store: &Store, corpora: &[Corpus]) -> Result<Option<Source>> {
    let Some(config) = corpora.first().map(|corpus| corpus.config) else { return Ok(None) };
    if config.tokenizer_size.is_some() && config.tokenizer.as_deref() != Some(BPE) {
        return Err(Error::input("`tokenizer_size` applies only to a tokenizer that runner trains")
            .hint("set `tokenizer = \"bpe\"`, or remove this key")
            .key("data.tokenizer_size"));
    }
    let source = match config.tokenizer.as_deref() {
        None => return Ok(None),
        Some(CHARACTERS) => {
            let each = corpora
                .iter()
                .flat_map(|corpus| [json!(identities(corpus.all_files)), json!(corpus.config.text_column)]);
            open_or_build(&Entry::new(store, "characters", REVISION, each.collect()), || {
                build_from_characters(store, corpora)
            })
        }
        Some(BPE) => {
            let size = config.tokenizer_size.unwrap_or(DEFAULT_BPE_SIZE);
            let each =
                Value::from_iter(corpora.iter().map(|corpus| json!([corpus.identity(), corpus.holdout])));
            open_or_build(&Entry::new(store, "bpe", REVISION, json!([each, size])), || {
                train(store, corpora, size)
            })
        }
        Some(name) => Source::tokenizer(store, name, config.revision.as_deref()),
    };
    source.map(Some).map_err(|error| error.key("data.tokenizer"))
}

type Files = [(&'static str, Value); 2];

fn open_or_build(entry: &Entry, make: impl FnOnce() -> Result<Files>) -> Result<Source> {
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

fn build_from_characters(store: &Store, corpora: &[Corpus]) -> Result<Files> {
    let mut alphabet = BTreeSet::new();
    for Corpus { config, all_files, .. } in corpora {
        let mut documents = 0;
        config.read(store, all_files, &HashSet::new(), &mut |piece| {
            alphabet.extend(piece.text.chars());
            documents += usize::from(piece.opens_document);
            store.monitor.check_stop()
        })?;
        if documents == 0 {
            return Err(Error::input(format!("{} holds no text", all_files[0].name)));
        }
        // Documents are separated by a newline.
        if documents > 1 {
            alphabet.insert('\n');
        }
    }
    Ok(tokenizer::of_characters(&alphabet))
}

/// The trainer pulls texts from an iterator, so another thread reads the files.
fn train(store: &Store, corpora: &[Corpus], size: usize) -> Result<Files> {
    let (sender, texts) = mpsc::sync_channel(64);
    let read = move || {
        let task = store.monitor.task("training the tokenizer", Unit::Bytes, 0, 0);
        let mut bytes = 0;
        for corpus @ Corpus { config, files, held_out, .. } in corpora {
            let mut send = holding_out(corpus.holdout_start(store)?, |piece, is_held_out| {
                bytes += piece.text.len() as u64;
                task.advance(bytes);
                if !is_held_out {
                    // Sending fails only if the trainer has stopped, and it reports its own error.
                    let _ = sender.send(piece.text);
                }
                store.monitor.check_stop()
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
            .note(format!("the training text is only enough for a vocabulary of {found} tokens, not {size}"));
    }
    Ok(files)
}
