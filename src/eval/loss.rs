//! The held-out loss and accuracy, with teacher forcing. The loss is always plain cross-entropy on the data's
//! labels, so that runs with different loss terms are comparable.

use std::collections::HashMap;
use std::f64::consts::LN_2;

use super::evaluation::{EvalContext, EvalSetup, Evaluation, Workload};
use crate::cost::{ALLOCATOR_SLACK, Cost};
use crate::data::{Batch, Draws, Order, Pick, Rows, Sampler};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::loss::{LossConfig, Losses, Tally};
use crate::metric::Basis::{
    Causality, DraftVocabulary, HeldOutSamples, Labels, Predictions, Target, Tokenizer,
};
use crate::metric::{Better, Metric, Metrics, Unit};
use crate::models::{Model, Pass, logits_bytes};
use crate::monitor;
use crate::nn::RecurrentState;
use crate::ops::Tape;
use crate::teacher::TeacherOutputs;

pub const LOSS: Metric = Metric::new("eval.loss", Unit::Number)
    .better(Better::Lower)
    .depends_on(&[HeldOutSamples, Labels, Tokenizer, DraftVocabulary, Predictions, Causality])
    .chart("Loss");
const PERPLEXITY: Metric = Metric { name: "eval.perplexity", chart: None, ..LOSS };
pub const BITS_PER_BYTE: Metric = Metric::new("eval.bits_per_byte", Unit::Number)
    .better(Better::Lower)
    .depends_on(&[HeldOutSamples, Labels, Causality]);
pub const ACCURACY: Metric = Metric::new("eval.accuracy", Unit::Fraction)
    .better(Better::Higher)
    .depends_on(&[HeldOutSamples, Labels, Tokenizer, Predictions, Causality])
    .chart("Accuracy");
const AGREEMENT: Metric = Metric { name: "eval.top1_agreement", ..ACCURACY }.depends_on(&[
    HeldOutSamples,
    Labels,
    Target,
    Predictions,
    Causality,
]);
pub const SLOT_ACCURACY: Metric = Metric { name: "eval.slot_*.accuracy", chart: None, ..ACCURACY }
    .depends_on(&[HeldOutSamples, Labels, Tokenizer, Causality])
    .detail();
pub const COVERAGE: Metric = Metric { name: "eval.vocabulary_coverage", chart: None, ..ACCURACY };
const EXPERTS_IN_USE: Metric =
    Metric::new("eval.experts_in_use", Unit::Number).depends_on(&[HeldOutSamples]).chart("Experts in use");

/// Bits per byte need the probability of the whole text. A draft with a reduced vocabulary, or one that reads the
/// target, does not give that.
fn counts_bytes(setup: &EvalSetup) -> bool {
    setup.has_tokenizer && setup.drafting.target_layers.is_empty() && !setup.has_draft_vocabulary
}

pub struct HeldOutLoss;

impl Evaluation for HeldOutLoss {
    fn name(&self) -> &'static str {
        "eval"
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![LOSS, PERPLEXITY, BITS_PER_BYTE, ACCURACY, AGREEMENT, SLOT_ACCURACY, COVERAGE, EXPERTS_IN_USE]
    }

    fn detail(&self, setup: &EvalSetup) -> String {
        if setup.has_target { "loss and top-1 agreement" } else { "loss" }.into()
    }

    fn names(&self, setup: &EvalSetup) -> Vec<String> {
        let some = [
            (BITS_PER_BYTE, counts_bytes(setup)),
            (AGREEMENT, setup.has_target),
            (COVERAGE, setup.has_draft_vocabulary),
            (EXPERTS_IN_USE, setup.has_experts),
        ];
        let given = some.into_iter().filter(|(_, is_given)| *is_given).map(|(metric, _)| metric);
        let mut names = Vec::from_iter(
            [LOSS, PERPLEXITY, ACCURACY].into_iter().chain(given).map(|metric| metric.name.into()),
        );
        if setup.drafting.slots > 1 {
            names.extend((0..setup.drafting.slots).map(|slot| SLOT_ACCURACY.of_slot(slot)));
        }
        names
    }

    fn needs(&self, setup: &EvalSetup) -> Vec<Flow> {
        Vec::from_iter(setup.has_target.then_some(Flow::TargetStates))
    }

    fn runs_on_ema(&self) -> bool {
        true
    }

    fn revision(&self, setup: &EvalSetup) -> u32 {
        if setup.drafting.weighs_slots { 2 } else { 1 }
    }

    fn cost(&self, setup: &EvalSetup, work: &Workload) -> Cost {
        let batch_size = setup.batch_size as f64;
        let samples = setup.config.batches.map_or(work.samples, |batches| batches as f64 * batch_size);
        let held =
            if setup.config.order == Order::Random { batch_size } else { batch_size.min(work.samples) };
        let logits = logits_bytes(
            work.backend,
            batch_size * work.model.outputs,
            work.model.vocab_size,
            work.target.vocab_size,
        );
        Cost {
            flops: samples * (work.model.flops + work.target.flops),
            memory: ALLOCATOR_SLACK * (logits + held * work.activation_bytes),
            disk: 0.0,
        }
    }

    fn run(&self, context: &EvalContext, model: &dyn Model) -> Result<Metrics> {
        let (tally, bytes_per_label) = score(context, model)?;
        if tally.is_empty() {
            return Err(Error::input("no held-out answer is long enough for this draft to predict")
                .hint("it needs two labelled tokens in a row; hold out more samples, or ones with longer answers")
                .key("eval"));
        }
        let loss = tally.loss("cross_entropy");
        let mut metrics =
            Metrics::from([LOSS.is(loss), PERPLEXITY.is(loss.exp()), ACCURACY.is(tally.accuracy())]);
        metrics.extend(bytes_per_label.map(|bytes| BITS_PER_BYTE.is(loss / LN_2 / bytes)));
        metrics.extend(context.teacher.map(|_| AGREEMENT.is(tally.agreement())));
        metrics.extend(model.head().vocabulary.as_ref().map(|_| COVERAGE.is(tally.coverage())));
        metrics.extend(tally.experts_in_use().map(|count| EXPERTS_IN_USE.is(count)));
        metrics.extend(tally.accuracy_by_slot().map(|(slot, share)| (SLOT_ACCURACY.of_slot(slot), share)));
        Ok(metrics)
    }
}

/// Returns the summed scores, and the mean bytes per label if bits per byte are measured.
fn score(context: &EvalContext, model: &dyn Model) -> Result<(Tally, Option<f64>)> {
    let &EvalContext { setup, data, teacher, backend, ranks, key, monitor, .. } = context;
    let sampler = Sampler::new(setup.config.order, data.len(), setup.batch_size, Some(false), key)?;
    let count = setup.config.batches.unwrap_or(sampler.steps_per_epoch());
    let task = monitor.task("computing the held-out loss", monitor::Unit::Items, 0, count as u64);
    let batches = sampler.batches().take(count);
    let batches =
        batches.scan(0, |first, picks| Some(Ok((std::mem::replace(first, *first + picks.len()), picks))));
    let losses = Losses::new(&LossConfig::default().parts(), key);
    // A recurrent state starts from zero, and is the evaluation's own.
    let mut state = RecurrentState::default();
    let tokenizer = context.tokenizer.filter(|_| counts_bytes(setup));
    let mut token_bytes = HashMap::new();
    let score_batch = |(first, picks): &(usize, Vec<Pick>)| {
        let batch: &Batch = &data.gather(picks.iter().copied())?;
        let rows = model.rows(batch, Draws { key: key.purpose("rows"), first: *first });
        let rows = &Rows { weights: vec![1.0; rows.weights.len()], ..rows };
        if rows.is_empty() {
            return Ok((Tally::default(), 0, 0));
        }
        let bytes = rows.predicted.iter().filter_map(|&at| {
            let (tokenizer, token) = (tokenizer?, batch.tokens[at as usize]);
            Some(*token_bytes.entry(token).or_insert_with(|| tokenizer.token_bytes(token)))
        });
        let bytes: usize = bytes.sum();
        let teacher_outputs = TeacherOutputs::of(teacher, &setup.drafting.target_layers, true, batch, rows)?;
        teacher_outputs.check_finite(teacher, batch)?;
        let pass = Pass {
            draws: None,
            batch,
            rows,
            features: teacher_outputs.features.as_ref(),
            guesses: &[],
            state: &state,
        };
        let predictions = model.forward(&Tape::new(backend, false), &pass)?;
        let (scores, _) =
            losses.score(model.head(), &predictions, &pass, teacher_outputs.predictions.as_ref(), None)?;
        state = predictions.state;
        Ok((scores.read(backend)?, bytes, rows.predicted.len()))
    };
    // A recurrent model's batches depend on each other, so every rank reads all of them.
    let sharing = if setup.is_recurrent { &Ranks::single() } else { ranks };
    let mut tally = Tally::default();
    let mut done = 0;
    let mut bytes = 0;
    let mut labels = 0;
    sharing.share(
        monitor,
        batches,
        score_batch,
        |_, (more, more_bytes, more_labels): (Tally, usize, usize)| {
            tally.add(&more);
            bytes += more_bytes;
            labels += more_labels;
            done += 1;
            task.advance(done);
            // Ranks that each read all batches still stop together.
            if setup.is_recurrent { ranks.check_stop(monitor) } else { Ok(()) }
        },
    )?;
    Ok((tally, tokenizer.map(|_| bytes as f64 / labels as f64)))
}
