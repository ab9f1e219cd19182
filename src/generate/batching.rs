//! Generating for a whole dataset: how many sequences are decoded together, and which rank gets which prompts.
//!
//! Prompts are read a window at a time. Within a window, batching is continuous: a prompt joins as soon as another
//! ends.

use std::collections::BTreeMap;

use super::engine::{Generator, Requests};
use super::sequence::Completion;
use crate::data::{Dataset, Sample};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::io::machine;
use crate::ops::Backend;

/// A window holds at most this many batches of prompts, and about this many bytes.
const WINDOW_BATCHES: usize = 8;
const WINDOW_BYTES: usize = 192 << 20;

/// More sequences than this gain no speed.
fn max_useful_batch(backend: &Backend) -> usize {
    if backend.is_gpu() { 256 } else { 64 }
}

/// The budget for decoding state on a CPU, given the host's `free` memory.
fn host_budget(free: Option<u64>) -> u64 {
    machine::total_memory().zip(free).map_or(1 << 30, |(total, free)| (total / 4).min(free / 2))
}

/// The budget on a GPU: three quarters of its free memory, rounded down to sixteenths of its total. A GPU's results
/// depend on the batch size, so small changes in free memory must not change that.
fn gpu_budget(total: u64, free: u64) -> u64 {
    let unit = total / 16;
    (free / 4 * 3 / unit * unit).max(free.min(unit) / 2)
}

/// The most bytes of decoding state (the KV cache) that a batch may use now, with `local_ranks` sharing the host.
pub fn state_budget(backend: &Backend, local_ranks: usize) -> usize {
    let bytes = match backend.device_memory() {
        Some(memory) => gpu_budget(memory.total_bytes, memory.free_bytes),
        None => host_budget(machine::available_memory().map(|bytes| bytes / local_ranks as u64)),
    };
    bytes as usize
}

/// Sampling with a draft keeps the draft's and the target's distribution for each proposal. Returns the largest
/// batch size that this allows, and the bytes of its distributions.
pub fn sampling_limit(backend: &Backend, vocab: usize, draft_tokens: usize) -> (usize, usize) {
    let one = (2 * draft_tokens + 1) * vocab * size_of::<f32>();
    let budget = if backend.is_gpu() { 1 << 30 } else { 64 << 20 };
    let prompts = (budget / one).clamp(1, max_useful_batch(backend));
    (prompts, prompts * one)
}

/// The estimated bytes of one batch's decoding state, where each of `sequences` needs `one` bytes in f32, and the
/// weights share the memory.
pub fn batch_state_bytes(backend: &Backend, one: f64, sequences: f64, weight_bytes: f64) -> f64 {
    let left = |total: u64| total.saturating_sub(weight_bytes as u64);
    let budget = match backend.device_info() {
        Ok(Some(device)) => gpu_budget(device.memory_bytes, left(device.memory_bytes)),
        _ => host_budget(machine::total_memory().map(left)),
    };
    let one = one * backend.dtype().size_in_bytes() as f64 / 4.0;
    (sequences.min(max_useful_batch(backend) as f64) * one).min(budget as f64).max(one)
}

/// Prompts that follow each other in the dataset.
struct Window {
    first: usize,
    prompts: Vec<Sample>,
    answered: Vec<Sample>,
}

impl Generator<'_> {
    fn max_sequences(&self) -> usize {
        let backend = &self.target.head().backend;
        let most = match self.draft.filter(|_| self.temperature > 0.0) {
            Some((_, count)) => sampling_limit(backend, self.target.vocab_size(), count).0,
            None => max_useful_batch(backend),
        };
        most.min(self.max_batch_size)
    }

    /// How many of these prompts fit in `budget` together.
    pub(super) fn batch_size(&self, prompts: &[Sample], budget: usize) -> usize {
        let draft = self.draft.and_then(|(draft, _)| draft.causal_lm());
        let read =
            self.draft.map_or(self.kept_layers.len(), |(draft, _)| draft.drafting().target_layers.len());
        let kept_width = read * self.target.head().weight().spec().shape[1];
        let in_f32 = |length: usize| {
            let of_draft = draft.as_ref().map_or(0, |draft| draft.state_bytes(length));
            self.target.state_bytes(length) + of_draft + length * kept_width * size_of::<f32>()
        };
        // What grows with the length has the activations' type, and a recurrent state is always f32.
        let backend = &self.target.head().backend;
        let divisor = if backend.is_gpu() && backend.bf16 { 2 } else { 1 };
        let bytes = |prompt: &Sample| in_f32(0) + (in_f32(self.capacity_of(prompt)) - in_f32(0)) / divisor;
        let sizes = Vec::from_iter(prompts.iter().map(bytes));
        // If prompts have to wait for a batch index, each index needs room for the longest.
        let fit = match sizes.iter().sum::<usize>() <= budget && prompts.len() <= self.max_sequences() {
            true => prompts.len(),
            false => (budget / sizes.into_iter().max().unwrap_or(1).max(1)).min(prompts.len()),
        };
        fit.clamp(1, self.max_sequences())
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
            if self.known_answers.is_some() {
                window.answered.push(sample.clone());
            }
            window.prompts.push(sample.into_prompt());
        }
        Ok(window)
    }

    /// Generates for the prompts of `samples` from index `first` on, split among the ranks, and passes the results
    /// to `take` in order, a few at a time. Resuming after any such call gives the same answers as an uninterrupted
    /// run.
    pub fn answer_all(
        &self,
        ranks: &Ranks,
        samples: &Dataset,
        mut first: usize,
        progress: &dyn Fn(u64),
        mut take: impl FnMut(Vec<Sample>, Vec<Completion>) -> Result<()>,
    ) -> Result<()> {
        let backend = &self.target.head().backend;
        let budget = self.state_budget.unwrap_or_else(|| state_budget(backend, ranks.local_world_size));
        let most = (WINDOW_BATCHES * self.max_sequences()).min(samples.len().div_ceil(ranks.world_size));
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
        // On a CPU no answer depends on its batch, so each can be passed on before its window ends.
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
        let mut out_of_order = BTreeMap::new();
        let mut ready = Vec::new();
        let mut next = 0;
        let outcome = self.run(requests, progress, &mut |index, completion| {
            out_of_order.insert(index, completion);
            while let Some(completion) = out_of_order.remove(&next) {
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

#[cfg(test)]
#[test]
fn a_gpu_gives_most_of_its_free_memory_in_coarse_steps() {
    let of_80_gb = |free_gb: u64| gpu_budget(80_000_000_000, free_gb * 1_000_000_000) as f64 / 1e9;
    assert_eq!([63, 61, 20, 4].map(of_80_gb), [45.0, 45.0, 15.0, 2.0]);
}
