//! `eval.streak`: how many tokens in a row a free-running draft agrees with the target's argmax on held-out text. It
//! is only a proxy for the acceptance length, since the target reads the held-out text and not the draft's tokens.

use super::evaluation::{EvalContext, EvalSetup, Evaluation, Workload};
use crate::cost::Cost;
use crate::error::Result;
use crate::flow::Flow;
use crate::generate::argmax_tokens;
use crate::metric::Basis::{HeldOutSamples, Labels, Predictions, Target};
use crate::metric::{Better, Metric, Metrics, Unit};
use crate::models::{DraftRequest, Feed, Model};
use crate::monitor;

const STREAK: Metric = Metric::new("eval.streak", Unit::Number)
    .better(Better::Higher)
    .depends_on(&[HeldOutSamples, Labels, Target, Predictions])
    .chart("Acceptance length");
const FIRST_ACCURACY: Metric = Metric::new("eval.first_accuracy", Unit::Fraction)
    .better(Better::Higher)
    .depends_on(&[HeldOutSamples, Labels, Target]);
/// The number of positions from which the draft starts.
const ANCHORS: usize = 256;
/// The anchors come from at most this many samples, since the target must run on each.
const SAMPLES: usize = 32;
/// Most streaks end within this many tokens. Only the others are drafted again at full length.
const FIRST_TRY: usize = 4;

pub struct Streak;

impl Evaluation for Streak {
    fn name(&self) -> &'static str {
        "eval streak"
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![STREAK, FIRST_ACCURACY]
    }

    fn is_wanted(&self, setup: &EvalSetup) -> bool {
        setup.has_held_out && !setup.drafting.target_layers.is_empty()
    }

    fn needs(&self, _: &EvalSetup) -> Vec<Flow> {
        vec![Flow::TargetDecoding]
    }

    fn cost(&self, _: &EvalSetup, work: &Workload) -> Cost {
        Cost { flops: work.samples.min(SAMPLES as f64) * 1.5 * work.target.flops, ..Cost::default() }
    }

    fn run(&self, context: &EvalContext, model: &dyn Model) -> Result<Metrics> {
        let streaks = streaks(context, model)?;
        if streaks.is_empty() {
            return Ok(Metrics::new());
        }
        let mean = |total: usize| total as f64 / streaks.len() as f64;
        let nonzero = streaks.iter().filter(|&&streak| streak > 0).count();
        Ok([STREAK.is(mean(streaks.iter().sum())), FIRST_ACCURACY.is(mean(nonzero))].into())
    }
}

fn streaks(context: &EvalContext, model: &dyn Model) -> Result<Vec<usize>> {
    let &EvalContext { data, ranks, key, monitor, .. } = context;
    let target = &context.engine.expect("the graph supplies what an evaluation needs").model;
    let drafting = model.drafting();
    let count = SAMPLES.min(data.len());
    let mut streaks = Vec::new();
    let task = monitor.task("measuring the draft's streak", monitor::Unit::Items, 0, count as u64);
    let streaks_of_sample = |&number: &usize| {
        let mut streaks = Vec::new();
        let mut samples = [data.get(number * data.len() / count)?];
        samples[0].truncate(target.max_positions());
        let text = &samples[0].tokens;
        let labelled = &samples[0].labelled;
        let all = Vec::from_iter((2..text.len()).filter(|&at| labelled[at]).map(|at| at - 2));
        let draws = ANCHORS * number / count..ANCHORS * (number + 1) / count;
        let mut anchors = Vec::from_iter(
            draws.filter_map(|draw| all.get(key.purpose("streak").with(draw).below(all.len())).copied()),
        );
        anchors.sort_unstable();
        let Some(&first) = anchors.first() else { return Ok(streaks) };

        let mut session = target.start_decoding(&samples, &[text.len()], &drafting.target_layers)?;
        let states = session.advance(&[Feed {
            sequence: 0,
            tokens: text,
            committed: text.len(),
            outputs: text.len() - first,
        }])?;
        let target_argmax = argmax_tokens(target.head(), &states)?;
        let mut drafter = model.drafter(&samples, &[text.len() + drafting.slots])?;
        for anchor in anchors {
            let tokens = [&text[..=anchor], &[target_argmax[anchor - first]]].concat();
            let expected = &target_argmax[anchor - first + 1..];
            let mut streak = |count: usize| {
                let mut drafted = Vec::new();
                drafter.propose(
                    &[DraftRequest { sequence: 0, tokens: &tokens, count, min_confidence: 0.0 }],
                    &|spans| session.features(spans),
                    &mut |head, states, _| {
                        argmax_tokens(head, states).inspect(|chosen| drafted.extend(chosen.iter().copied()))
                    },
                )?;
                Result::<_>::Ok(drafted.iter().zip(expected).take_while(|(a, b)| a == b).count())
            };
            let short = streak(FIRST_TRY.min(drafting.slots))?;
            streaks.push(if short == FIRST_TRY { streak(drafting.slots)? } else { short });
        }
        Ok(streaks)
    };
    ranks.share(monitor, (0..count).map(Ok), streaks_of_sample, |number, more: Vec<usize>| {
        streaks.extend(more);
        task.advance(number as u64 + 1);
        Ok(())
    })?;
    Ok(streaks)
}
