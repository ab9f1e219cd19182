//! The stage in which the target encodes and transcribes clips.
//!
//! It writes one label file per clip, `000000.safetensors` and so on, and after each batch a receipt with their hashes.
//! A batch without a valid receipt is transcribed again.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::counts::SampleCounts;
use super::entry::Entry;
use super::labels::{Label, Transcript, Transcripts, guess_counts};
use super::request::Request;
use super::stage::Stage;
use crate::cost::{Cost, SampleShape};
use crate::data::audio::{self, Audio, Clips};
use crate::data::{Contents, DataFile, Dataset, LabelFile};
use crate::distributed::Ranks;
use crate::error::{Error, Kind, Result};
use crate::generate::{Engine, Generator, batch_state_bytes, state_budget};
use crate::io::atomic::{self, FolderLock};
use crate::io::{hash, text};
use crate::models::{AudioProcessor, AudioPrompt};
use crate::monitor::{Task, Unit};
use crate::random::Key;

const FORMAT: u32 = 1;
const BATCH_CLIPS: usize = 8;

pub struct Transcribe {
    request: Request,
    config: Audio,
    prompt: AudioPrompt,
    entry: Entry,
    clips: OnceCell<Clips>,
    /// For each clip, its prompt's length, or why the model cannot take it.
    lengths: OnceCell<Vec<Result<usize>>>,
}

#[derive(Serialize, Deserialize)]
struct Receipt {
    format: u32,
    /// For each clip, its label file's SHA-256, or `None` if it has none.
    sha256: Vec<Option<String>>,
    /// The clips that need a larger `seq_len`, with their prompt lengths. Any other clip without a file was unreadable.
    #[serde(default)]
    postponed: BTreeMap<usize, usize>,
}

/// Revision 1 truncated some MP3s. Its caches of other formats stay valid.
fn revision(request: &Request) -> u32 {
    if request.files.iter().any(|file| file.format().0 == "mp3") { 2 } else { 1 }
}

fn batches(clips: usize) -> impl Iterator<Item = Range<usize>> {
    (0..clips).step_by(BATCH_CLIPS).map(move |start| start..clips.min(start + BATCH_CLIPS))
}

impl Transcribe {
    pub fn new(config: &Audio, request: Request) -> Result<Self> {
        let blame = |error: Error| error.key("data.language");
        let language = audio::language(&config.language).map_err(blame)?;
        let prompt = request.target().audio_prompt(language.as_deref()).map_err(blame)?;
        let identity = json!([
            Clips::identity(&request.files, config, request.selection),
            request.target_identity(0.0),
            language,
            config.max_new_tokens,
            request.backend.arithmetic()
        ]);
        let entry = Entry::new(&request.store, "transcribe", revision(&request), identity);
        Ok(Self {
            request,
            config: config.clone(),
            prompt,
            entry,
            clips: OnceCell::new(),
            lengths: OnceCell::new(),
        })
    }

    fn clips(&self) -> Result<&Clips> {
        if let Some(clips) = self.clips.get() {
            return Ok(clips);
        }
        let Request { store, files, selection, .. } = &self.request;
        Clips::open(store, files, &self.config, *selection).map(|clips| self.clips.get_or_init(|| clips))
    }

    /// The first call decodes every clip.
    fn lengths(&self) -> Result<&[Result<usize>]> {
        let clips = self.clips()?;
        let target = self.request.target();
        let audio = target.require_audio()?;
        let measure = |(clip, samples): (usize, Result<usize>)| {
            let samples = samples?;
            target.check_clip(&self.prompt, samples).map_err(|error| error.within(clips.name(clip)))?;
            Ok(audio.prompt_length(&self.prompt, samples))
        };
        let lengths =
            self.lengths.get_or_init(|| clips.lengths().into_iter().enumerate().map(measure).collect());
        match lengths
            .iter()
            .filter_map(|length| length.as_ref().err())
            .find(|error| error.0.kind != Kind::Input)
        {
            Some(error) => Err(error.clone()),
            None => Ok(lengths),
        }
    }

    /// How many clips there are, if that is known before any download.
    fn count(&self) -> Option<usize> {
        let Request { files, selection, .. } = &self.request;
        self.clips.get().map(Clips::len).or_else(|| Clips::count_before_download(files, *selection))
    }

    /// How many clips are in batches that have yet to be transcribed.
    fn pending(&self) -> Option<usize> {
        let waiting = batches(self.count()?)
            .filter(|batch| self.receipt(batch).is_none_or(|receipt| !self.covers_seq_len(&receipt)));
        Some(waiting.map(|batch| batch.len()).sum())
    }

    fn label_path(&self, clip: usize) -> PathBuf {
        self.entry.folder.join(format!("{clip:06}.safetensors"))
    }

    fn receipt_path(&self, batch: &Range<usize>) -> PathBuf {
        self.entry.folder.join(format!("receipt-{:06}.json", batch.start))
    }

    fn receipt(&self, batch: &Range<usize>) -> Option<Receipt> {
        let receipt: Receipt = text::read_json(&self.receipt_path(batch)).ok()?;
        Some(receipt).filter(|receipt| receipt.format == FORMAT && receipt.sha256.len() == batch.len())
    }

    /// Whether every clip that the receipt postponed is still too long.
    fn covers_seq_len(&self, receipt: &Receipt) -> bool {
        receipt.postponed.values().all(|&length| length >= self.request.seq_len)
    }

    /// Whether a clip that could not be read when the receipt was written can be now.
    fn has_recovered(&self, batch: &Range<usize>, receipt: &Receipt) -> bool {
        let has_failed = |clip: &usize| {
            receipt.sha256[clip - batch.start].is_none() && !receipt.postponed.contains_key(clip)
        };
        let is_readable = |clip: usize| {
            let samples = self.clips().and_then(|clips| clips.read(clip..clip + 1).remove(0));
            samples.and_then(|samples| self.request.target().check_clip(&self.prompt, samples.len())).is_ok()
        };
        batch.clone().filter(has_failed).any(is_readable)
    }

    /// The batch's receipt, if its label files have the recorded hashes.
    fn verified_receipt(&self, batch: &Range<usize>) -> Option<Receipt> {
        let store = &self.request.store;
        let is_intact = |(clip, sha256): (usize, &Option<String>)| {
            sha256.is_none() || store.hash(&self.label_path(clip)).ok() == *sha256
        };
        let receipt = self.receipt(batch).filter(|receipt| batch.clone().zip(&receipt.sha256).all(is_intact));
        let path = self.receipt_path(batch);
        if receipt.is_none() && path.exists() {
            store
                .monitor
                .warn(format!("the cached batch of {} is damaged, and will be rebuilt", path.display()));
        }
        receipt
    }

    /// Transcribes the clips that have no file in an `earlier` receipt and whose prompts leave room for a label.
    fn transcribe(&self, batch: &Range<usize>, earlier: Option<Receipt>, worker: &Worker) -> Result<Receipt> {
        let Request { store, seq_len, .. } = &self.request;
        let sha256 = earlier.map_or_else(|| vec![None; batch.len()], |earlier| earlier.sha256);
        let mut receipt = Receipt { format: FORMAT, sha256, postponed: BTreeMap::new() };
        let mut clips = Vec::new();
        let mut prompts = Vec::new();
        for (clip, samples) in batch.clone().zip(self.clips()?.read(batch.clone())) {
            match self.lengths()?[clip] {
                _ if receipt.sha256[clip - batch.start].is_some() => {}
                Ok(length) if length >= *seq_len => _ = receipt.postponed.insert(clip, length),
                Ok(_) => {
                    clips.push(clip);
                    prompts.push(worker.processor.prompt(&self.prompt, &samples?, &*worker.engine.model)?);
                }
                Err(_) => {}
            }
        }
        let mut clips = clips.into_iter();
        let progress = |done| worker.task.advance(batch.start as u64 + done);
        let generator = Generator {
            state_budget: worker.gpu_budget,
            ..worker.engine.generator(self.config.max_new_tokens, Key::new(0), &store.monitor)
        };
        generator.answer_all(
            &Ranks::single(),
            &Dataset::new(prompts),
            0,
            &progress,
            |prompts, completions| {
                for ((prompt, completion), clip) in prompts.iter().zip(completions).zip(&mut clips) {
                    LabelFile::write(
                        &self.label_path(clip),
                        prompt,
                        &completion.ids,
                        self.request.target().dtype()?,
                    )?;
                    receipt.sha256[clip - batch.start] = Some(hash::of_file(&self.label_path(clip))?);
                }
                Ok(())
            },
        )?;
        atomic::write_json(&self.receipt_path(batch), &receipt)?;
        Ok(receipt)
    }

    /// On a GPU, this rank's budget for decoding state. The target must be loaded. Each rank stores its own, since
    /// it gets the same batches after a resume.
    fn gpu_budget(&self, is_resumed: bool) -> Result<Option<usize>> {
        let Request { backend, ranks, .. } = &self.request;
        if !backend.is_gpu() {
            return Ok(None);
        }
        let available = state_budget(backend, ranks.local_world_size);
        self.entry.fixed_budget(ranks.rank, available, is_resumed).map(Some)
    }

    fn is_too_many(&self, failed: usize, clips: usize) -> bool {
        failed as f64 > self.config.max_failed_fraction * clips as f64 + 1e-9 || failed == clips
    }

    /// Warns about each failed clip, and fails once there are more than `max_failed_fraction` allows.
    fn report_failures(&self, failed: &[usize]) -> Result<()> {
        let monitor = &self.request.store.monitor;
        let clips = self.clips()?;
        for (count, &clip) in (1..).zip(failed) {
            let why = match &self.lengths()?[clip] {
                Err(error) => error.to_string(),
                Ok(_) => format!("{} could not be read when the others were transcribed", clips.name(clip)),
            };
            monitor.warn(format!("{why}; the clip is skipped"));
            if self.is_too_many(count, clips.len()) {
                let allowed = self.config.max_failed_fraction;
                let message = format!(
                    "{count} of {} clips cannot be used, but `max_failed_fraction` is {allowed}",
                    clips.len()
                );
                return Err(Error::input(message)
                    .hint("fix or remove the clips named above, or raise `data.max_failed_fraction`"));
            }
        }
        if !failed.is_empty() {
            monitor.warn(format!(
                "{} of {} clips cannot be used, and are skipped",
                failed.len(),
                clips.len()
            ));
        }
        Ok(())
    }

    /// The target is loaded only if some clip has yet to be transcribed.
    pub fn run(&self, load: &dyn Fn() -> Result<Rc<Engine>>) -> Result<Transcripts> {
        let Request { store, backend, ranks, .. } = &self.request;
        let clips = self.clips()?;
        let lock =
            ranks.is_main().then(|| FolderLock::wait(&self.entry.folder, &store.monitor)).transpose()?;
        if lock.is_some() {
            atomic::sweep(&self.entry.folder);
        }
        ranks.barrier()?;
        let is_resumed = batches(clips.len()).any(|batch| self.receipt_path(&batch).exists());
        ranks.agree("cached stage", ranks.is_main() || FolderLock::is_held(&self.entry.folder))?;
        let mut worker = None;
        let receipt = |batch: &Range<usize>| match (self.verified_receipt(batch), &mut worker) {
            (Some(receipt), _) if self.covers_seq_len(&receipt) && !self.has_recovered(batch, &receipt) => {
                Ok(receipt)
            }
            (earlier, Some(worker)) => self.transcribe(batch, earlier, worker),
            (earlier, worker) => {
                let task = store.monitor.task(
                    "transcribing the clips",
                    Unit::Items,
                    batch.start as u64,
                    clips.len() as u64,
                );
                let processor = AudioProcessor::load(self.request.target(), backend)?;
                let engine = load()?;
                let gpu_budget = self.gpu_budget(is_resumed)?;
                self.transcribe(batch, earlier, worker.insert(Worker { processor, engine, gpu_budget, task }))
            }
        };
        let mut labels = Vec::new();
        let mut failed = Vec::new();
        ranks.share(&store.monitor, batches(clips.len()).map(Ok), receipt, |batch, receipt| {
            for (clip, sha256) in batch.zip(receipt.sha256) {
                let label = match (sha256, receipt.postponed.get(&clip)) {
                    (Some(sha256), _) => Label::File(DataFile::local(&self.label_path(clip), sha256)),
                    (None, Some(&length)) => Label::TooLong(length),
                    (None, None) => {
                        failed.push(clip);
                        continue;
                    }
                };
                labels.push(Transcript {
                    name: clips.name(clip),
                    contents: Contents::of_file(clips.hash(clip)),
                    label,
                });
            }
            Ok(())
        })?;
        drop(worker);
        self.report_failures(&failed)?;
        store.monitor.note(format!("the clips' labels are in {}", self.entry.folder.display()));
        Ok(Transcripts { labels, failed, max_new_tokens: Some(self.config.max_new_tokens) })
    }
}

struct Worker {
    processor: AudioProcessor,
    engine: Rc<Engine>,
    gpu_budget: Option<usize>,
    task: Task,
}

impl Stage for Transcribe {
    fn name(&self) -> &'static str {
        "transcribe"
    }

    fn detail(&self) -> String {
        let count = self.count().map_or("all".into(), |count| count.to_string());
        format!("{count} clips, up to {} new tokens", self.config.max_new_tokens)
    }

    fn key(&self) -> String {
        self.entry.key.clone()
    }

    fn folder(&self) -> Option<std::path::PathBuf> {
        Some(self.entry.folder.clone())
    }

    fn revision(&self) -> u32 {
        revision(&self.request)
    }

    fn is_cached(&self) -> Option<bool> {
        Some(self.pending() == Some(0))
    }

    fn forecast(&self, _: Option<SampleCounts>) -> Option<SampleCounts> {
        Some(guess_counts(&self.request, self.count()?))
    }

    fn cost(&self, _: Option<SampleCounts>, shape: SampleShape) -> Result<Cost> {
        let Some(clips) = self.pending().filter(|&clips| clips > 0) else { return Ok(Cost::default()) };
        let backend = &self.request.backend;
        let target = self.request.target();
        let decoder = target.cost(shape, backend)?;
        let encoder = target.encoder_cost(backend)?;
        let label_bytes = target.require_audio()?.output_shape().iter().product::<usize>()
            * target.dtype()?.size_in_bytes();
        let state = batch_state_bytes(
            backend,
            decoder.state_bytes,
            clips.min(BATCH_CLIPS) as f64,
            decoder.weight_bytes,
        );
        Ok(Cost {
            flops: clips as f64 * (1.2 * decoder.flops + encoder.flops),
            memory: decoder.weight_bytes + encoder.memory + state,
            disk: (clips * label_bytes) as f64,
        })
    }

    fn check(&self) -> Result<Option<usize>> {
        let seq_len = self.request.seq_len;
        let shortest = self.request.target().require_audio()?.prompt_length(&self.prompt, 1);
        if seq_len <= shortest {
            return Err(Error::input(format!(
                "even a short clip takes {shortest} tokens, so a `seq_len` of {seq_len} leaves no label"
            ))
            .hint(format!(
                "raise `seq_len`; {} is enough for clips of up to 30 s",
                (shortest + 100).next_power_of_two()
            ))
            .key("data.seq_len"));
        }
        let clips = self.clips()?.len();
        if self.pending() == Some(0) {
            return Ok(Some(clips));
        }
        let lengths = self.lengths()?;
        let failed = Vec::from_iter((0..clips).filter(|&clip| lengths[clip].is_err()));
        if self.is_too_many(failed.len(), clips) {
            self.report_failures(&failed)?;
        }
        let mut counts = SampleCounts { rows: clips - failed.len(), ..SampleCounts::default() };
        for &length in lengths.iter().flatten().filter(|&&length| length >= seq_len) {
            counts.skip_too_long(length, length + self.config.max_new_tokens);
        }
        if counts.too_long == counts.rows {
            self.request.report(&counts)?;
        }
        Ok(Some(counts.rows - counts.too_long))
    }
}
