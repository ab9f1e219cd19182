//! A stage's samples on disk: written a batch at a time, resumable, and read by index.
//!
//! `tokens.bin` has one little-endian u32 per token, whose top bit marks a label. `index.bin` has two u64 per sample:
//! its end offset in tokens, and the input row that it came from. `state.json` says how much of both files is
//! committed.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::counts::SampleCounts;
use super::entry::Entry;
use crate::data::{Sample, Samples};
use crate::distributed::Ranks;
use crate::error::{Error, FileContext, Result};
use crate::io::atomic::{self, FolderLock};
use crate::io::{hash, text};

const FORMAT: u32 = 1;
const LABEL: u32 = 1 << 31;
const FILES: [&str; 2] = ["tokens.bin", "index.bin"];

#[derive(Serialize, Deserialize)]
struct State {
    format: u32,
    complete: bool,
    counts: SampleCounts,
    /// The hash of the committed part of each file.
    sha256: [String; 2],
}

impl SampleCounts {
    /// The size of each of `FILES`.
    fn bytes(&self) -> [u64; 2] {
        [self.tokens as u64 * 4, self.samples as u64 * 16]
    }
}

impl Entry {
    pub(super) fn tokens_path(&self) -> PathBuf {
        self.folder.join(FILES[0])
    }

    fn state(&self) -> Option<State> {
        text::read_json(&self.folder.join("state.json")).ok().filter(|state: &State| state.format == FORMAT)
    }

    /// The stage's counts, if it is complete. The files are not verified.
    pub fn counts(&self) -> Option<SampleCounts> {
        let read =
            || self.state().filter(|state| state.complete).ok_or_else(|| Error::failed("it is not complete"));
        self.store.shared(serde_json::json!(["counts", self.key]), || read().map(|state| state.counts)).ok()
    }

    /// The same, if the files also have the recorded sizes and hashes.
    fn verified_counts(&self) -> Option<SampleCounts> {
        atomic::refresh(&self.folder);
        let state = self.state().filter(|state| state.complete)?;
        let intact =
            FILES.iter().zip(&state.sha256).zip(state.counts.bytes()).all(|((name, expected), bytes)| {
                let path = self.folder.join(name);
                path.metadata().is_ok_and(|file| file.len() == bytes)
                    && self.store.hash(&path).is_ok_and(|found| found == *expected)
            });
        intact.then_some(state.counts)
    }

    /// Opens the cached samples. If they are incomplete, `fill` first writes the rest, continuing from
    /// `Writer::counts`.
    pub(super) fn samples(&self, fill: impl FnOnce(&mut Writer) -> Result<()>) -> Result<SampleCache> {
        let counts = match self.verified_counts() {
            Some(counts) => counts,
            None => {
                let _lock = FolderLock::wait(&self.folder, &self.store.monitor)?;
                atomic::sweep(&self.folder);
                match self.verified_counts() {
                    Some(counts) => counts,
                    None => Writer::resume(self)?.finish(fill)?,
                }
            }
        };
        let [tokens, index] = FILES.map(|name| File::open(self.folder.join(name)).reading(&self.folder));
        Ok(SampleCache { tokens: tokens?, index: index?, counts, folder: self.folder.clone() })
    }

    /// Like [`Self::samples`], but every rank calls `fill` with the number of finished rows. Only the main rank gets
    /// the writer.
    pub(super) fn samples_on_all_ranks(
        &self,
        ranks: &Ranks,
        fill: impl Fn(usize, Option<&mut Writer>) -> Result<()>,
    ) -> Result<SampleCache> {
        let mut has_broadcast = false;
        if ranks.is_main() {
            self.samples(|writer| {
                has_broadcast = true;
                ranks.broadcast(Some(writer.counts.rows))?;
                fill(writer.counts.rows, Some(writer))
            })?;
        }
        // The main rank sends `None` if the stage was already complete.
        if !has_broadcast && let Some(done) = ranks.broadcast(None)? {
            fill(done, None)?;
        }
        ranks.barrier()?;
        ranks.agree("cached stage", self.verified_counts().is_some())?;
        self.samples(|writer| fill(writer.counts.rows, Some(writer)))
    }
}

pub struct Writer<'a> {
    entry: &'a Entry,
    pub counts: SampleCounts,
    files: Vec<(File, Sha256)>,
    pending: [Vec<u8>; 2],
}

impl<'a> Writer<'a> {
    fn resume(entry: &'a Entry) -> Result<Self> {
        if let Some(state) = entry.state() {
            let writer = Self::truncated_to(entry, state.counts)?;
            if writer.hashes() == state.sha256 {
                return Ok(writer);
            }
            entry
                .store
                .monitor
                .warn(format!("the cached stage {} is damaged, and will be rebuilt", entry.folder.display()));
        }
        let mut writer = Self::truncated_to(entry, SampleCounts::default())?;
        writer.commit()?;
        Ok(writer)
    }

    fn truncated_to(entry: &'a Entry, counts: SampleCounts) -> Result<Self> {
        let files = FILES.iter().zip(counts.bytes()).map(|(name, bytes)| {
            let path = entry.folder.join(name);
            let file = File::options().create(true).append(true).open(&path).writing(&path)?;
            file.set_len(bytes.min(file.metadata().writing(&path)?.len())).writing(&path)?;
            Ok((file, hash::update_from_file(Sha256::new(), &path)?))
        });
        Ok(Self { entry, counts, files: files.collect::<Result<_>>()?, pending: Default::default() })
    }

    fn hashes(&self) -> [String; 2] {
        [0, 1].map(|index| hex::encode(self.files[index].1.clone().finalize()))
    }

    /// Records the next input row, with the samples that it produced.
    pub fn push<'b>(&mut self, samples: impl IntoIterator<Item = &'b Sample>) {
        self.counts.rows += 1;
        samples.into_iter().for_each(|sample| self.push_sample(sample));
    }

    fn push_sample(&mut self, sample: &Sample) {
        let counts = &mut self.counts;
        counts.samples += 1;
        counts.tokens += sample.tokens.len();
        counts.labels += sample.labelled.iter().filter(|&&labelled| labelled).count();
        counts.longest = counts.longest.max(sample.tokens.len());
        let tokens = sample.tokens.iter().zip(&sample.labelled);
        let words = tokens.map(|(&token, &labelled)| if labelled { token | LABEL } else { token });
        self.pending[0].extend(words.flat_map(u32::to_le_bytes));
        self.pending[1].extend(
            [counts.tokens, counts.rows - 1].into_iter().flat_map(|number| (number as u64).to_le_bytes()),
        );
    }

    /// Syncs what has been pushed to disk, so that it survives a crash.
    pub fn commit(&mut self) -> Result<()> {
        self.save(false)
    }

    fn save(&mut self, complete: bool) -> Result<()> {
        for ((file, hasher), pending) in self.files.iter_mut().zip(&mut self.pending) {
            file.write_all(pending).and_then(|()| file.sync_data()).writing(&self.entry.folder)?;
            hasher.update(std::mem::take(pending));
        }
        let state = State { format: FORMAT, complete, counts: self.counts, sha256: self.hashes() };
        atomic::write_json(&self.entry.folder.join("state.json"), &state)
    }

    fn finish(mut self, fill: impl FnOnce(&mut Self) -> Result<()>) -> Result<SampleCounts> {
        fill(&mut self)?;
        self.save(true)?;
        Ok(self.counts)
    }
}

pub struct SampleCache {
    tokens: File,
    index: File,
    pub counts: SampleCounts,
    folder: PathBuf,
}

impl SampleCache {
    fn index_word(&self, position: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.index.read_exact_at(&mut bytes, position as u64 * 8).reading(&self.folder)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn end(&self, index: usize) -> Result<u64> {
        self.index_word(2 * index)
    }

    /// The input row that a sample came from.
    pub fn row(&self, index: usize) -> Result<usize> {
        Ok(self.index_word(2 * index + 1)? as usize)
    }
}

impl Samples for SampleCache {
    fn len(&self) -> usize {
        self.counts.samples
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let start = if index == 0 { 0 } else { self.end(index - 1)? };
        let mut bytes = vec![0; (self.end(index)? - start) as usize * 4];
        self.tokens.read_exact_at(&mut bytes, start * 4).reading(&self.folder)?;
        let words = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        let (tokens, labelled) = words.map(|word| (word & !LABEL, word & LABEL != 0)).unzip();
        Ok(Sample::new(tokens, labelled))
    }
}
