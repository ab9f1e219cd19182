//! The stage that stores the target's hidden states, with an entry for each layer of each source.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use super::counts::SampleCounts;
use super::entry::Entry;
use crate::data::{Batch, ContentKey, Dataset, Sample};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::io::Store;
use crate::io::atomic::{self, FolderLock};
use crate::models::{BaseModel, CausalLm, Decoder, HiddenLayer, StatesRequest, is_finite};
use crate::monitor::Unit;
use crate::ops::Backend;
use crate::teacher::{LayerRows, StateFile, StateWriter, StoredSource};

const REVISION: u32 = 1;
/// Samples are added to a forward pass until it has this many tokens.
const PASS_TOKENS: usize = 1024;
const COMMIT_EVERY: Duration = Duration::from_secs(2);

/// Which of the target's hidden states a run stores. It is the same for every data source.
pub struct StatesSpec {
    pub target: Arc<BaseModel>,
    pub layers: Vec<LayerRows>,
    pub dtype: DType,
    /// Whether failing to write them is an error. If not, the run continues with the live target.
    pub is_required: bool,
    pub backend: Backend,
    pub ranks: Ranks,
    pub store: Store,
}

impl StatesSpec {
    /// The size of one layer's hidden state for one token.
    pub fn row_bytes(&self) -> usize {
        self.target.decoder.hidden_size * self.dtype.size_in_bytes()
    }

    pub fn hidden_layers(&self) -> Vec<HiddenLayer> {
        self.layers.iter().map(|rows| rows.layer).collect()
    }

    /// How many of the target's layers must run.
    pub fn depth(&self) -> usize {
        HiddenLayer::depth(&self.hidden_layers(), self.target.decoder.layers.len())
    }

    /// Whether the hidden states can be stored while the target generates its answers. That requires them to be
    /// bit-identical to those of a forward pass over the whole sample.
    pub fn records_answers(&self) -> bool {
        !self.backend.is_gpu() && self.ranks.world_size == 1
    }

    /// The bytes to store for each layer of one sample. `states` is `[tokens, layers × hidden_size]`.
    fn encode(&self, labelled: &[bool], states: &Tensor) -> Result<Vec<Vec<u8>>> {
        let states = states.to_device(&Device::Cpu)?.to_dtype(self.dtype)?;
        let mut bytes = Vec::with_capacity(states.elem_count() * self.dtype.size_in_bytes());
        match self.dtype {
            DType::BF16 => {
                bytes.extend(bytemuck::cast_slice::<half::bf16, u8>(&states.flatten_all()?.to_vec1()?))
            }
            _ => bytes.extend(bytemuck::cast_slice::<f32, u8>(&states.flatten_all()?.to_vec1()?)),
        }
        let rows = Vec::from_iter(bytes.chunks(self.row_bytes()));
        let each = self.layers.iter().enumerate().map(|(column, layer)| {
            let kept = layer.positions(labelled).map(|position| rows[position * self.layers.len() + column]);
            Vec::from_iter(kept).concat()
        });
        Ok(each.collect())
    }
}

/// The stored states of one source.
pub struct States {
    pub spec: Rc<StatesSpec>,
    /// The `source` in its samples' ids.
    pub source: u64,
    /// One for each of the spec's layers.
    entries: Vec<Entry>,
    /// Set once the run decides to store them, and cleared if writing fails.
    pub is_on: Cell<bool>,
    /// The folders that this process has written to.
    written: RefCell<Vec<PathBuf>>,
}

impl States {
    /// The prefix of their folder names.
    pub const STAGE: &str = "states";

    /// `samples` identifies the samples whose states are stored.
    pub fn new(spec: Rc<StatesSpec>, samples: &Value) -> Self {
        let entries = spec.layers.iter().map(|rows| {
            let identity = json!({
                "samples": samples,
                "target": [spec.target.output_identity(), spec.target.revision()],
                "arithmetic": spec.backend.arithmetic(),
                "layer": if let HiddenLayer::After(layer) = rows.layer { json!(layer) } else { json!("final") },
                "all_tokens": rows.all_tokens,
                "dtype": spec.dtype.as_str(),
            });
            Entry::new(&spec.store, Self::STAGE, REVISION, identity)
        });
        let source = ContentKey::of_bytes(samples.to_string()).0;
        Self {
            entries: entries.collect(),
            spec,
            source,
            is_on: Cell::new(false),
            written: RefCell::default(),
        }
    }

    pub fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.entries.iter().map(|entry| entry.folder.clone())
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.key.as_str())
    }

    pub fn is_cached(&self) -> bool {
        self.folders().all(|folder| StateFile::is_complete(&folder))
    }

    /// Their total size for samples with these counts, and how much of it has yet to be written.
    pub fn bytes(&self, counts: SampleCounts) -> [u64; 2] {
        let mut total = 0;
        let mut missing = 0;
        for (rows, folder) in self.spec.layers.iter().zip(self.folders()) {
            let count = if rows.all_tokens { counts.tokens - counts.samples } else { counts.labels };
            let written = StateFile::bytes(&folder);
            let expected = (count as u64).saturating_mul(self.spec.row_bytes() as u64);
            let size = if StateFile::is_complete(&folder) { written } else { expected.max(written) };
            total += size;
            missing += size - written;
        }
        [total, missing]
    }

    /// Disables storing, and removes what this process wrote.
    pub fn give_up(&self) {
        self.is_on.set(false);
        self.written.take().iter().for_each(|folder| StateFile::remove(folder));
    }

    /// Marks them as out of date, for when the samples are regenerated and may differ.
    pub(super) fn invalidate(&self) {
        self.folders().for_each(|folder| StateFile::invalidate(&folder));
    }

    /// A writer that starts at the first sample that some layer lacks. `None` if storing is disabled or complete.
    pub(super) fn recorder(&self) -> Result<Option<Recorder<'_>>> {
        if !self.is_on.get() || self.is_cached() {
            return Ok(None);
        }
        let mut recorder =
            Recorder { states: self, writers: Vec::new(), locks: Vec::new(), committed: Instant::now() };
        recorder.attempt(|recorder| {
            // A fixed lock order avoids a deadlock between runs that share some layers.
            let mut folders = Vec::from_iter(self.folders());
            folders.sort();
            for folder in folders {
                recorder.locks.push(FolderLock::wait(&folder, &self.spec.store.monitor)?);
                atomic::sweep(&folder);
            }
            self.written.borrow_mut().extend(self.folders().filter(|folder| !StateFile::is_complete(folder)));
            recorder.writers =
                self.folders().map(|folder| StateWriter::resume(&folder)).collect::<Result<_>>()?;
            Ok(())
        })?;
        Ok(Some(recorder))
    }

    /// Computes the missing states and opens the files. `None` if storing is disabled. Every rank must call it.
    pub fn run(&self, samples: &Dataset) -> Result<Option<StoredSource>> {
        let ranks = &self.spec.ranks;
        let mut recorder = if ranks.is_main() { self.recorder() } else { Ok(None) };
        ranks.all_gather_results(recorder.as_ref().map(drop).map_err(Error::clone))?;
        self.fill(samples, recorder.as_mut().ok().and_then(Option::as_mut))?;
        drop(recorder);
        self.is_on.set(ranks.broadcast(self.is_on.get())?);
        if !self.is_on.get() {
            return Ok(None);
        }
        let files = self.spec.layers.iter().zip(self.folders()).map(|(rows, folder)| {
            atomic::refresh(&folder);
            Ok((*rows, StateFile::open(&folder)?))
        });
        Ok(Some(StoredSource { source: self.source, files: files.collect::<Result<_>>()? }))
    }

    /// A forward pass's samples depend only on its first index, so a resumed stage forms the same batches.
    fn fill(&self, samples: &Dataset, mut recorder: Option<&mut Recorder>) -> Result<()> {
        let StatesSpec { target, backend, ranks, store, .. } = &*self.spec;
        let mut worker = None;
        while let Some(mut next) = ranks.broadcast(
            recorder.as_ref().and_then(|recorder| recorder.next()).filter(|&next| next < samples.len()),
        )? {
            let (decoder, task) = match &mut worker {
                Some(worker) => worker,
                None => worker.insert((
                    target.load_first(self.spec.depth(), backend)?,
                    store.monitor.task(
                        "storing the target's hidden states",
                        Unit::Items,
                        next as u64,
                        samples.len() as u64,
                    ),
                )),
            };
            let passes = std::iter::from_fn(|| {
                if next >= samples.len() {
                    return None;
                }
                let first = next;
                Some(read_pass(samples, first).map(|pass| {
                    next += pass.len();
                    (first, pass)
                }))
            });
            let compute = |(_, pass): &(usize, Vec<Sample>)| self.compute(decoder, pass);
            ranks.share(
                &store.monitor,
                passes.take(ranks.world_size),
                compute,
                |(first, pass), encoded| {
                    let Some(recorder) = &mut recorder else { return Ok(()) };
                    for ((index, sample), layers) in (first..).zip(&pass).zip(encoded) {
                        recorder.write(index, sample, &layers)?;
                    }
                    task.advance((first + pass.len()) as u64);
                    if recorder.committed.elapsed() > COMMIT_EVERY { recorder.commit(false) } else { Ok(()) }
                },
            )?;
        }
        ranks.all_gather_results(recorder.map_or(Ok(()), |recorder| recorder.commit(true))).map(drop)
    }

    /// For each sample, the bytes of each layer.
    fn compute(&self, decoder: &Decoder, samples: &[Sample]) -> Result<Vec<Vec<Vec<u8>>>> {
        let batch = Batch::from_iter(samples.iter().cloned());
        let before_labels = (1..batch.tokens.len()).filter(|&at| batch.labelled[at]).map(|at| at as u32 - 1);
        let layers = &self.spec.hidden_layers();
        let request = StatesRequest { tokens: &Vec::from_iter(before_labels), last: false, layers };
        let states = decoder.hidden_states(&batch, request)?.features.expect("some layer is stored");
        if !is_finite(&decoder.backend, &states)? {
            return Err(decoder.explain_overflow(&batch).within("the target"));
        }
        // Copy to the host once: copying each sample's view would transfer the whole batch every time.
        let states = states.to_device(&Device::Cpu)?;
        let each = batch.samples().zip(samples).map(|(span, sample)| {
            self.spec.encode(&sample.labelled, &states.narrow(0, span.start as usize, span.len())?)
        });
        each.collect()
    }
}

fn read_pass(samples: &Dataset, first: usize) -> Result<Vec<Sample>> {
    let (mut pass, mut tokens) = (Vec::new(), 0);
    while tokens < PASS_TOKENS && first + pass.len() < samples.len() {
        let sample = samples.get(first + pass.len())?;
        tokens += sample.tokens.len();
        pass.push(sample);
    }
    Ok(pass)
}

pub(super) struct Recorder<'a> {
    states: &'a States,
    /// Empty once storing has been given up.
    writers: Vec<StateWriter>,
    locks: Vec<FolderLock>,
    committed: Instant,
}

impl Recorder<'_> {
    /// The first sample that some layer lacks.
    fn next(&self) -> Option<usize> {
        self.writers.iter().map(StateWriter::samples).min()
    }

    /// Runs `work`, which writes. If that fails and the states are optional, they are removed, since a full disk's
    /// space is needed for checkpoints.
    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let StatesSpec { is_required, store, .. } = &*self.states.spec;
        match work(self) {
            Err(error) if error.is_stop() => Err(error),
            Err(error) if *is_required => {
                Err(error.also("or set `target.states = \"live\"`, which stores no hidden states"))
            }
            Err(error) => {
                store.monitor.warn(format!(
                    "{error}; the target's hidden states are not stored, so it runs in every step"
                ));
                self.writers.clear();
                self.states.give_up();
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    fn write(&mut self, index: usize, sample: &Sample, layers: &[Vec<u8>]) -> Result<()> {
        self.attempt(|recorder| {
            let mut lacking =
                recorder.writers.iter_mut().zip(layers).filter(|(writer, _)| writer.samples() == index);
            lacking.try_for_each(|(writer, rows)| writer.push(&sample.tokens, rows))
        })
    }

    /// Stores a sample's `states` from the generator, in each layer for which it is the next sample.
    pub fn push(&mut self, index: usize, sample: &Sample, states: &Tensor) -> Result<()> {
        self.write(index, sample, &self.states.spec.encode(&sample.labelled, states)?)
    }

    pub fn commit(&mut self, complete: bool) -> Result<()> {
        self.committed = Instant::now();
        self.attempt(|recorder| recorder.writers.iter_mut().try_for_each(|writer| writer.commit(complete)))
    }
}
