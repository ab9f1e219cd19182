//! The held-out loss and accuracy, given the true text. The loss is always cross-entropy on the data's
//! labels, so that runs with different loss terms compare.

use super::evaluation::{EvalContext, EvalSetup, Evaluation, HELD_OUT, Workload};
use crate::cost::{ALLOCATOR_SLACK, Cost};
use crate::data::{Batch, Draws, Pick, Sampler};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::loss::{LossConfig, Losses, Tally};
use crate::metric::{Better, Metric, Metrics, Unit};
use crate::models::{Model, Pass, logits_bytes};
use crate::monitor;
use crate::nn::RecurrentState;
use crate::ops::Tape;
use crate::teacher::TeacherOutputs;

const OF_A_LOSS: &[&str] = &["data.holdout", "eval.path", "eval.limit", "model.draft_vocab_size"];
pub const LOSS: Metric =
    Metric::new("eval.loss", Unit::Number).better(Better::Lower).depends_on(OF_A_LOSS).chart("Loss");
const PERPLEXITY: Metric = Metric { name: "eval.perplexity", chart: None, ..LOSS };
const ACCURACY: Metric = Metric::new("eval.accuracy", Unit::Fraction)
    .better(Better::Higher)
    .depends_on(HELD_OUT)
    .chart("Accuracy");
const AGREEMENT: Metric = Metric { name: "eval.top1_agreement", ..ACCURACY };
pub const SLOT_ACCURACY: Metric = Metric { name: "eval.slot_*.accuracy", chart: None, ..ACCURACY }.detail();
pub const COVERAGE: Metric = Metric { name: "eval.vocabulary_coverage", chart: None, ..ACCURACY };
const EXPERTS_IN_USE: Metric =
    Metric::new("eval.experts_in_use", Unit::Number).depends_on(HELD_OUT).chart("Experts in use");

pub struct HeldOutLoss;

impl Evaluation for HeldOutLoss {
    fn name(&self) -> &'static str {
        "eval"
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![LOSS, PERPLEXITY, ACCURACY, AGREEMENT, SLOT_ACCURACY, COVERAGE, EXPERTS_IN_USE]
    }

    fn detail(&self, setup: &EvalSetup) -> String {
        if setup.has_target { "loss and top-1 agreement" } else { "loss" }.into()
    }

    fn names(&self, setup: &EvalSetup) -> Vec<String> {
        let some = [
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

    fn covers_averages(&self) -> bool {
        true
    }

    fn cost(&self, setup: &EvalSetup, work: &Workload) -> Cost {
        let batch_size = setup.batch_size as f64;
        let samples = setup.config.batches.map_or(work.samples, |batches| batches as f64 * batch_size);
        let logits = logits_bytes(
            work.backend,
            batch_size * work.model.outputs,
            work.model.vocab_size,
            work.target.vocab_size,
        );
        Cost {
            flops: samples * (work.model.flops + work.target.flops),
            memory: ALLOCATOR_SLACK * logits,
            disk: 0.0,
        }
    }

    fn run(&self, context: &EvalContext, model: &dyn Model) -> Result<Metrics> {
        let tally = score(context, model)?;
        if tally.is_empty() {
            return Err(Error::input("no held-out answer is long enough for this draft to predict")
                .hint("it needs two labelled tokens in a row; hold out more")
                .key("eval"));
        }
        let loss = tally.loss("cross_entropy");
        let mut metrics =
            Metrics::from([LOSS.is(loss), PERPLEXITY.is(loss.exp()), ACCURACY.is(tally.accuracy())]);
        metrics.extend(context.teacher.map(|_| AGREEMENT.is(tally.agreement())));
        metrics.extend(model.head().vocabulary.as_ref().map(|_| COVERAGE.is(tally.coverage())));
        metrics.extend(tally.experts_in_use().map(|count| EXPERTS_IN_USE.is(count)));
        metrics.extend(tally.accuracy_by_slot().map(|(slot, share)| (SLOT_ACCURACY.of_slot(slot), share)));
        Ok(metrics)
    }
}

fn score(context: &EvalContext, model: &dyn Model) -> Result<Tally> {
    let &EvalContext { setup, data, teacher, backend, ranks, key, monitor, .. } = context;
    let sampler = Sampler::new(setup.config.order, data.len(), setup.batch_size, Some(false), key)?;
    let count = setup.config.batches.unwrap_or(sampler.steps_per_epoch());
    let task = monitor.task("evaluate", monitor::Unit::Items, 0, count as u64);
    let batches = sampler.batches().take(count);
    let batches =
        batches.scan(0, |first, picks| Some(Ok((std::mem::replace(first, *first + picks.len()), picks))));
    let losses = Losses::new(&LossConfig::default().parts(), key);
    // A recurrent state starts from zero, and is the evaluation's own.
    let mut state = RecurrentState::default();
    let score_batch = |(first, picks): &(usize, Vec<Pick>)| {
        let batch: &Batch = &data.gather(picks.iter().copied())?;
        let rows = &model.rows(batch, Draws { key: key.purpose("rows"), first: *first });
        if rows.is_empty() {
            return Ok(Tally::default());
        }
        let theirs = TeacherOutputs::of(teacher, &setup.drafting.target_layers, true, batch, rows)?;
        let pass = Pass { batch, rows, features: theirs.features.as_ref(), guesses: &[], state: &state };
        let predictions = model.forward(&Tape::new(backend, false), &pass)?;
        let (scores, _) =
            losses.score(model.head(), &predictions, &pass, theirs.predictions.as_ref(), None)?;
        state = predictions.state;
        scores.read()
    };
    let sharing = if setup.is_recurrent { &Ranks::single() } else { ranks };
    let mut tally = Tally::default();
    let mut done = 0;
    sharing.share(monitor, batches, score_batch, |_, more| {
        tally.add(&more);
        done += 1;
        task.advance(done);
        // Ranks that each read all batches still stop together.
        if setup.is_recurrent { ranks.proceed(monitor) } else { Ok(()) }
    })?;
    Ok(tally)
}
