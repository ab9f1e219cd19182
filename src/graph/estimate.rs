//! The costs of a run, from its sizes and this machine's matrix product.
//!
//! Time is counted in FLOPs of a product, with other work converted at rates that were fitted to the
//! shipped recipes. Memory is the largest of the run's phases.

use std::sync::LazyLock;

use indicatif::DecimalBytes;
use serde::Serialize;

use super::models::TARGET;
use super::wiring::Phase;
use super::{Graph, Input};
use crate::decode::batch_cache_bytes;
use crate::error::{Error, Result};
use crate::model::{Dimensions, Plan, Repository, chunk_rows};
use crate::ops::{self, ParamSpec, Role};
use crate::stages::Counts;
use crate::types::Flow;

/// The program; and a tokenizer, for each of its tokens.
const BASE_BYTES: f64 = 32e6;
const TOKEN_BYTES: f64 = 1200.0;
/// What the allocator keeps beyond the activations that are alive.
const SLACK: f64 = 1.3;
/// The share of a pure product's rate that the products of a pass reach.
const EFFICIENCY: f64 = 0.8;
/// The time of an activation in one direction, of a logit, and of a weight's byte that one row alone reads.
const ACTIVATION_FLOPS: f64 = 60.0;
const LOGIT_FLOPS: f64 = 100.0;
const BYTE_FLOPS: f64 = 6.0;
const START_SECONDS: f64 = 0.4;
/// Of writing, syncing and hashing checkpoints and the export.
const BYTES_PER_SECOND: f64 = 3e8;
/// What is assumed of samples that have not been read, as far as `seq_len` allows.
const GUESSED_TOKENS: usize = 512;
const GUESSED_PROMPT: usize = 80;
/// A run is refused if its estimate exceeds the machine's memory by this factor.
const CLEARLY: f64 = 1.25;

static MATMUL_RATE: LazyLock<f64> = LazyLock::new(ops::matmul_rate);

#[derive(Debug, Clone, Serialize)]
pub struct Estimate {
    /// Unknown for `epochs` until the data has been read.
    pub steps: Option<u64>,
    pub memory_bytes: u64,
    pub disk_bytes: Option<u64>,
    /// Unknown on a GPU too.
    pub seconds: Option<f64>,
    /// The part of `seconds` in stages that are not cached yet, and the stages' key.
    #[serde(skip)]
    pub stages: (f64, String),
    /// Whether the samples' lengths are known from a cached stage, rather than guessed.
    pub data_known: bool,
}

fn count(specs: &[ParamSpec], role: Option<Role>) -> f64 {
    specs
        .iter()
        .filter(|spec| role.is_none_or(|role| spec.role == role))
        .map(|spec| spec.count() as f64)
        .sum()
}

/// A forward pass over `rows` of a sample of `tokens`, with logits for `outputs` of them.
fn forward_flops(active: f64, size: Dimensions, tokens: f64, [rows, outputs]: [f64; 2]) -> f64 {
    let layers = size.layers as f64
        * (size.width as f64 * tokens + size.saved_per_layer as f64 * ACTIVATION_FLOPS / 2.0);
    2.0 * rows * (active + layers) + outputs * size.vocab as f64 * (2.0 * size.width as f64 + LOGIT_FLOPS)
}

/// A run's sizes. Those of the target are zero without one.
#[derive(Default)]
struct Sizes {
    /// Of a mean sample.
    tokens: f64,
    labels: f64,
    longest: f64,
    model_bytes: f64,
    model_flops: f64,
    /// The trained parameters, and the floats of state that come with them.
    trained: f64,
    state: f64,
    target_bytes: f64,
    target_flops: f64,
    /// 1 if a step runs the target.
    in_step: f64,
    /// Prompts or clips that the target has yet to answer.
    unanswered: f64,
}

impl Graph {
    fn guess(&self) -> Counts {
        let (kind, seq_len) = (&self.recipe.data.kind, self.models.seq_len(&self.recipe));
        let (tokens, labels) = match kind.max_new_tokens() {
            _ if kind.windows().is_some() => (seq_len + 1, seq_len),
            Some(answer) => (seq_len.min(answer.saturating_add(GUESSED_PROMPT)), answer.min(seq_len)),
            None => (seq_len.min(GUESSED_TOKENS), seq_len.min(GUESSED_TOKENS) / 2),
        };
        Counts { samples: 1, tokens, labels, longest: tokens, ..Counts::default() }
    }

    fn dimensions(&self) -> Dimensions {
        let size = self.models.plan.blueprint.dimensions();
        Dimensions { vocab: self.models.plan.vocabulary_size.unwrap_or(size.vocab), ..size }
    }

    /// Of a frozen weight in memory.
    fn frozen_bytes(&self, repository: &Repository) -> Result<f64> {
        Ok(if self.backend.is_gpu() { self.backend.dtype() } else { repository.dtype()? }.size_in_bytes()
            as f64)
    }

    fn sizes(&self, shape: Counts) -> Result<Sizes> {
        let Plan { blueprint, trained, .. } = &self.models.plan;
        let [tokens, labels] =
            [shape.tokens, shape.labels].map(|total| total as f64 / shape.samples.max(1) as f64);
        let (trained, stored) = (count(trained, None), self.frozen_bytes(blueprint.repository())?);
        let slots =
            self.groups.iter().map(|group| count(&group.specs, None) * group.rule.slots().len() as f64);
        let mut sizes = Sizes {
            tokens,
            labels,
            longest: shape.longest as f64,
            model_bytes: (count(&blueprint.specs(), None) - trained) * stored
                + if self.backend.bf16 { 6.0 } else { 4.0 } * trained,
            model_flops: forward_flops(
                blueprint.row_work(),
                self.dimensions(),
                tokens,
                blueprint.workload(tokens, labels),
            ),
            trained,
            state: slots.sum::<f64>() + f64::from(self.recipe.train.ema.is_some()) * trained,
            in_step: self.wiring.uses(TARGET, Some(Phase::Step)).into(),
            unanswered: self
                .held_out
                .iter()
                .chain([&self.training])
                .map(|input| input.supply.unanswered() as f64)
                .sum(),
            ..Sizes::default()
        };
        if let Some(target) = self.models.target.as_ref().filter(|_| self.wiring.uses(TARGET, None)) {
            let (specs, size) = (target.decoder.specs(), target.decoder.dimensions());
            sizes.target_bytes = count(&specs, None) * self.frozen_bytes(target)?;
            sizes.target_flops =
                forward_flops(count(&specs, Some(Role::Matrix)), size, tokens, [tokens, labels]);
        }
        Ok(sizes)
    }

    fn memory(&self, sizes: &Sizes, held_out: f64) -> f64 {
        let (train, size, blueprint) = (&self.recipe.train, self.dimensions(), &self.models.plan.blueprint);
        let Sizes { model_bytes, target_bytes, trained, state, in_step, .. } = *sizes;
        let kept = if train.recompute {
            size.saved_per_layer + size.layers * size.width
        } else {
            size.layers * size.saved_per_layer
        };
        // The samples of a batch are seldom all the longest.
        let length = sizes.tokens + (sizes.longest - sizes.tokens) / (train.batch_size as f64).sqrt();
        let [rows, outputs] =
            blueprint.workload(length, sizes.labels).map(|rows| rows * train.batch_size as f64);
        let target_vocab = self.models.target.as_ref().map_or(0, |target| target.decoder.vocab) as f64;
        let logits = |target: f64| {
            4.0 * outputs.min(chunk_rows(&self.backend, size.vocab.max(target_vocab as usize)) as f64)
                * (size.vocab as f64 + target * target_vocab)
        };
        let activations = SLACK
            * (self.backend.dtype().size_in_bytes() as f64 * rows * (kept + size.saved_per_layer / 2) as f64
                + logits(in_step));
        let stepping = f64::from(train.steps != Some(0)) * (4.0 * (trained + state) + activations)
            + in_step * target_bytes;

        let cache = |prompts: f64| {
            self.models.target.as_ref().map_or(0.0, |target| {
                batch_cache_bytes(&self.backend, &target.decoder, sizes.tokens as usize, prompts as usize)
                    as f64
            })
        };
        // The draft's own cache and the states that it reads add about a seventh.
        let drafting = f64::from(self.recipe.eval.speculative.is_some()) * cache(held_out) * 1.15;
        let between = f64::from(self.recipe.eval.every.is_some()) * 4.0 * state;
        let evaluating =
            f64::from(self.evaluates()) * (target_bytes + drafting + between + SLACK * logits(1.0));
        let labelling = if sizes.unanswered > 0.0 { target_bytes + cache(sizes.unanswered) } else { 0.0 };
        let words = crate::data::tokenizer::exists(&self.models.reader().source);
        BASE_BYTES
            + f64::from(words) * TOKEN_BYTES * self.models.plan.vocab as f64
            + labelling.max(model_bytes + stepping.max(evaluating))
    }

    fn step_flops(&self, sizes: &Sizes) -> f64 {
        let (train, specs, size) =
            (&self.recipe.train, self.models.plan.blueprint.specs(), self.dimensions());
        // A borrowed head is among the weights that a pass reads, and gets no gradient.
        let borrowed = f64::from(count(&specs, Some(Role::Table)) == 0.0) * (size.vocab * size.width) as f64;
        let all = count(&specs, None) + borrowed;
        let passes = 1.0
            + train.scheduled_sampling.map_or(0.0, |sampling| {
                sampling.batch_fraction * if train.has_second_pass() { 1.0 } else { 0.33 }
            });
        let sample = passes * sizes.model_flops * (2.0 + f64::from(train.recompute) + sizes.trained / all)
            + sizes.in_step * sizes.target_flops;
        let update: f64 =
            self.groups.iter().flat_map(|group| group.specs.iter().map(|spec| group.rule.flops(spec))).sum();
        train.samples_per_step(1) as f64 * sample + update
    }

    fn evaluation_flops(&self, sizes: &Sizes, held_out: f64, steps: u64) -> f64 {
        let eval = &self.recipe.eval;
        let count = if steps == 0 { 1 } else { 2 + eval.every.map_or(0, |every| (steps - 1) / every) } as f64;
        let read =
            eval.batches.map_or(held_out, |batches| batches as f64 * self.recipe.eval_batch_size() as f64);
        let forced = read
            * (sizes.model_flops + sizes.target_flops)
            * (1.0 + f64::from(self.recipe.train.ema.is_some()));
        let streak = f64::from(!self.models.plan.blueprint.drafting().taps.is_empty())
            * held_out.min(32.0)
            * 1.5
            * sizes.target_flops;
        let (decoding, timing) = eval.speculative.as_ref().map_or((0.0, 0.0), |config| {
            // An untrained draft has every proposal read in vain, and a trained one few of them.
            let reads = 1.0 + 0.6 * self.draft_tokens as f64 * sizes.labels / sizes.tokens;
            let timed = (config.timed_prompts as f64).min(held_out)
                * 2.0
                * (sizes.labels * sizes.target_bytes * BYTE_FLOPS + sizes.target_flops);
            (held_out * reads * 1.2 * sizes.target_flops, timed)
        });
        f64::from(self.evaluates()) * (count * (forced + streak + decoding) + timing)
    }

    pub fn estimate(&self) -> Result<Estimate> {
        let (train, known) = (&self.recipe.train, self.training.supply.forecast());
        let (sizes, rate) = (self.sizes(known.unwrap_or_else(|| self.guess()))?, EFFICIENCY * *MATMUL_RATE);
        let samples = known.map(|counts| counts.samples).or(self.recipe.data.limit);
        let sampler = samples.map(|samples| self.foresee_sampler(samples)).transpose()?;
        let steps = train.total_steps(sampler.as_ref().map(|sampler| sampler.steps_per_epoch()));
        let own = |input: &Input| input.supply.forecast().map(|counts| counts.samples);
        let split = samples.zip(sampler).map(|(all, sampler)| all - sampler.count);
        let held_out =
            self.held_out.as_ref().map_or(split, own).into_iter().chain(self.recipe.eval.limit).min();
        let held_out = held_out.unwrap_or(32) as f64;

        let audio = self
            .models
            .reader()
            .audio
            .as_ref()
            .filter(|_| self.recipe.data.kind.needs().contains(&Flow::AudioInput));
        let stages =
            sizes.unanswered * (1.2 * sizes.target_flops + audio.map_or(0.0, |audio| audio.flops())) / rate;
        let flops = steps.map(|steps| {
            steps as f64 * self.step_flops(&sizes) + self.evaluation_flops(&sizes, held_out, steps)
        });
        let disk = steps.map(|steps| {
            let kept = steps
                .div_ceil(train.checkpoint_every)
                .min(train.keep_checkpoints.map_or(u64::MAX, |keep| keep as u64));
            (kept as f64 + f64::from(self.recipe.eval.best.is_some())) * 4.0 * (sizes.trained + sizes.state)
                + sizes.model_bytes
        });
        let saves = steps.unwrap_or(0).div_ceil(train.checkpoint_every) as f64;
        let written = saves * 4.0 * (sizes.trained + sizes.state) + sizes.model_bytes;
        Ok(Estimate {
            steps,
            memory_bytes: self.memory(&sizes, held_out) as u64,
            disk_bytes: disk.map(|bytes| bytes as u64),
            seconds: flops
                .filter(|_| !self.backend.is_gpu())
                .map(|flops| START_SECONDS + stages + flops / rate + written / BYTES_PER_SECOND),
            stages: (stages, self.training.supply.key()),
            data_known: known.is_some(),
        })
    }

    /// Refuses a run of which `copies` at once clearly exceed the memory of this machine, or of its GPUs. Lengths that are
    /// only guessed may be far too long, so then the weights and their state must not fit alone.
    pub fn check_memory(&self, copies: usize) -> Result<()> {
        let known = self.training.supply.forecast().or(self.recipe.data.kind.windows().map(|_| self.guess()));
        let shape =
            known.unwrap_or(Counts { samples: 1, tokens: 2, labels: 1, longest: 2, ..Counts::default() });
        let (sizes, train) = (self.sizes(shape)?, &self.recipe.train);
        let (holder, held, copies) = match self.backend.device_info()? {
            Some(card) => ("GPU", Some(card.memory_bytes), copies.div_ceil(ops::devices()?.len())),
            None => ("machine", *MACHINE_BYTES, copies),
        };
        let (needed, held) =
            (copies as f64 * self.memory(&sizes, 1.0), held.map_or(f64::INFINITY, |bytes| bytes as f64));
        if needed <= CLEARLY * held {
            return Ok(());
        }
        let fixed =
            sizes.model_bytes + 4.0 * (sizes.trained + sizes.state) + sizes.in_step * sizes.target_bytes;
        let mends = [
            (
                copies > 1,
                if self.ranks > 1 { "start fewer ranks on each machine" } else { "lower `sweep.parallel`" },
            ),
            (fixed < held && train.batch_size > 1, "lower `train.batch_size` and raise `train.accumulate`"),
            (fixed < held && !train.recompute, "set `train.recompute = true`"),
            (fixed < held, "lower `data.seq_len`"),
            (fixed >= held, "narrow `model.trainable`, or choose a smaller [model] or [target]"),
        ];
        let mends = Vec::from_iter(mends.into_iter().filter(|(helps, _)| *helps).map(|(_, mend)| mend));
        Err(Error::input(format!(
            "this needs about {} of memory, and the {holder} has {}",
            DecimalBytes(needed as u64),
            DecimalBytes(held as u64)
        ))
        .hint(format!("{}; or insist with --force", mends.join("; or ")))
        .key(if fixed < held { "train.batch_size" } else { "model" }))
    }
}

/// Its memory, or its container's limit.
static MACHINE_BYTES: LazyLock<Option<u64>> = LazyLock::new(|| {
    let mut system = sysinfo::System::new().ok()?;
    system.refresh_memory();
    Some(system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory))
        .filter(|&bytes| bytes > 0)
});
