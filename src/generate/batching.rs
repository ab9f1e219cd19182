//! Answering a whole dataset: how many sequences are decoded together, and which rank answers which prompts.
//!
//! Prompts are read a window at a time. Inside one, a prompt joins the batch as soon as another has ended.

use std::collections::BTreeMap;

use super::engine::{Generator, Requests};
use super::sequence::Completion;
use crate::data::{Dataset, Sample};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::io::machine;
use crate::ops::Backend;

/// A window holds so many batches' worth of prompts, and about so many bytes of them.
const WINDOW_BATCHES: usize = 8;
const WINDOW_BYTES: usize = 192 << 20;

/// More sequences than this gain no speed.
fn largest_batch(backend: &Backend) -> usize {
    if backend.is_gpu() { 256 } else { 64 }
}

/// The most decoding state that a batch may fill, counted in f32, where so much of the host's memory is `free`. A GPU's
/// sums depend on the batch, so there it follows from the card alone.
fn state_budget(backend: &Backend, free: Option<u64>) -> usize {
    let budget = match backend.device_info() {
        Ok(Some(device)) => Some(device.memory_bytes / 8),
        _ => machine::total_memory().zip(free).map(|(total, free)| (total / 4).min(free / 2)),
    };
    budget.map_or(1 << 30, |bytes| bytes as usize)
}

/// Sampling with a draft holds a distribution for each proposal and for each verdict on one. This gives how many
/// prompts are then decoded together at most, and the bytes of their distributions.
pub fn sampling_limit(backend: &Backend, vocab: usize, draft_tokens: usize) -> (usize, usize) {
    let one = (2 * draft_tokens + 1) * vocab * size_of::<f32>();
    let budget = if backend.is_gpu() { 1 << 30 } else { 64 << 20 };
    let prompts = (budget / one).clamp(1, largest_batch(backend));
    (prompts, prompts * one)
}

/// The decoding state of one batch, out of so many sequences that each have `one` f32 bytes of it, beside the weights.
pub fn batch_state_bytes(backend: &Backend, one: f64, sequences: f64, weight_bytes: f64) -> f64 {
    let free = machine::total_memory().map(|total| total.saturating_sub(weight_bytes as u64));
    let share = if backend.is_gpu() && backend.bf16 { 0.5 } else { 1.0 };
    let all = sequences.min(largest_batch(backend) as f64) * one;
    all.min(state_budget(backend, free) as f64).max(one) * share
}

/// Prompts that follow each other in the dataset.
struct Window {
    first: usize,
    prompts: Vec<Sample>,
    answered: Vec<Sample>,
}

impl Generator<'_> {
    fn most_sequences(&self) -> usize {
        let backend = &self.target.head().backend;
        let most = match self.draft.filter(|_| self.temperature > 0.0) {
            Some((_, count)) => sampling_limit(backend, self.target.vocab_size(), count).0,
            None => largest_batch(backend),
        };
        most.min(self.max_batch_size)
    }

    /// How many of these prompts fit in `budget` together.
    fn batch_size(&self, prompts: &[Sample], budget: usize) -> usize {
        let draft = self.draft.and_then(|(draft, _)| draft.causal_lm());
        let read =
            self.draft.map_or(self.kept_layers.len(), |(draft, _)| draft.drafting().target_layers.len());
        let kept_width = read * self.target.head().weight().spec().shape[1];
        let sizes = Vec::from_iter(prompts.iter().map(|prompt| {
            let length = self.capacity_of(prompt);
            let of_draft = draft.as_ref().map_or(0, |draft| draft.state_bytes(length));
            self.target.state_bytes(length) + of_draft + length * kept_width * size_of::<f32>()
        }));
        // Where prompts take each other's places, each place has room for the longest.
        let fit = match sizes.iter().sum::<usize>() <= budget && prompts.len() <= self.most_sequences() {
            true => prompts.len(),
            false => (budget / sizes.into_iter().max().unwrap_or(1).max(1)).min(prompts.len()),
        };
        fit.clamp(1, self.most_sequences())
    }

    fn read_window(&self, samples: &Dataset, first: usize, most: usize) -> Result<Window> {
        let mut window = Window { first, prompts: Vec::new(), answered: Vec::new() };
        let mut bytes = 0;
        for index in first..samples.len().min(first + most) {
            if bytes >= WINDOW_BYTES {
                break;
            }
            let sample = samples.get(index)?;
            bytes += sample.memory();
            window.answered.extend(self.known_answers.map(|_| sample.clone()));
            window.prompts.push(sample.into_prompt());
        }
        Ok(window)
    }

    /// Answers the prompts of `samples` from number `first` on, shared among the ranks, and gives them to `take` in
    /// order, some at a time. A stage that resumes after any of those gets the answers that an unbroken one does.
    pub fn answer_all(
        &self,
        ranks: &Ranks,
        samples: &Dataset,
        mut first: usize,
        progress: &dyn Fn(u64),
        mut take: impl FnMut(Vec<Sample>, Vec<Completion>) -> Result<()>,
    ) -> Result<()> {
        let backend = &self.target.head().backend;
        let free = machine::available_memory().map(|bytes| bytes / ranks.local_world_size as u64);
        let budget = state_budget(backend, free);
        let most = (WINDOW_BATCHES * self.most_sequences()).min(samples.len().div_ceil(ranks.world_size));
        let mut windows = std::iter::from_fn(|| {
            let window = (first < samples.len()).then(|| self.read_window(samples, first, most))?;
            Some(window.inspect(|window| first += window.prompts.len()))
        });
        let answer = |window: &Window, take: &mut dyn FnMut(Vec<Completion>) -> Result<()>| {
            let Window { first, prompts, answered } = window;
            let requests =
                Requests { prompts, answered, first: *first, batch_size: self.batch_size(prompts, budget) };
            let all_ranks = |done: f64| samples.len().min(first + (done * ranks.world_size as f64) as usize);
            self.in_order(requests, &|done| progress(all_ranks(done) as u64), take)
        };
        // No answer depends on its batch here, so each can be taken before its window has ended.
        if ranks.world_size == 1 && !backend.is_gpu() {
            return windows.try_for_each(|window| {
                let window = window?;
                let mut prompts = window.prompts.iter().cloned();
                answer(&window, &mut |some| take(prompts.by_ref().take(some.len()).collect(), some))
            });
        }
        let whole = |window: &Window| {
            let mut all = Vec::new();
            answer(window, &mut |some| {
                all.extend(some);
                Ok(())
            })?;
            Ok(all)
        };
        ranks.share(self.monitor, windows, whole, |window, all| take(window.prompts, all))
    }

    /// Gives `take` the completions in the prompts' order, about half a batch at a time.
    fn in_order(
        &self,
        requests: Requests,
        progress: &dyn Fn(f64),
        take: &mut dyn FnMut(Vec<Completion>) -> Result<()>,
    ) -> Result<()> {
        let (mut early, mut ready, mut next) = (BTreeMap::new(), Vec::new(), 0);
        let outcome = self.run(requests, progress, &mut |index, completion| {
            early.insert(index, completion);
            while let Some(completion) = early.remove(&next) {
                ready.push(completion);
                next += 1;
            }
            if ready.len() > requests.batch_size / 2 { take(std::mem::take(&mut ready)) } else { Ok(()) }
        });
        // What was answered before a stop is kept too.
        if !ready.is_empty() {
            take(ready)?;
        }
        outcome
    }
}
