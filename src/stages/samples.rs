//! A stage's samples on disk: written a batch at a time, resumable, and read by index.
//!
//! `tokens.bin` has one little-endian u32 a token, whose top bit marks a label. `index.bin` has two
//! u64 a sample: where it ends, in tokens, and the row of input that it came from. `state.json`
//! says how much of them is committed.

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
    /// Of the committed part of each file.
    sha256: [String; 2],
}

impl SampleCounts {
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

    /// What the stage made, if it is complete. The files are not checked.
    pub fn counts(&self) -> Option<SampleCounts> {
        let read =
            || self.state().filter(|state| state.complete).ok_or_else(|| Error::failed("it is not complete"));
        self.store.shared(serde_json::json!(["counts", self.key]), || read().map(|state| state.counts)).ok()
    }

    fn whole(&self) -> Option<SampleCounts> {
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

    /// The cached samples. What is missing of them, `fill` writes first, going on from `Writer::counts`.
    pub(super) fn samples(&self, fill: impl FnOnce(&mut Writer) -> Result<()>) -> Result<SampleCache> {
        let counts = match self.whole() {
            Some(counts) => counts,
            None => {
                let _lock = FolderLock::wait(&self.folder, &self.store.monitor)?;
                atomic::sweep(&self.folder);
                self.whole().map_or_else(|| Writer::resume(self)?.finish(fill), Ok)?
            }
        };
        let [tokens, index] = FILES.map(|name| File::open(self.folder.join(name)).reading(&self.folder));
        Ok(SampleCache { tokens: tokens?, index: index?, counts, folder: self.folder.clone() })
    }

    /// The same, where all ranks `fill` together. They hear how many rows are done, and the main rank gets the writer.
    pub(super) fn samples_together(
        &self,
        ranks: &Ranks,
        fill: impl Fn(usize, Option<&mut Writer>) -> Result<()>,
    ) -> Result<SampleCache> {
        let mut announced = false;
        if ranks.is_main() {
            self.samples(|writer| {
                announced = true;
                ranks.broadcast(Some(writer.counts.rows)).and_then(|_| fill(writer.counts.rows, Some(writer)))
            })?;
        }
        if !announced {
            ranks.broadcast(None)?.map_or(Ok(()), |done| fill(done, None))?;
        }
        ranks.barrier().and_then(|()| ranks.agree("cached stage", self.whole().is_some()))?;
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
            let writer = Self::cut_to(entry, state.counts)?;
            if writer.hashes() == state.sha256 {
                return Ok(writer);
            }
            entry
                .store
                .monitor
                .warn(format!("the cached stage {} is damaged, and is made again", entry.folder.display()));
        }
        let mut writer = Self::cut_to(entry, SampleCounts::default())?;
        writer.commit()?;
        Ok(writer)
    }

    fn cut_to(entry: &'a Entry, counts: SampleCounts) -> Result<Self> {
        let files = FILES.iter().zip(counts.bytes()).map(|(name, bytes)| {
            let path = entry.folder.join(name);
            let file = File::options().create(true).append(true).open(&path).writing(&path)?;
            file.set_len(bytes.min(file.metadata().writing(&path)?.len())).writing(&path)?;
            Ok((file, hash::absorb(Sha256::new(), &path)?))
        });
        Ok(Self { entry, counts, files: files.collect::<Result<_>>()?, pending: Default::default() })
    }

    fn hashes(&self) -> [String; 2] {
        [0, 1].map(|index| hex::encode(self.files[index].1.clone().finalize()))
    }

    /// Deals with the next row, which gives these samples.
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
        let words = sample
            .tokens
            .iter()
            .zip(&sample.labelled)
            .map(|(token, &labelled)| token | (u32::from(labelled) * LABEL));
        self.pending[0].extend(words.flat_map(u32::to_le_bytes));
        self.pending[1].extend(
            [counts.tokens, counts.rows - 1].into_iter().flat_map(|number| (number as u64).to_le_bytes()),
        );
    }

    /// Makes what has been pushed survive a crash.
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
    fn number(&self, place: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.index.read_exact_at(&mut bytes, place as u64 * 8).reading(&self.folder)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn end(&self, index: usize) -> Result<u64> {
        self.number(2 * index)
    }

    /// The row of input that a sample came from.
    pub fn row(&self, index: usize) -> Result<usize> {
        Ok(self.number(2 * index + 1)? as usize)
    }
}

impl Samples for SampleCache {
    fn len(&self) -> usize {
        self.counts.samples
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let start = index.checked_sub(1).map_or(Ok(0), |before| self.end(before))?;
        let mut bytes = vec![0; (self.end(index)? - start) as usize * 4];
        self.tokens.read_exact_at(&mut bytes, start * 4).reading(&self.folder)?;
        let words = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
        let (tokens, labelled) = words.map(|word| (word & !LABEL, word & LABEL != 0)).unzip();
        Ok(Sample::new(tokens, labelled))
    }
}
