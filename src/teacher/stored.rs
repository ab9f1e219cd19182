//! A teacher that reads hidden states from disk, and has only the target's head in memory.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::state_file::{LayerRows, StateFile};
use super::traits::{ReadAhead, Teacher};
use crate::data::{Batch, SampleId};
use crate::error::{Error, Result};
use crate::models::{Head, HiddenLayer, HiddenStates, StatesRequest};
use crate::monitor::Monitor;
use crate::ops::Backend;

/// The files of one source of samples.
pub struct StoredSource {
    /// The `source` in its samples' ids.
    pub source: u64,
    pub files: Vec<(LayerRows, StateFile)>,
}

pub struct StoredTeacher {
    pub head: Head,
    pub sources: Arc<[StoredSource]>,
    pub dtype: DType,
    pub backend: Backend,
    pub monitor: Monitor,
    /// Loads the target, for a batch or a layer that is not stored.
    pub load: Rc<dyn Fn() -> Result<Rc<dyn Teacher>>>,
    pub live: OnceCell<Rc<dyn Teacher>>,
}

/// A sample of a batch whose states are stored.
struct StoredSample<'a> {
    index: usize,
    /// Where its tokens start in the batch.
    start: usize,
    tokens: &'a [u32],
    labelled: &'a [bool],
    files: &'a [(LayerRows, StateFile)],
}

/// Every sample of a batch, or `None` if any of them is not stored.
fn find<'a>(sources: &'a [StoredSource], batch: &'a Batch) -> Option<Vec<StoredSample<'a>>> {
    let each = batch.samples().enumerate().map(|(number, span)| {
        let SampleId { source, index } = (*batch.ids.get(number)?)?;
        let files = &sources.iter().find(|stored| stored.source == source)?.files;
        let span = span.start as usize..span.end as usize;
        Some(StoredSample {
            index,
            start: span.start,
            tokens: &batch.tokens[span.clone()],
            labelled: &batch.labelled[span],
            files,
        })
    });
    each.collect()
}

impl StoredSample<'_> {
    fn read(&self, (rows, file): &(LayerRows, StateFile), row_bytes: usize) -> Option<Vec<u8>> {
        file.read(self.index, self.tokens, rows.positions(self.labelled).count() * row_bytes)
    }
}

impl StoredTeacher {
    fn width(&self) -> usize {
        self.head.weight().spec().shape[1]
    }

    fn row_bytes(&self) -> usize {
        self.width() * self.dtype.size_in_bytes()
    }

    fn live(&self) -> Result<&dyn Teacher> {
        if let Some(live) = self.live.get() {
            return Ok(&**live);
        }
        let live = (self.load)()?;
        Ok(&**self.live.get_or_init(|| live))
    }

    /// Calls `visit` with the index into `wanted` and the hidden state of each wanted token of the batch. Returns
    /// `None` unless all of them are stored.
    fn visit_rows(
        &self,
        samples: &[StoredSample],
        layer: HiddenLayer,
        wanted: &[u32],
        mut visit: impl FnMut(usize, &[u8]),
    ) -> Option<()> {
        let mut wanted = wanted.iter().enumerate().peekable();
        for sample in samples {
            let layer_file @ (rows, file) = sample.files.iter().find(|(rows, _)| rows.layer == layer)?;
            let Some(bytes) = sample.read(layer_file, self.row_bytes()) else {
                if self.live.get().is_none() {
                    self.monitor.warn(format!(
                        "the stored hidden states in {} are damaged, so the target runs instead; the next run stores them again",
                        file.folder.display()
                    ));
                }
                // If the samples have changed, all their layers are out of date.
                sample.files.iter().for_each(|(_, file)| StateFile::invalidate(&file.folder));
                return None;
            };
            for (position, row) in rows.positions(sample.labelled).zip(bytes.chunks(self.row_bytes())) {
                if let Some((index, _)) =
                    wanted.next_if(|(_, token)| **token as usize == sample.start + position)
                {
                    visit(index, row);
                }
            }
        }
        wanted.peek().is_none().then_some(())
    }

    /// The bytes of the final hidden states and of the features, in the live teacher's layout.
    fn read(&self, batch: &Batch, request: StatesRequest) -> Option<[Vec<u8>; 2]> {
        let samples = find(&self.sources, batch)?;
        let (row_bytes, count) = (self.row_bytes(), request.layers.len());
        let mut last = Vec::new();
        if request.last {
            self.visit_rows(&samples, HiddenLayer::Final, request.tokens, |_, row| last.extend(row))?;
        }
        let needed = batch.needed(request.tokens);
        let mut features = vec![0; batch.tokens.len() * count * row_bytes];
        for (column, &layer) in request.layers.iter().enumerate() {
            self.visit_rows(&samples, layer, &needed, |index, row| {
                let start = (needed[index] as usize * count + column) * row_bytes;
                features[start..start + row_bytes].copy_from_slice(row);
            })?;
        }
        Some([last, features])
    }

    fn to_tensor(&self, bytes: &[u8], layers: usize) -> Result<Tensor> {
        let shape = [bytes.len() / self.row_bytes() / layers, layers * self.width()];
        let stored = Tensor::from_raw_buffer(bytes, self.dtype, &shape, &Device::Cpu)?;
        Ok(self.backend.send(stored.to_dtype(self.backend.dtype())?)?)
    }
}

impl Teacher for StoredTeacher {
    fn head(&self) -> &Head {
        &self.head
    }

    fn hidden_states(&self, batch: &Batch, request: StatesRequest) -> Result<HiddenStates> {
        let Some([last, features]) = self.read(batch, request) else {
            return self.live()?.hidden_states(batch, request);
        };
        let layers = request.layers.len();
        Ok(HiddenStates {
            last: request.last.then(|| self.to_tensor(&last, 1)).transpose()?,
            features: (layers > 0).then(|| self.to_tensor(&features, layers)).transpose()?,
        })
    }

    /// Reading the rows brings them into the OS page cache. They are not kept in memory here.
    fn read_ahead(&self) -> Option<Arc<ReadAhead>> {
        let (sources, row_bytes) = (self.sources.clone(), self.row_bytes());
        Some(Arc::new(move |batch: &Batch| {
            for sample in find(&sources, batch).unwrap_or_default() {
                sample.files.iter().for_each(|file| _ = sample.read(file, row_bytes));
            }
        }))
    }

    fn explain_overflow(&self, batch: &Batch) -> Error {
        self.live().map_or_else(|error| error, |live| live.explain_overflow(batch))
    }
}
