//! Rough costs of a run, from its sizes and this machine's matrix product.

use serde::Serialize;

use super::models::TARGET;
use super::wiring::Phase;
use super::{Graph, Input};
use crate::error::Result;
use crate::model::voxtral::AudioConfig;
use crate::model::{CHUNK_ROWS, Dimensions};
use crate::ops::{self, ParamSpec, Role};
use crate::stages::Counts;
use crate::types::Flow;

/// The program, its tokenizer and the allocator's slack.
const BASE_BYTES: f64 = 120e6;
/// The share of a pure matrix product's rate that a whole pass reaches.
const EFFICIENCY: f64 = 0.75;
/// The length assumed of a sample that has not been read, if `seq_len` allows it.
const GUESSED_TOKENS: usize = 512;

#[derive(Debug, Serialize)]
pub struct Estimate {
    /// Unknown for `epochs` until the data has been read.
    pub steps: Option<u64>,
    pub memory_bytes: u64,
    pub disk_bytes: Option<u64>,
    pub seconds: Option<f64>,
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

/// The FLOPs of a forward pass over a sample of `tokens`, with logits for `labels` of them.
fn forward_flops(active: f64, size: Dimensions, tokens: f64, labels: f64) -> f64 {
    let attention = (size.layers * size.width) as f64 * tokens;
    2.0 * (tokens * (active + attention) + labels * (size.vocab * size.width) as f64)
}

impl Graph {
    pub fn estimate(&self) -> Result<Estimate> {
        let (train, blueprint) = (&self.recipe.train, &self.models.plan.blueprint);
        let (specs, size, known) =
            (blueprint.specs(), blueprint.dimensions(), self.training.supply.forecast());
        let size = Dimensions { vocab: self.models.plan.vocabulary_size.unwrap_or(size.vocab), ..size };
        let guess = self.models.seq_len(&self.recipe).min(GUESSED_TOKENS);
        let shape = known.unwrap_or(Counts {
            samples: 1,
            tokens: guess,
            labels: guess / 2,
            longest: guess,
            ..Counts::default()
        });
        let [tokens, labels] =
            [shape.tokens, shape.labels].map(|total| total as f64 / shape.samples.max(1) as f64);
        let sampler = known.map(|counts| self.foresee_sampler(counts.samples)).transpose()?;
        let steps = train.total_steps(sampler.as_ref().map(|sampler| sampler.steps_per_epoch()));

        let (mut target_bytes, mut target_flops, mut cache_bytes) = (0.0, 0.0, 0.0);
        if let Some(target) = &self.models.target {
            let specs = target.decoder.specs();
            target_bytes = count(&specs, None) * target.dtype()?.size_in_bytes() as f64;
            target_flops =
                forward_flops(count(&specs, Some(Role::Matrix)), target.decoder.dimensions(), tokens, labels);
            cache_bytes = crate::decode::batch_cache_bytes(&target.decoder, tokens as usize) as f64;
        }
        let in_step = f64::from(self.wiring.uses(TARGET, Some(Phase::Step)));
        let (all, trained) = (count(&specs, None), count(&self.models.plan.trained, None));
        let stored = blueprint.repository().dtype()?.size_in_bytes() as f64;
        let state = f64::from(train.ema.is_some()) * trained
            + self
                .groups
                .iter()
                .map(|group| count(&group.specs, None) * group.rule.slots().len() as f64)
                .sum::<f64>();

        let model_bytes = (all - trained) * stored + 4.0 * trained;
        let saved = if train.recompute {
            size.saved_per_layer + size.layers * size.width
        } else {
            size.layers * size.saved_per_layer
        };
        let activations = blueprint.workload(shape.longest as f64, labels)[0]
            * (train.batch_size * (saved + size.saved_per_layer / 2)) as f64;
        let logits = (CHUNK_ROWS * size.vocab) as f64 * (1.0 + in_step);
        let stepping = model_bytes + 4.0 * (trained + state + activations + logits) + in_step * target_bytes;
        let decodes = self.recipe.eval.speculative.is_some() || self.training.supply.unanswered() > 0;
        let reading =
            if self.wiring.uses(TARGET, None) { model_bytes + target_bytes + 8.0 * logits } else { 0.0 };
        let memory = BASE_BYTES + stepping.max(reading + f64::from(decodes) * cache_bytes);

        let disk = steps.map(|steps| {
            let kept = steps
                .div_ceil(train.checkpoint_every)
                .min(train.keep_checkpoints.map_or(u64::MAX, |keep| keep as u64));
            (kept as f64 + f64::from(self.recipe.eval.best.is_some())) * 4.0 * (trained + state)
                + all * stored
        });
        let flops = steps.map(|steps| {
            let [tokens, labels] = blueprint.workload(tokens, labels);
            let forward = forward_flops(blueprint.active_parameters(), size, tokens, labels);
            let step = forward * (2.0 + f64::from(train.recompute))
                + forward * trained / all
                + in_step * target_flops;
            let samples = |input: &Input| {
                input.supply.forecast().map(|counts| counts.samples).or(self.recipe.eval.limit).unwrap_or(0)
                    as f64
            };
            let unanswered = self
                .held_out
                .iter()
                .chain([&self.training])
                .map(|input| input.supply.unanswered())
                .sum::<usize>() as f64;
            let audio = self
                .models
                .reader()
                .audio
                .as_ref()
                .filter(|_| self.recipe.data.kind.needs().contains(&Flow::AudioInput));
            let holdout = sampler.map_or(0.0, |sampler| (shape.samples - sampler.count) as f64);
            let batched =
                self.recipe.eval.batches.map(|batches| batches as f64 * self.recipe.eval_batch_size() as f64);
            let evaluations = 2 + self.recipe.eval.every.map_or(0, |every| steps.saturating_sub(1) / every);
            // About half of the proposed tokens are read twice.
            let passes = 1.0
                + self.recipe.eval.speculative.as_ref().map_or(0.0, |_| self.draft_tokens as f64 / 2.0 + 1.0);
            let evaluated =
                batched.unwrap_or(self.held_out.as_ref().map_or(holdout, samples)) * evaluations as f64;
            steps as f64 * train.samples_per_step() as f64 * step
                + unanswered * (target_flops + audio.map_or(0.0, AudioConfig::flops))
                + evaluated * passes * (forward + target_flops)
        });
        Ok(Estimate {
            steps,
            memory_bytes: memory as u64,
            disk_bytes: disk.map(|bytes| bytes as u64),
            seconds: flops.map(|flops| flops / (EFFICIENCY * ops::matmul_rate())),
            data_known: known.is_some(),
        })
    }
}
