//! One layer's hidden states for the samples of one source, on disk: appended in order, resumable, and read by index.
//!
//! `states.bin` has the samples' rows back to back, in little-endian f32 or bf16. `index.bin` has two u64 per sample:
//! the byte offset at which its rows end, and a CRC-32 of its tokens and rows. `state.json` says how many samples are
//! committed.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{FileContext, Result};
use crate::io::{atomic, text};
use crate::models::HiddenLayer;

const FORMAT: u32 = 1;
const STATE: &str = "state.json";
const FILES: [&str; 2] = ["states.bin", "index.bin"];
const INDEX_BYTES: u64 = 16;

/// Which of a sample's hidden states a file holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LayerRows {
    pub layer: HiddenLayer,
    /// A draft reads every token before the last label. A loss reads only those right before a label.
    pub all_tokens: bool,
}

impl LayerRows {
    /// The token positions that are stored for a sample with this label mask.
    pub fn positions(self, labelled: &[bool]) -> impl Iterator<Item = usize> {
        let last_label = labelled.iter().rposition(|&is_label| is_label).unwrap_or(0);
        (0..last_label).filter(move |position| self.all_tokens || labelled[position + 1])
    }
}

#[derive(Default, Clone, Copy, Serialize, Deserialize)]
struct State {
    format: u32,
    complete: bool,
    samples: usize,
    bytes: u64,
}

impl State {
    fn lengths(self) -> [u64; 2] {
        [self.bytes, self.samples as u64 * INDEX_BYTES]
    }

    /// What is committed in a folder. Files that are shorter than that count as empty.
    fn of(folder: &Path) -> Self {
        let is_intact = |state: &Self| {
            let mut files = FILES.iter().zip(state.lengths());
            files.all(|(name, bytes)| folder.join(name).metadata().is_ok_and(|file| file.len() >= bytes))
        };
        let stored = text::read_json(&folder.join(STATE)).ok();
        stored.filter(|state: &Self| state.format == FORMAT && is_intact(state)).unwrap_or_default()
    }
}

fn checksum(tokens: &[u32], rows: &[u8]) -> u64 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(bytemuck::cast_slice(tokens));
    hasher.update(rows);
    hasher.finalize().into()
}

pub struct StateFile {
    pub folder: PathBuf,
    states: File,
    index: File,
}

impl StateFile {
    pub fn is_complete(folder: &Path) -> bool {
        State::of(folder).complete
    }

    /// How many bytes are committed.
    pub fn bytes(folder: &Path) -> u64 {
        State::of(folder).bytes
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let [states, index] = FILES.map(|name| File::open(folder.join(name)).reading(folder));
        Ok(Self { folder: folder.into(), states: states?, index: index? })
    }

    /// The `length` bytes of a sample's rows, or `None` if they are damaged.
    pub(super) fn read(&self, sample: usize, tokens: &[u32], length: usize) -> Option<Vec<u8>> {
        let mut entry = [[0; 8]; 2];
        self.index.read_exact_at(entry.as_flattened_mut(), sample as u64 * INDEX_BYTES).ok()?;
        let [end, expected] = entry.map(u64::from_le_bytes);
        let mut rows = vec![0; length];
        self.states.read_exact_at(&mut rows, end.checked_sub(length as u64)?).ok()?;
        (checksum(tokens, &rows) == expected).then_some(rows)
    }

    /// Makes the next writer start from scratch. It has no effect in a read-only cache.
    pub fn invalidate(folder: &Path) {
        _ = fs::remove_file(folder.join(STATE));
    }

    /// Invalidates it and frees its disk space. A process that has it open can still read it.
    pub fn remove(folder: &Path) {
        Self::invalidate(folder);
        FILES.iter().for_each(|name| _ = fs::remove_file(folder.join(name)));
    }
}

/// The caller must hold the folder's lock.
pub struct StateWriter {
    folder: PathBuf,
    files: Vec<File>,
    state: State,
}

impl StateWriter {
    /// Continues after the last commit.
    pub fn resume(folder: &Path) -> Result<Self> {
        let state = State::of(folder);
        let files = FILES.iter().zip(state.lengths()).map(|(name, bytes)| {
            let file = File::options().create(true).append(true).open(folder.join(name)).writing(folder)?;
            file.set_len(bytes).writing(folder).map(|()| file)
        });
        Ok(Self { folder: folder.into(), files: files.collect::<Result<_>>()?, state })
    }

    /// How many samples it has.
    pub fn samples(&self) -> usize {
        self.state.samples
    }

    pub fn push(&mut self, tokens: &[u32], rows: &[u8]) -> Result<()> {
        let end = self.state.bytes + rows.len() as u64;
        let entry = [end, checksum(tokens, rows)].map(u64::to_le_bytes);
        for (file, bytes) in self.files.iter_mut().zip([rows, entry.as_flattened()]) {
            file.write_all(bytes).writing(&self.folder)?;
        }
        self.state = State { samples: self.state.samples + 1, bytes: end, ..self.state };
        Ok(())
    }

    /// Syncs what has been pushed to disk, so that it survives a crash.
    pub fn commit(&mut self, complete: bool) -> Result<()> {
        self.files.iter().try_for_each(File::sync_data).writing(&self.folder)?;
        self.state = State { format: FORMAT, complete: complete || self.state.complete, ..self.state };
        atomic::write_json(&self.folder.join(STATE), &self.state)
    }
}
