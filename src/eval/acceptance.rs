//! `[eval.speculative]`: the acceptance length, from real speculative decoding.

use super::evaluation::{EvalContext, EvalSetup, Evaluation, HELD_OUT, Workload};
use super::speed;
pub use super::speed::{DECODER_SPEEDUP, SPEEDUP, SPEEDUP_DRAFT_TOKENS};
use crate::cost::Cost;
use crate::data::Sample;
use crate::error::Result;
use crate::flow::Flow;
use crate::generate::{Generator, batch_state_bytes};
use crate::metric::{Better, Metric, Metrics, Unit};
use crate::models::Model;
use crate::monitor;

pub const ACCEPTANCE_LENGTH: Metric = Metric::new("eval.acceptance_length", Unit::Number)
    .better(Better::Higher)
    .depends_on(HELD_OUT)
    .chart("Acceptance length");
pub const SLOT_ACCEPTANCE: Metric = Metric::new("eval.slot_*.acceptance", Unit::Fraction)
    .better(Better::Higher)
    .depends_on(HELD_OUT)
    .detail();

pub struct Acceptance;

fn timed_prompts(setup: &EvalSetup) -> usize {
    setup.config.speculative.as_ref().map_or(0, |config| config.timed_prompts)
}

impl Evaluation for Acceptance {
    fn name(&self) -> &'static str {
        "eval.speculative"
    }

    fn metrics(&self) -> Vec<Metric> {
        [ACCEPTANCE_LENGTH, SLOT_ACCEPTANCE].into_iter().chain(speed::METRICS).collect()
    }

    fn is_wanted(&self, setup: &EvalSetup) -> bool {
        setup.config.speculative.is_some()
    }

    fn detail(&self, setup: &EvalSetup) -> String {
        format!("{} draft tokens", setup.draft_tokens)
    }

    fn names(&self, setup: &EvalSetup) -> Vec<String> {
        let mut names = vec![ACCEPTANCE_LENGTH.name.into()];
        names.extend((0..setup.draft_tokens).map(|slot| SLOT_ACCEPTANCE.of_slot(slot)));
        names.extend((timed_prompts(setup) > 0).then(|| SPEEDUP.name.into()));
        names
    }

    fn needs(&self, _: &EvalSetup) -> Vec<Flow> {
        vec![Flow::TargetDecoding]
    }

    fn cost(&self, setup: &EvalSetup, work: &Workload) -> Cost {
        // An untrained draft has every proposal read in vain, and a trained one few of them.
        let reads = 1.0 + 0.6 * setup.draft_tokens as f64 * work.shape.labels / work.shape.tokens;
        let decoding = Cost {
            flops: work.samples * reads * 1.2 * work.target.flops,
            // The draft's own state and the hidden states that it reads add about a seventh.
            memory: 1.15 * batch_state_bytes(work.backend, work.target.state_bytes, work.samples),
            disk: 0.0,
        };
        [decoding, speed::cost((timed_prompts(setup) as f64).min(work.samples), work)].into_iter().sum()
    }

    fn run(&self, context: &EvalContext, model: &dyn Model) -> Result<Metrics> {
        let &EvalContext { setup, data, ranks, key, monitor, .. } = context;
        let engine = context.engine.expect("the graph supplies what an evaluation needs");
        let generator = Generator {
            draft: Some((model, setup.draft_tokens)),
            temperature: setup.config.speculative.as_ref().map_or(0.0, |config| config.temperature as f32),
            ..engine.generator(setup.max_new_tokens, key.purpose("speculative"), monitor)
        };
        let mut rounds = Vec::new();
        let task = monitor.task("decode with the draft", monitor::Unit::Items, 0, data.len() as u64);
        generator.answer_all(ranks, data, 0, &|done| task.advance(done), |_, completions| {
            rounds.extend(completions.into_iter().flat_map(|completion| completion.rounds));
            Ok(())
        })?;
        drop(task);
        if rounds.is_empty() {
            monitor.warn("every held-out answer ended at its first token, so there is no acceptance length");
            return Ok(Metrics::new());
        }
        let mean = |total: usize| total as f64 / rounds.len() as f64;
        let mut metrics = Metrics::from([ACCEPTANCE_LENGTH.is(mean(rounds.iter().sum()))]);
        for slot in 0..setup.draft_tokens {
            let accepted = rounds.iter().filter(|&&committed| committed > slot + 1).count();
            metrics.insert(SLOT_ACCEPTANCE.of_slot(slot), mean(accepted));
        }
        if let Some(target) = context.timed_target.filter(|_| ranks.is_main() && timed_prompts(setup) > 0) {
            let samples: Vec<Sample> = data.gather(0..timed_prompts(setup).min(data.len()))?;
            let prompts = Vec::from_iter(samples.into_iter().map(Sample::into_prompt));
            metrics.extend(speed::measure(generator, &prompts, &rounds, target, context.backend)?);
        }
        Ok(metrics)
    }
}
