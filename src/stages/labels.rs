//! The stage that validates label files and collects their token ids. Each clip's audio embeddings stay in its file,
//! and are read when a batch needs them.

use std::collections::HashSet;

use rayon::prelude::*;
use serde_json::json;

use super::counts::SampleCounts;
use super::entry::Entry;
use super::request::Request;
use super::samples::{SampleCache, Writer};
use super::stage::Stage;
use crate::data::{Contents, DataFile, Dataset, LabelFile, Sample, Samples};
use crate::error::Result;
use crate::io::Store;
use crate::monitor::Unit;

const REVISION: u32 = 1;
const BATCH_FILES: usize = 256;
/// How many of the skipped files a warning names.
const NAMED_FILES: usize = 5;

#[derive(Clone)]
pub enum Label {
    File(DataFile),
    /// A clip that was not transcribed because its prompt, of this length, fills `seq_len`.
    TooLong(usize),
}

#[derive(Clone)]
pub struct Transcript {
    /// The clip's name in messages.
    pub name: String,
    /// The clip's content hash, which the split uses.
    pub contents: Contents,
    pub label: Label,
}

#[derive(Clone)]
pub struct Transcripts {
    pub labels: Vec<Transcript>,
    /// The indices of the clips that could not be read, and so have no transcript.
    pub failed: Vec<usize>,
    /// The limit on a transcript's length, if it is known.
    pub max_new_tokens: Option<usize>,
}

pub struct Labels {
    request: Request,
    /// The key of the stage that writes the label files, or `None` if the recipe names them.
    upstream: Option<String>,
}

fn open(store: &Store, file: &DataFile) -> Result<LabelFile> {
    LabelFile::open(&file.fetch(store)?, &file.format().0)
}

/// An estimate for clips that have not been read yet: one window of audio and a sentence or two each.
pub(super) fn guess_counts(request: &Request, samples: usize) -> SampleCounts {
    let labels = 40;
    let longest = request.seq_len.min(request.audio().audio_tokens(1) + labels);
    SampleCounts {
        samples,
        tokens: samples * longest,
        labels: samples * labels,
        longest,
        ..SampleCounts::default()
    }
}

impl Labels {
    pub fn new(request: Request, upstream: Option<String>) -> Self {
        Self { request, upstream }
    }

    fn entry(&self) -> Entry {
        let Request { store, vocab, seq_len, .. } = &self.request;
        let origin = self.upstream.as_ref().map_or_else(|| json!(self.request.contents()), |key| json!(key));
        let audio = self.request.audio();
        Entry::new(
            store,
            "labels",
            REVISION,
            json!([origin, vocab, seq_len, audio.token(), audio.output_shape()[1]]),
        )
    }

    /// If some clips could not be read, their indices join the key, since they may be readable in a later run.
    fn entry_for(&self, transcripts: &Transcripts) -> Entry {
        let complete = self.entry();
        if transcripts.failed.is_empty()
            && complete.counts().is_none_or(|counts| counts.rows == transcripts.labels.len())
        {
            return complete;
        }
        Entry::new(&self.request.store, "labels", REVISION, json!([complete.key, transcripts.failed]))
    }

    /// The label files that the recipe names.
    pub fn recipe_files(&self) -> Transcripts {
        let labels = self.request.files.iter().map(|file| Transcript {
            name: file.name.clone(),
            contents: Contents::of_file(&file.hash),
            label: Label::File(file.clone()),
        });
        Transcripts { labels: labels.collect(), failed: Vec::new(), max_new_tokens: None }
    }

    fn read(&self, file: &DataFile) -> Result<Sample> {
        let labels = open(&self.request.store, file)?;
        let audio = self.request.audio();
        let checked = labels
            .check(audio.token(), audio.output_shape())
            .and_then(|()| self.request.check_ids(&labels.sample.tokens));
        checked.map(|()| labels.sample).map_err(|error| error.within(&file.name))
    }

    fn fill(&self, transcripts: &Transcripts, writer: &mut Writer) -> Result<()> {
        let Transcripts { labels, max_new_tokens, .. } = transcripts;
        let Request { store, seq_len, .. } = &self.request;
        let task = store.monitor.task(
            "reading the labels",
            Unit::Items,
            writer.counts.rows as u64,
            labels.len() as u64,
        );
        for batch in labels[writer.counts.rows..].chunks(BATCH_FILES) {
            store.monitor.check_stop()?;
            let read = |transcript: &Transcript| match &transcript.label {
                Label::File(file) => self.read(file).map(Some),
                Label::TooLong(_) => Ok(None),
            };
            let samples: Vec<_> = batch.par_iter().map(read).collect();
            for (transcript, sample) in batch.iter().zip(samples) {
                if let Label::TooLong(length) = transcript.label {
                    writer.counts.skip_too_long(length, length + max_new_tokens.unwrap_or(0));
                }
                let kept = sample?.and_then(|sample| writer.counts.fit(sample, *seq_len, false));
                writer.push(kept.as_ref());
            }
            writer.commit()?;
            task.advance(writer.counts.rows as u64);
        }
        Ok(())
    }

    /// Warns about skipped clips, and about transcripts that hit `max_new_tokens`.
    fn report(&self, cache: &SampleCache, transcripts: &Transcripts) -> Result<()> {
        self.request.report(&cache.counts)?;
        let monitor = &self.request.store.monitor;
        let kept: HashSet<usize> = (0..cache.len()).map(|index| cache.row(index)).collect::<Result<_>>()?;
        for row in (0..transcripts.labels.len()).filter(|row| !kept.contains(row)).take(NAMED_FILES) {
            monitor.warn(format!("{} is skipped", transcripts.labels[row].name));
        }
        let Some(limit) = transcripts.max_new_tokens else { return Ok(()) };
        let stop_tokens = &self.request.target().generation.stop_tokens;
        let mut cut = 0;
        for index in 0..cache.len() {
            let sample = cache.get(index)?;
            let transcript = &sample.tokens[sample.prompt_len()..];
            if transcript.len() == limit && !stop_tokens.contains(&transcript[limit - 1]) {
                cut += 1;
            }
        }
        if cut > 0 {
            let input = self.request.input();
            monitor.warn(format!(
                "{input}: {cut} of {} transcripts are cut at the `max_new_tokens` of {limit}",
                cache.len()
            ));
        }
        Ok(())
    }

    pub fn run(&self, transcripts: Transcripts) -> Result<Dataset> {
        let cache = self.entry_for(&transcripts).samples(|writer| self.fill(&transcripts, writer))?;
        // Label files that the recipe names were already reported by `check`.
        if self.upstream.is_some() {
            self.report(&cache, &transcripts)?;
        }
        Ok(Dataset::new(WithAudio {
            cache,
            labels: transcripts.labels,
            token: self.request.audio().token(),
            store: self.request.store.clone(),
        }))
    }
}

impl Stage for Labels {
    fn name(&self) -> &'static str {
        "labels"
    }

    fn detail(&self) -> String {
        format!("of {}", self.request.input())
    }

    fn key(&self) -> String {
        self.entry().key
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

    fn forecast(&self, input: Option<SampleCounts>) -> Option<SampleCounts> {
        let guess = if self.upstream.is_some() {
            input
        } else {
            Some(guess_counts(&self.request, self.request.files.len()))
        };
        self.entry().counts().filter(|counts| counts.samples > 0).or(guess)
    }

    fn check(&self) -> Result<Option<usize>> {
        if self.upstream.is_some() {
            return Ok(None);
        }
        let transcripts = self.recipe_files();
        let cache = self.entry().samples(|writer| self.fill(&transcripts, writer))?;
        self.report(&cache, &transcripts).map(|()| Some(cache.len()))
    }
}

/// Cached token ids, to which `get` adds each clip's embeddings.
struct WithAudio {
    cache: SampleCache,
    labels: Vec<Transcript>,
    token: Option<u32>,
    store: Store,
}

impl Samples for WithAudio {
    fn len(&self) -> usize {
        self.cache.len()
    }

    fn contents(&self, index: usize) -> Result<Contents> {
        Ok(self.labels[self.cache.row(index)?].contents)
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let Label::File(file) = &self.labels[self.cache.row(index)?].label else {
            unreachable!("a clip whose prompt fills `seq_len` gives no sample")
        };
        Ok(self.cache.get(index)?.with_audio(self.token, open(&self.store, file)?.read_embeddings()?))
    }
}
