//! `[eval.speculative]`: the acceptance length, from real speculative decoding.

use super::evaluation::{EvalContext, EvalSetup, Evaluation, Workload};
use super::speed;
pub use super::speed::{DECODER_SPEEDUP, SPEEDUP, SPEEDUP_DRAFT_TOKENS, SPEEDUP_HIGH, SPEEDUP_LOW};
use crate::cost::Cost;
use crate::data::{Batch, Sample};
use crate::error::Result;
use crate::flow::Flow;
use crate::generate::{Completion, Generator, batch_state_bytes, sampling_limit};
use crate::metric::Basis::{Decoding, DraftTokens, HeldOutSamples, Target};
use crate::metric::{Better, Metric, Metrics, Unit};
use crate::models::{CONFIDENCE, Model, StatesRequest, logits_bytes};
use crate::monitor;

pub const ACCEPTANCE_LENGTH: Metric = Metric::new("eval.acceptance_length", Unit::Number)
    .better(Better::Higher)
    .depends_on(&[HeldOutSamples, Target, Decoding, DraftTokens])
    .chart("Acceptance length");
pub const SLOT_ACCEPTANCE: Metric = Metric::new("eval.slot_*.acceptance", Unit::Fraction)
    .better(Better::Higher)
    .depends_on(ACCEPTANCE_LENGTH.depends_on)
    .detail();
/// The acceptance length at the number of draft tokens that the speed-up was timed with.
pub const TIMED_ACCEPTANCE_LENGTH: Metric =
    Metric { name: "eval.speedup_acceptance_length", ..SPEEDUP }.detail();
/// The fraction of answers that hit a length limit before a stop token.
const ANSWERS_CUT: Metric = Metric::new("eval.answers_cut", Unit::Fraction).depends_on(SPEEDUP.depends_on);

pub struct Acceptance;

fn min_confidence(setup: &EvalSetup) -> f32 {
    setup.config.speculative.as_ref().map_or(0.0, |config| config.min_confidence as f32)
}

fn timed_prompts(setup: &EvalSetup) -> usize {
    setup.config.speculative.as_ref().map_or(0, |config| config.timed_prompts)
}

impl Evaluation for Acceptance {
    fn name(&self) -> &'static str {
        "eval.speculative"
    }

    fn metrics(&self) -> Vec<Metric> {
        [ACCEPTANCE_LENGTH, SLOT_ACCEPTANCE, TIMED_ACCEPTANCE_LENGTH, ANSWERS_CUT]
            .into_iter()
            .chain(speed::METRICS)
            .collect()
    }

    fn is_wanted(&self, setup: &EvalSetup) -> bool {
        setup.config.speculative.is_some()
    }

    fn detail(&self, setup: &EvalSetup) -> String {
        format!("{} draft tokens", setup.draft_tokens)
    }

    fn names(&self, setup: &EvalSetup) -> Vec<String> {
        let mut names = vec![ACCEPTANCE_LENGTH.name.into(), ANSWERS_CUT.name.into()];
        names.extend((0..setup.draft_tokens).map(|slot| SLOT_ACCEPTANCE.of_slot(slot)));
        names.extend((timed_prompts(setup) > 0).then(|| SPEEDUP.name.into()));
        names
    }

    fn needs(&self, setup: &EvalSetup) -> Vec<Flow> {
        let confidence = (min_confidence(setup) > 0.0).then_some(Flow::Output(CONFIDENCE));
        [Flow::TargetDecoding].into_iter().chain(confidence).collect()
    }

    fn revision(&self, _: &EvalSetup) -> u32 {
        2
    }

    fn cost(&self, setup: &EvalSetup, work: &Workload) -> Cost {
        // The target also processes rejected proposals: all of them for an untrained draft, and few for a trained
        // one.
        let proposals = 0.6 * setup.draft_tokens as f64 * work.shape.labels / work.shape.tokens;
        // With known answers, the target runs only where the last round goes past the end of one.
        let reads = if setup.knows_answers { 0.5 } else { 1.0 + proposals };
        let vocab = work.target.vocab_size;
        // Besides the distributions, sampling holds one chunk each of logits, probabilities and a copy of those.
        let sampling_bytes =
            match setup.config.speculative.as_ref().is_some_and(|config| config.temperature > 0.0) {
                true => 2.5 * sampling_limit(work.backend, vocab, setup.draft_tokens).1 as f64,
                false => logits_bytes(work.backend, work.samples * (setup.draft_tokens + 1) as f64, vocab, 0),
            };
        let decoding = Cost {
            flops: work.samples * reads * 1.2 * work.target.flops,
            // The draft's own state and the hidden states that it reads add about a seventh.
            memory: 1.15
                * batch_state_bytes(
                    work.backend,
                    work.target.state_bytes,
                    work.samples,
                    work.target.weight_bytes,
                )
                + sampling_bytes,
            disk: 0.0,
        };
        [decoding, speed::cost((timed_prompts(setup) as f64).min(work.samples), work)].into_iter().sum()
    }

    fn run(&self, context: &EvalContext, model: &dyn Model) -> Result<Metrics> {
        let &EvalContext { setup, data, ranks, key, monitor, .. } = context;
        let engine = context.engine.expect("the graph supplies what an evaluation needs");
        let generator = Generator {
            draft: Some((model, setup.draft_tokens)),
            min_confidence: min_confidence(setup),
            temperature: setup.config.speculative.as_ref().map_or(0.0, |config| config.temperature as f32),
            ..engine.generator(setup.max_new_tokens, key.purpose("speculative"), monitor)
        };
        let (rounds, cut) = decode(context, generator)?;
        if rounds.is_empty() {
            monitor.warn("every held-out answer ended at its first token, so there is no acceptance length");
            return Ok(Metrics::new());
        }
        let mut metrics = Metrics::from([
            ACCEPTANCE_LENGTH.is(mean(&rounds)),
            ANSWERS_CUT.is(cut as f64 / data.len() as f64),
        ]);
        for slot in 0..setup.draft_tokens {
            let accepted = rounds.iter().filter(|&&tokens| tokens > slot + 1).count();
            metrics.insert(SLOT_ACCEPTANCE.of_slot(slot), accepted as f64 / rounds.len() as f64);
        }
        let Some(target) = context.timed_target.filter(|_| timed_prompts(setup) > 0) else {
            return Ok(metrics);
        };
        if ranks.is_main() {
            let samples: Vec<Sample> = data.gather(0..timed_prompts(setup).min(data.len()))?;
            let prompts = Vec::from_iter(samples.into_iter().map(Sample::into_prompt));
            metrics.extend(speed::measure(generator, &prompts, &rounds, target, context.backend)?);
        }
        let timed =
            ranks.broadcast(metrics.get(SPEEDUP_DRAFT_TOKENS.name).map_or(0, |&count| count as usize))?;
        let rounds = match timed == setup.draft_tokens {
            true => rounds,
            false => decode(context, Generator { draft: Some((model, timed)), ..generator })?.0,
        };
        metrics.extend([TIMED_ACCEPTANCE_LENGTH.is(mean(&rounds))]);
        Ok(metrics)
    }
}

fn mean(rounds: &[usize]) -> f64 {
    rounds.iter().sum::<usize>() as f64 / rounds.len() as f64
}

/// Returns the tokens of each round, and the number of answers that hit a length limit. A round counts the accepted
/// proposals and the target's bonus token, even past the answer's end, as vLLM and llama.cpp do.
fn decode(context: &EvalContext, generator: Generator) -> Result<(Vec<usize>, usize)> {
    let &EvalContext { setup, data, ranks, monitor, .. } = context;
    let layers = &setup.drafting.target_layers;
    let mut whole_rounds = Vec::new();
    let mut all_rounds = Vec::new();
    let mut cut = 0;
    let task = monitor.task("measuring the acceptance length", monitor::Unit::Items, 0, data.len() as u64);
    let features = |sample: &Sample| {
        let Some(teacher) = context.teacher.filter(|_| !layers.is_empty()) else { return Ok(None) };
        let tokens = &[sample.tokens.len() as u32 - 2];
        let request = StatesRequest { tokens, last: false, layers };
        Ok(teacher.hidden_states(&Batch::from_iter([sample.clone()]), request)?.features)
    };
    let knows_answers = setup.knows_answers && (layers.is_empty() || context.teacher.is_some());
    let generator =
        Generator { whole_rounds: true, known_answers: knows_answers.then_some(&features), ..generator };
    generator.answer_all(ranks, data, 0, &|done| task.advance(done), |_, completions| {
        for Completion { ids, rounds, accepted, .. } in completions {
            cut += usize::from(ids.last().is_none_or(|last| !generator.stop_tokens.contains(last)));
            whole_rounds.extend(accepted.iter().map(|accepted| accepted + 1));
            all_rounds.extend(rounds);
        }
        Ok(())
    })?;
    // The context may leave no room for a whole round.
    Ok((if whole_rounds.is_empty() { all_rounds } else { whole_rounds }, cut))
}
