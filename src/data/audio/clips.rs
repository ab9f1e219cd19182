//! The selected clips of a recipe as one list, whether they are loose files or rows of Parquet files.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use rayon::prelude::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Audio;
use super::clip::Encoded;
use super::shard::{Shard, count_rows, is_parquet};
use crate::data::selection::Selector;
use crate::data::{DataFile, Selection};
use crate::error::{Error, Result};
use crate::io::Store;

/// How many clips `lengths` decodes in one parallel batch.
const LENGTHS_BATCH: usize = 64;

pub struct Clips {
    store: Store,
    shards: Vec<Shard>,
    clips: Vec<Place>,
    /// The hash of each clip's bytes.
    hashes: Vec<String>,
    /// The row group that was read last.
    loaded: Mutex<Option<Loaded>>,
}

enum Place {
    File { name: String, path: PathBuf },
    Row(RowGroup, usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct RowGroup {
    shard: usize,
    index: usize,
}

struct Loaded {
    group: RowGroup,
    /// The selected clips that are not null, by row.
    clips: HashMap<usize, Bytes>,
}

/// A clip before it is selected. A loose one is downloaded only after that.
enum Candidate<'a> {
    Loose(&'a DataFile),
    Row(Place),
}

impl Clips {
    /// Downloads what `selection` needs of `files`, and hashes the clips in the Parquet files among them.
    pub fn open(store: &Store, files: &[DataFile], config: &Audio, selection: Selection) -> Result<Self> {
        let mut shards = Vec::new();
        let mut selector = Selector::new(selection);
        for file in files {
            if selector.is_done() {
                break;
            }
            if !is_parquet(file) {
                let hash = (!file.hash.is_empty()).then(|| file.hash.clone());
                selector.offer(hash, (file.hash.clone(), Candidate::Loose(file)));
                continue;
            }
            let shard = Shard::open(store, file, config)?;
            let mut is_empty = true;
            let _ = shard.scan(store, None, &mut |index, row, bytes| {
                is_empty = false;
                let hash = bytes.map(|bytes| hex::encode(Sha256::digest(bytes)));
                let place = Place::Row(RowGroup { shard: shards.len(), index }, row);
                selector.offer(hash.clone(), (hash.unwrap_or_default(), Candidate::Row(place)));
                if selector.is_done() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
            if is_empty {
                return Err(file.empty("clip"));
            }
            shards.push(shard);
        }
        if let missing @ 1.. = selector.missing_left_out() {
            store.monitor.warn(format!(
                "{missing} of the clips are null or missing, and `sample` draws from the rest"
            ));
        }
        let fetch = |candidate| match candidate {
            Candidate::Row(clip) => Ok(clip),
            Candidate::Loose(file) => {
                store.monitor.check_stop()?;
                Ok(Place::File { name: file.name.clone(), path: file.fetch(store)? })
            }
        };
        let (hashes, candidates): (Vec<_>, Vec<_>) = selector.finish().into_iter().unzip();
        let clips = candidates.into_iter().map(fetch).collect::<Result<_>>()?;
        Ok(Self { store: store.clone(), shards, clips, hashes, loaded: Mutex::new(None) })
    }

    /// What the clips depend on, known without a download. Individual files are already selected, so their hashes are
    /// enough. Clips in Parquet files also depend on the column and the selection.
    pub fn identity(files: &[DataFile], config: &Audio, selection: Selection) -> Value {
        let contents = Value::from_iter(files.iter().map(DataFile::identity));
        if !Self::any_in_parquet(files) {
            return contents;
        }
        json!({ "files": contents, "audio_column": config.audio_column, "selection": selection })
    }

    pub fn any_in_parquet(files: &[DataFile]) -> bool {
        files.iter().any(is_parquet)
    }

    /// The number of clips that `open` will find. While a Parquet file is not downloaded yet, it is the limit of
    /// `selection`, or `None` if that has no limit.
    pub fn count_before_download(files: &[DataFile], selection: Selection) -> Option<usize> {
        let count = |file: &DataFile| if is_parquet(file) { count_rows(&file.on_disk()?) } else { Some(1) };
        let total = files.iter().try_fold(0usize, |total, file| total.checked_add(count(file)?));
        [total, selection.count()].into_iter().flatten().min()
    }

    /// Never 0.
    pub fn len(&self) -> usize {
        self.clips.len()
    }

    /// Identifies the clip's contents.
    pub fn hash(&self, index: usize) -> &str {
        &self.hashes[index]
    }

    /// The clip's name in messages, such as `0000.parquet, row 17`.
    pub fn name(&self, index: usize) -> String {
        match &self.clips[index] {
            Place::File { name, .. } => name.clone(),
            Place::Row(group, row) => self.shards[group.shard].row_name(*row),
        }
    }

    /// The mono samples of each clip, at 16 kHz. Reading in ascending order loads each row group once. After a stop
    /// signal, every clip gives the stop error.
    pub fn read(&self, range: Range<usize>) -> Vec<Result<Vec<f32>>> {
        self.decode_each(range, |clip, name| clip.read(name))
    }

    /// For every clip, the number of samples that `read` gives, or its error.
    pub fn lengths(&self) -> Vec<Result<usize>> {
        let batch = |start: usize| start..self.len().min(start + LENGTHS_BATCH);
        let batches = (0..self.len()).step_by(LENGTHS_BATCH).map(batch);
        batches.flat_map(|batch| self.decode_each(batch, |clip, name| clip.length(name))).collect()
    }

    fn decode_each<T: Send>(
        &self,
        range: Range<usize>,
        decode: impl Fn(Encoded, &Path) -> Result<T> + Sync,
    ) -> Vec<Result<T>> {
        let encoded = Vec::from_iter(range.map(|index| (index, self.encoded(index))));
        let each = encoded.into_par_iter().map(|(index, clip)| {
            self.store.monitor.check_stop()?;
            decode(clip?, Path::new(&self.name(index)))
        });
        each.collect()
    }

    fn encoded(&self, index: usize) -> Result<Encoded<'_>> {
        self.store.monitor.check_stop()?;
        let (group, row) = match &self.clips[index] {
            Place::File { path, .. } => return Ok(Encoded::File(path)),
            Place::Row(group, row) => (*group, row),
        };
        let mut last = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        // Another row group is freed before this one is read.
        let same = last.take().filter(|loaded| loaded.group == group);
        let loaded = last.insert(same.map_or_else(|| self.load(group), Ok)?);
        loaded.clips.get(row).cloned().map(Encoded::Memory).ok_or_else(|| {
            Error::input(format!("{}: the clip is null", self.name(index)))
                .hint("fill it in, or remove the row")
        })
    }

    fn load(&self, group: RowGroup) -> Result<Loaded> {
        let in_group = |clip: &Place| match clip {
            Place::Row(other, row) if *other == group => Some(*row),
            _ => None,
        };
        let mut selected = self.clips.iter().filter_map(in_group).peekable();
        let mut clips = HashMap::new();
        let _ = self.shards[group.shard].scan(&self.store, Some(group.index), &mut |_, row, bytes| {
            if let (Some(_), Some(bytes)) = (selected.next_if_eq(&row), bytes) {
                clips.insert(row, Bytes::copy_from_slice(bytes));
            }
            if selected.peek().is_some() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(Loaded { group, clips })
    }
}
