//! The costs of a run, put together from its parts' own estimates and this machine's matmul rate. Times add
//! up, and memory is that of the largest phase.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use indicatif::DecimalBytes;
use serde::Serialize;

use super::nodes::Input;
use super::nodes::sources::TARGET;
use super::plan::Plan;
use crate::cost::{ALLOCATOR_SLACK, CONTEXT_BYTES, Cost, ModelCost, SampleShape};
use crate::data::{DataConfig, tokenizer};
use crate::error::{Error, Result};
use crate::eval::Workload;
use crate::io::machine;
use crate::models::training_logits_bytes;
use crate::ops;
use crate::stages::SampleCounts;

/// The memory of the program itself, and of a tokenizer for each token of its vocabulary.
const BASE_BYTES: f64 = 32e6;
const TOKEN_BYTES: f64 = 1200.0;
/// The fraction of the benchmarked matmul rate that a forward or backward pass reaches.
const EFFICIENCY: f64 = 0.8;
const START_SECONDS: f64 = 0.4;
/// The speed of writing, syncing and hashing checkpoints and the exported model.
const BYTES_PER_SECOND: f64 = 3e8;
/// The assumed lengths of a sample and of a prompt before the data is read, capped at `seq_len`.
const GUESSED_TOKENS: usize = 512;
const GUESSED_PROMPT: usize = 80;

static F32_RATE: LazyLock<f64> = LazyLock::new(|| ops::matmul_rate(false));
/// About a third of a pass is not matmuls, and gains nothing from bf16.
static BF16_RATE: LazyLock<f64> = LazyLock::new(|| 3.0 / (2.0 / ops::matmul_rate(true) + 1.0 / *F32_RATE));

#[derive(Debug, Clone, Default, Serialize)]
pub struct Estimate {
    /// Unknown for `epochs` until the data has been read.
    pub steps: Option<u64>,
    /// Peak memory: the GPU's, if the run uses one.
    pub memory_bytes: u64,
    /// While the samples' lengths are guessed, the memory if all of them fill `seq_len`.
    pub memory_bound_bytes: Option<u64>,
    /// With downloads, and with stages that are not cached yet.
    pub disk_bytes: Option<u64>,
    /// Unknown while `steps` is, and on a GPU.
    pub seconds: Option<f64>,
    /// Stages and downloads as (key, seconds, disk bytes). Runs that share a key pay that cost only once.
    #[serde(skip)]
    pub shared: Vec<(String, f64, u64)>,
    /// Whether the samples' lengths are known from a cached stage, rather than guessed.
    pub data_known: bool,
}

impl Estimate {
    pub fn nothing() -> Self {
        Self { steps: Some(0), disk_bytes: Some(0), seconds: Some(0.0), data_known: true, ..Self::default() }
    }

    /// What is left after `done` steps.
    pub fn after(&self, done: u64) -> Self {
        let Some(steps) = self.steps.filter(|&steps| steps > 0 && done > 0) else { return self.clone() };
        let left = steps.saturating_sub(done);
        let shared: f64 = self.shared.iter().map(|(_, seconds, _)| seconds).sum();
        let seconds = self.seconds.map(|seconds| shared + (seconds - shared) * left as f64 / steps as f64);
        Self { steps: Some(left), seconds, ..self.clone() }
    }

    /// The total of several runs, `at_once` of them in parallel. They share the cores, and each stage and
    /// download happens once.
    pub fn total(all: &[Self], at_once: usize) -> Self {
        let each = || all.iter();
        let mut seen = BTreeSet::new();
        let (shared, repeated): (Vec<_>, Vec<_>) =
            each().flat_map(|own| &own.shared).cloned().partition(|(key, ..)| seen.insert(key.clone()));
        let seconds: Option<f64> = each().map(|own| own.seconds).sum();
        let disk = each().try_fold(0, |total: u64, own| Some(total.saturating_add(own.disk_bytes?)));
        let together = |bytes: u64| bytes.saturating_mul(at_once as u64);
        Self {
            steps: each().map(|own| own.steps).sum(),
            memory_bytes: together(each().map(|own| own.memory_bytes).max().unwrap_or(0)),
            memory_bound_bytes: each().filter_map(|own| own.memory_bound_bytes).max().map(together),
            disk_bytes: disk
                .map(|disk| repeated.iter().fold(disk, |left, (.., bytes)| left.saturating_sub(*bytes))),
            seconds: seconds
                .map(|seconds| seconds - repeated.iter().map(|(_, seconds, _)| seconds).sum::<f64>()),
            shared,
            data_known: each().all(|own| own.data_known),
        }
    }
}

/// Whether all its samples are known to fill `seq_len`.
fn has_windows(plan: &Plan) -> bool {
    plan.recipe.data.kinds().all(|kind| kind.windows().is_some())
}

/// The lengths of the training samples, as the sources' weights mix them, if those are known.
fn forecast(plan: &Plan) -> Option<SampleCounts> {
    const DRAWS: f64 = 1e6;
    let data = &plan.recipe.data;
    if data.mix.is_empty() {
        return plan.training[0].forecast();
    }
    let total: f64 = data.mix.iter().map(|entry| entry.weight).sum();
    let mut mixed = SampleCounts { samples: DRAWS as usize, ..SampleCounts::default() };
    for (input, entry) in plan.training.iter().zip(&data.mix) {
        let own = input.forecast()?;
        let passes = DRAWS * entry.weight / total / own.samples.max(1) as f64;
        mixed.tokens += (passes * own.tokens as f64) as usize;
        mixed.labels += (passes * own.labels as f64) as usize;
        mixed.longest = mixed.longest.max(own.longest);
    }
    Some(mixed)
}

/// How many samples each source has, as far as that is known.
fn sample_counts(plan: &Plan) -> Option<Vec<usize>> {
    let sources = plan.training.iter().zip(plan.recipe.data.sources());
    sources
        .map(|(input, source)| input.forecast().map(|counts| counts.samples).or(source.selection().count()))
        .collect()
}

pub(super) fn guess(plan: &Plan) -> SampleCounts {
    let seq_len = plan.seq_len();
    let (tokens, labels) = match plan.recipe.data.max_new_tokens() {
        _ if has_windows(plan) => (seq_len + 1, seq_len),
        Some(answer) => (seq_len.min(answer.saturating_add(GUESSED_PROMPT)), answer.min(seq_len)),
        None => (seq_len.min(GUESSED_TOKENS), seq_len.min(GUESSED_TOKENS) / 2),
    };
    SampleCounts { samples: 1, tokens, labels, longest: tokens, ..SampleCounts::default() }
}

/// The parts' estimates for samples of one shape.
struct Costs<'a> {
    plan: &'a Plan,
    shape: SampleShape,
    model: ModelCost,
    /// Zero if nothing reads it.
    target: ModelCost,
    /// The bytes of the trained weights in f32, and of the optimizers' state and the averages.
    trained_bytes: f64,
    state_bytes: f64,
}

impl<'a> Costs<'a> {
    fn new(plan: &'a Plan, counts: SampleCounts) -> Result<Self> {
        let [tokens, labels] =
            [counts.tokens, counts.labels].map(|total| total as f64 / counts.samples.max(1) as f64);
        let shape = SampleShape { tokens, labels, longest: counts.longest as f64 };
        let target = plan.models.target.as_ref().filter(|_| plan.graph.is_read(TARGET));
        let trained = plan.parameters().1;
        let state = plan
            .groups
            .iter()
            .flat_map(|group| group.specs.iter().map(|spec| group.optimizer.state_size(spec)));
        let averages = plan.recipe.train.ema.map_or(0, |_| trained);
        Ok(Self {
            plan,
            shape,
            model: plan.models.model.cost(shape, &plan.backend)?,
            target: target.map(|target| target.cost(shape, &plan.backend)).transpose()?.unwrap_or_default(),
            trained_bytes: 4.0 * trained as f64,
            state_bytes: 4.0 * (state.sum::<usize>() + averages) as f64,
        })
    }

    /// The target, if a step runs it; or only its head, if its states are stored.
    fn teacher(&self) -> ModelCost {
        let Some(target) = self.plan.models.target.as_ref().filter(|_| self.plan.step_teacher().is_some())
        else {
            return ModelCost::default();
        };
        if self.plan.stores_states() {
            target.head_cost(self.target, &self.plan.backend)
        } else {
            self.target
        }
    }

    /// The memory of a step that no batch size changes.
    fn fixed_bytes(&self) -> f64 {
        self.model.weight_bytes + self.trained_bytes + self.state_bytes + self.teacher().weight_bytes
    }

    fn step(&self) -> Cost {
        let Plan { recipe, models, groups, backend, .. } = self.plan;
        let train = &recipe.train;
        let teacher = self.teacher();
        if train.steps == Some(0) {
            return Cost { memory: self.model.weight_bytes + teacher.weight_bytes, ..Cost::default() };
        }
        // The samples of a batch are seldom all the longest.
        let batch_size = train.batch_size as f64;
        let tokens = self.shape.tokens + (self.shape.longest - self.shape.tokens) / batch_size.sqrt();
        let mut footprint = models.model.spec.footprint(SampleShape { tokens, ..self.shape });
        footprint.layers = footprint.layers.saturating_sub(models.model.leading_frozen_layers()).max(1);
        if backend.is_gpu() {
            footprint.saved_per_layer +=
                models.model.spec.gpu_extra_floats((batch_size * tokens) as usize) / batch_size;
        }
        let activations =
            backend.dtype().size_in_bytes() as f64 * batch_size * footprint.activations(train.recompute);
        let logits = training_logits_bytes(
            backend,
            batch_size * footprint.outputs,
            self.model.vocab_size,
            teacher.vocab_size,
        );

        let passes = if train.recompute { 3.0 } else { 2.0 } + models.model.trained_share();
        let sample = train.policy().passes() * passes * self.model.flops + teacher.flops;
        let update =
            groups.iter().flat_map(|group| group.specs.iter().map(|spec| group.optimizer.flops(spec)));
        let of_passes = activations + logits + self.model.workspace_bytes.max(teacher.workspace_bytes);
        let of_update = groups.iter().map(|group| group.optimizer.workspace_bytes(backend, &group.specs));
        Cost {
            flops: train.samples_per_step(1) as f64 * sample + update.sum::<f64>(),
            memory: self.fixed_bytes() + ALLOCATOR_SLACK * of_update.fold(of_passes, f64::max),
            disk: 0.0,
        }
    }

    /// The cost of all the evaluations in a run of `steps` steps.
    fn evaluations(&self, samples: f64, steps: u64) -> Cost {
        let Plan { recipe, models, evaluations, backend, .. } = self.plan;
        if !self.plan.evaluates() {
            return Cost::default();
        }
        let once = |timed_target| {
            let work = Workload {
                samples,
                shape: self.shape,
                model: self.model,
                activation_bytes: 4.0 * models.model.spec.footprint(self.shape).saved_per_layer,
                target: self.target,
                timed_target,
                backend,
            };
            let each = evaluations.parts.iter().map(|part| {
                let cost = part.cost(&evaluations.setup, &work);
                let repeats = if recipe.train.ema.is_some() && part.runs_on_ema() { 2.0 } else { 1.0 };
                Cost { flops: repeats * cost.flops, ..cost }
            });
            each.sum::<Cost>()
        };
        let earlier =
            if steps == 0 { 0 } else { 1 + recipe.eval.every.map_or(0, |every| (steps - 1) / every) };
        let between = once(None);
        let held = if recipe.eval.every.is_some() { self.state_bytes } else { 0.0 };
        let between =
            Cost { flops: earlier as f64 * between.flops, memory: between.memory + held, disk: 0.0 };
        let test = test_flops(self.plan, self.model.flops + self.target.flops);
        let all: Cost = [between, once(models.target.as_deref()), Cost { flops: test, ..Cost::default() }]
            .into_iter()
            .sum();
        // Each source of a mixture is measured again on its own.
        let flops = if evaluations.setup.sources.is_empty() { all.flops } else { 2.0 * all.flops };
        // The last evaluation reads the export, which is never in int8.
        let exported =
            self.plan.recipe.lora.as_ref().and_then(|_| models.model.export_bytes().ok()).unwrap_or(0.0);
        Cost {
            flops,
            memory: all.memory + self.model.weight_bytes.max(exported) + self.target.weight_bytes,
            ..all
        }
    }

    fn stages(&self) -> Result<Cost> {
        let states = self.plan.states_cost.get();
        let memory = if states.flops > 0.0 { self.target.weight_bytes } else { 0.0 };
        let agreement = self.plan.agreement.iter().map(|node| node.cost(self.shape));
        self.plan
            .inputs()
            .map(|input| input.cost(self.shape))
            .chain(agreement)
            .chain([Ok(Cost { memory, ..states })])
            .sum()
    }

    fn memory(&self, held_out: f64) -> Result<f64> {
        let models = &self.plan.models;
        let tokens = if tokenizer::exists(&models.processor().0.source) { models.model.vocab } else { 0 };
        let loading =
            Cost { memory: self.model.loading_bytes.max(self.target.loading_bytes), ..Cost::default() };
        let phases: Cost =
            [loading, self.stages()?, self.step(), self.evaluations(held_out, 1)].into_iter().sum();
        let base =
            if self.plan.backend.is_gpu() { CONTEXT_BYTES } else { BASE_BYTES + TOKEN_BYTES * tokens as f64 };
        Ok(base + phases.memory)
    }
}

/// One pass over the test data, as far as its size is known.
fn test_flops(plan: &Plan, one_sample: f64) -> f64 {
    let known = plan.test.as_ref().and_then(Input::forecast).map(|counts| counts.samples);
    known.or(plan.recipe.eval.test.as_ref().and_then(|test| test.limit)).unwrap_or(0) as f64 * one_sample
}

/// How many samples an evaluation reads, as far as that is known.
fn held_out_samples(plan: &Plan) -> Result<Option<usize>> {
    let count = |input: &Input| input.forecast().map(|counts| counts.samples);
    let held_out = |(source, all): (&DataConfig, usize)| Ok(all - source.remainder(all)?);
    let split = sample_counts(plan)
        .map(|all| plan.recipe.data.sources().into_iter().zip(all).map(held_out).sum::<Result<usize>>());
    let split = split.transpose()?;
    Ok(plan.held_out.as_ref().map_or(split, count).into_iter().chain(plan.recipe.eval.limit).min())
}

pub fn estimate(plan: &Plan) -> Result<Estimate> {
    let train = &plan.recipe.train;
    let known = forecast(plan);
    let costs = Costs::new(plan, known.unwrap_or_else(|| guess(plan)))?;
    let sampler = sample_counts(plan).map(|samples| plan.expected_sampler(&samples)).transpose()?;
    let steps = train.total_steps(sampler.as_ref().map(|sampler| sampler.steps_per_epoch()));
    let held_out = held_out_samples(plan)?.unwrap_or(32) as f64;

    let rate = EFFICIENCY * if plan.backend.bf16 { *BF16_RATE } else { *F32_RATE };
    let stages = costs.stages()?;
    let downloads = plan.models.downloads();
    let checkpoint = costs.trained_bytes + costs.state_bytes;
    let export = plan.models.model.export_bytes()? * if train.ema.is_some() { 2.0 } else { 1.0 };
    let adapter = plan.models.model.adapter_bytes()?;
    let kept_export = if plan.recipe.export.model { export } else { 0.0 };
    let disk = steps.map(|steps| {
        let kept = train.kept_checkpoints(steps) + u64::from(plan.recipe.eval.best.is_some());
        (kept as f64 * checkpoint + kept_export + adapter + stages.disk) as u64
            + downloads.values().sum::<u64>()
    });
    let seconds = steps.filter(|_| !plan.backend.is_gpu()).map(|steps| {
        let flops =
            stages.flops + steps as f64 * costs.step().flops + costs.evaluations(held_out, steps).flops;
        let written = steps.div_ceil(train.checkpoint_every) as f64 * checkpoint + export;
        START_SECONDS + flops / rate + written / BYTES_PER_SECOND
    });
    let states = plan.states_cost.get();
    let of_data = (
        Input::key_of(&plan.training),
        (stages.flops - states.flops) / rate,
        (stages.disk - states.disk) as u64,
    );
    let of_states = Vec::from_iter(plan.states().flat_map(|own| own.keys())).join(" ");
    let mut shared = vec![of_data, (of_states, states.flops / rate, states.disk as u64)];
    shared.extend(downloads.into_iter().map(|(name, bytes)| (name, 0.0, bytes)));
    let memory_bytes = costs.memory(held_out)? as u64;
    let longest = plan.seq_len();
    let full =
        SampleCounts { samples: 1, tokens: longest, labels: longest, longest, ..SampleCounts::default() };
    let is_guess = known.is_none() && !has_windows(plan);
    let bound = is_guess.then(|| Costs::new(plan, full)?.memory(held_out)).transpose()?;
    let memory_bound_bytes = bound.map(|bound| memory_bytes.max(bound as u64));
    Ok(Estimate {
        steps,
        memory_bytes,
        memory_bound_bytes,
        disk_bytes: disk,
        seconds,
        shared,
        data_known: known.is_some(),
    })
}

/// Fails if `copies` of the run would not fit in the memory of this machine or its GPUs. Guessed sample
/// lengths may be far too long, so until the data is read only the weights and the optimizer state are
/// counted.
pub fn check_memory(plan: &Plan, copies: usize) -> Result<()> {
    let train = &plan.recipe.train;
    let known = forecast(plan).or(has_windows(plan).then(|| guess(plan)));
    let least = SampleCounts { samples: 1, tokens: 2, labels: 1, longest: 2, ..SampleCounts::default() };
    let costs = Costs::new(plan, known.unwrap_or(least))?;
    let (holder, held, copies) = match plan.backend.device_info()? {
        Some(device) => ("GPU", Some(device.memory_bytes), copies.div_ceil(ops::devices()?.len())),
        None => ("machine", machine::total_memory(), copies),
    };
    let needed = copies as f64 * costs.memory(held_out_samples(plan)?.unwrap_or(1) as f64)?;
    let held = held.map_or(f64::INFINITY, |bytes| bytes as f64);
    if needed <= held {
        return Ok(());
    }
    let fixed = costs.fixed_bytes();
    let hints = [
        (
            copies > 1,
            if plan.world_size > 1 { "start fewer ranks on each machine" } else { "lower `sweep.parallel`" },
        ),
        (fixed < held && train.batch_size > 1, "lower `train.batch_size` and raise `train.accumulate`"),
        (fixed < held && !train.recompute, "set `train.recompute = true`"),
        (fixed < held && plan.recipe.eval.batch_size.is_some(), "lower `eval.batch_size`"),
        (fixed < held, "lower `data.seq_len`"),
        (fixed >= held, "narrow `model.trainable`, or choose a smaller [model] or [target]"),
    ];
    let hints = Vec::from_iter(hints.into_iter().filter(|(helps, _)| *helps).map(|(_, hint)| hint));
    Err(Error::input(format!(
        "this needs about {} of memory, and the {holder} has {}",
        DecimalBytes(needed as u64),
        DecimalBytes(held as u64)
    ))
    .hint(format!("{}; or pass --force to start anyway", hints.join("; or ")))
    .key(if fixed < held { "train.batch_size" } else { "model" }))
}
