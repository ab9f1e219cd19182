//! The wall-clock speed-up of decoding one prompt at a time with a draft. For speech it is counted from the
//! clip's samples to the last token, so the encoder is part of both sides.

use std::time::Instant;

use super::evaluation::{HELD_OUT, Workload};
use crate::cost::{BYTE_FLOPS, Cost};
use crate::data::Sample;
use crate::error::Result;
use crate::generate::{Completion, Generator};
use crate::metric::{Better, Metric, Metrics, Unit};
use crate::models::{AudioProcessor, BaseModel};
use crate::monitor;
use crate::ops::Backend;

pub const SPEEDUP: Metric =
    Metric::new("eval.speedup", Unit::Number).better(Better::Higher).depends_on(HELD_OUT).timing();
/// Without the audio encoder.
pub const DECODER_SPEEDUP: Metric = Metric { name: "eval.speedup_decoder", ..SPEEDUP };
pub const SPEEDUP_DRAFT_TOKENS: Metric = Metric::new("eval.speedup_draft_tokens", Unit::Count).timing();
const PLAIN_RATE: Metric = Metric::new("perf.plain_decode_tokens_per_second", Unit::Number).timing();
const DRAFT_RATE: Metric = Metric::new("perf.draft_decode_tokens_per_second", Unit::Number).timing();
const ENCODER_SECONDS: Metric = Metric::new("perf.encoder_seconds_per_clip", Unit::Number).timing();
pub const METRICS: [Metric; 6] =
    [SPEEDUP, DECODER_SPEEDUP, SPEEDUP_DRAFT_TOKENS, PLAIN_RATE, DRAFT_RATE, ENCODER_SECONDS];

/// Enough rounds for a steady median.
const PROBE_ROUNDS: usize = 7;
/// The probes read only the end of a prompt, since a long prefill would cost more than their rounds.
const PROBE_TOKENS: usize = 64;

pub fn cost(prompts: f64, work: &Workload) -> Cost {
    let Some(target) = work.timed_target.filter(|_| prompts > 0.0) else { return Cost::default() };
    let encoder = target.encoder_cost(work.backend).unwrap_or_default();
    let decoding = work.shape.labels * work.target.weight_bytes * BYTE_FLOPS + work.target.flops;
    Cost { flops: prompts * (2.0 * decoding + encoder.flops), ..encoder }
}

/// `rounds` are the tokens committed by each round of `drafted` on the held-out prompts.
pub fn measure(
    drafted: Generator,
    prompts: &[Sample],
    rounds: &[usize],
    target: &BaseModel,
    backend: &Backend,
) -> Result<Metrics> {
    let Some((draft, most)) = drafted.draft else { return Ok(Metrics::new()) };
    let task = drafted.monitor.task("time decoding", monitor::Unit::Items, 0, prompts.len() as u64);
    let count = fastest_count(drafted, most, &prompts[0], rounds)?;
    let sides = [Generator { draft: None, ..drafted }, Generator { draft: Some((draft, count)), ..drafted }];
    let processor = prompts[0].audio().map(|_| AudioProcessor::load(target, backend)).transpose()?;

    // The sides take turns, so that a busy moment slows both. Prefills are included.
    let mut totals = [(0, 0.0); 2];
    let mut encoder_seconds = 0.0;
    for (index, prompt) in prompts.iter().enumerate() {
        if let (Some(processor), Some(encoded), Some(audio)) = (&processor, prompt.audio(), &target.audio) {
            // The encoder pads a clip to whole windows, and takes as long whatever those hold.
            let windows = encoded.dim(0)?.div_ceil(audio.output_shape()[0]);
            let silence = vec![0.0; windows * audio.window_samples()];
            let start = Instant::now();
            processor.encode(&silence)?;
            encoder_seconds += start.elapsed().as_secs_f64();
        }
        for (generator, (tokens, seconds)) in sides.iter().zip(&mut totals) {
            let start = Instant::now();
            *tokens += generator.generate(std::slice::from_ref(prompt), index, &|_| {})?[0].ids.len();
            *seconds += start.elapsed().as_secs_f64();
        }
        task.advance(index as u64 + 1);
    }
    let rates = |extra: f64| totals.map(|(tokens, seconds)| tokens as f64 / (seconds + extra));
    let [plain, speculative] = rates(0.0);
    let [whole_plain, whole_speculative] = rates(encoder_seconds);
    let mut metrics = Metrics::from([
        SPEEDUP.is(whole_speculative / whole_plain),
        SPEEDUP_DRAFT_TOKENS.is(count as f64),
        PLAIN_RATE.is(plain),
        DRAFT_RATE.is(speculative),
    ]);
    if processor.is_some() {
        metrics.extend([
            DECODER_SPEEDUP.is(speculative / plain),
            ENCODER_SECONDS.is(encoder_seconds / prompts.len() as f64),
        ]);
    }
    Ok(metrics)
}

/// The number of proposals that decodes fastest. With fewer, a round commits at most one more than their
/// number, and costs less.
fn fastest_count(drafted: Generator, most: usize, prompt: &Sample, rounds: &[usize]) -> Result<usize> {
    let end = prompt.tokens[prompt.tokens.len().saturating_sub(PROBE_TOKENS)..].to_vec();
    let short = [Sample { encoder_states: prompt.encoder_states.clone(), ..Sample::unlabelled(end) }];
    let mut best = (1, 0.0);
    for count in 1..=most {
        let tokens = rounds.iter().map(|&committed| committed.min(count + 1)).sum::<usize>() as f64
            / rounds.len() as f64;
        let probe = Generator {
            draft: drafted.draft.map(|(draft, _)| (draft, count)),
            max_new_tokens: 1 + (count + 1) + (PROBE_ROUNDS as f64 * tokens) as usize,
            stop_tokens: &[],
            ..drafted
        };
        let rate = tokens / seconds_per_round(&probe.generate(&short, 0, &|_| {})?[0]);
        if rate > best.1 {
            best = (count, rate);
        }
    }
    Ok(best.0)
}

fn seconds_per_round(completion: &Completion) -> f64 {
    let mut gaps: Vec<f64> = completion.times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort_by(f64::total_cmp);
    gaps.get(gaps.len() / 2).copied().unwrap_or(f64::INFINITY)
}
