//! The wall-clock speed-up from a draft, at batch size 1. For speech it runs from the audio samples to the last
//! token, so the encoder's time counts with and without the draft.

use std::time::Instant;

use super::evaluation::Workload;
use super::timings::{Timings, median};
use crate::cost::{BYTE_FLOPS, Cost};
use crate::data::Sample;
use crate::error::Result;
use crate::generate::{Completion, Generator};
use crate::metric::Basis::{Decoding, HeldOutSamples, Target};
use crate::metric::{Better, Metric, Metrics, Unit};
use crate::models::{AudioProcessor, BaseModel};
use crate::monitor;
use crate::ops::Backend;

pub const SPEEDUP: Metric = Metric::new("eval.speedup", Unit::Number)
    .better(Better::Higher)
    .depends_on(&[HeldOutSamples, Target, Decoding])
    .timing();
/// The ends of its 95% confidence interval.
pub const SPEEDUP_LOW: Metric = Metric { name: "eval.speedup_low", ..SPEEDUP }.detail();
pub const SPEEDUP_HIGH: Metric = Metric { name: "eval.speedup_high", ..SPEEDUP }.detail();
/// Without the audio encoder.
pub const DECODER_SPEEDUP: Metric = Metric { name: "eval.speedup_decoder", ..SPEEDUP };
pub const SPEEDUP_DRAFT_TOKENS: Metric = Metric::new("eval.speedup_draft_tokens", Unit::Count).timing();
const PLAIN_THROUGHPUT: Metric = Metric::new("perf.plain_decode_tokens_per_second", Unit::Number).timing();
const DRAFT_THROUGHPUT: Metric = Metric::new("perf.draft_decode_tokens_per_second", Unit::Number).timing();
const ENCODER_SECONDS: Metric = Metric::new("perf.encoder_seconds_per_clip", Unit::Number).timing();
pub const METRICS: [Metric; 8] = [
    SPEEDUP,
    SPEEDUP_LOW,
    SPEEDUP_HIGH,
    DECODER_SPEEDUP,
    SPEEDUP_DRAFT_TOKENS,
    PLAIN_THROUGHPUT,
    DRAFT_THROUGHPUT,
    ENCODER_SECONDS,
];

/// Timing repeats until the confidence interval is within this fraction of the speed-up, or one of the limits below
/// is reached.
const PRECISION: f64 = 0.02;
const MAX_PASSES: usize = 16;
const MAX_SECONDS: f64 = 60.0;
/// To find the fastest number of draft tokens, each is probed for this many rounds in this many interleaved passes.
const PROBE_ROUNDS: usize = 4;
const PROBE_PASSES: usize = 3;
/// The probes read only the end of a prompt, since a long prefill would cost more than their rounds.
const PROBE_TOKENS: usize = 64;

pub fn cost(prompts: f64, work: &Workload) -> Cost {
    let Some(target) = work.timed_target.filter(|_| prompts > 0.0) else { return Cost::default() };
    let encoder = target.encoder_cost(work.backend).unwrap_or_default();
    let decoding = work.shape.labels * work.target.weight_bytes * BYTE_FLOPS + work.target.flops;
    Cost { flops: prompts * (4.0 * decoding + encoder.flops), ..encoder }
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
    let task = drafted.monitor.task("measuring the speed-up", monitor::Unit::Items, 0, 0);
    let count = fastest_draft_tokens(drafted, most, &prompts[0], rounds)?;
    let sides = [Generator { draft: None, ..drafted }, Generator { draft: Some((draft, count)), ..drafted }];
    let processor = prompts[0].audio().map(|_| AudioProcessor::load(target, backend)).transpose()?;

    let mut encoder_seconds = 0.0;
    for prompt in prompts {
        if let (Some(processor), Some(encoded), Some(audio)) = (&processor, prompt.audio(), &target.audio) {
            // The encoder pads a clip to whole windows, and takes as long whatever those hold.
            let windows = encoded.dim(0)?.div_ceil(audio.output_shape()[0]);
            let silence = vec![0.0; windows * audio.window_samples()];
            let start = Instant::now();
            processor.encode(&silence)?;
            encoder_seconds += start.elapsed().as_secs_f64();
        }
    }

    // Side 0 is plain decoding and side 1 speculative. They alternate, also in who goes first, so that load on the
    // machine slows both. Prefill is included.
    let mut timings = Timings::new(prompts.len());
    let mut tokens = vec![[0; 2]; prompts.len()];
    let began = Instant::now();
    for pass in 0..MAX_PASSES {
        for (index, prompt) in prompts.iter().enumerate() {
            let mut seconds = [0.0; 2];
            for side in [(pass + index) % 2, (pass + index + 1) % 2] {
                let start = Instant::now();
                tokens[index][side] = sides[side].generate(std::slice::from_ref(prompt), index)?[0].ids.len();
                seconds[side] = start.elapsed().as_secs_f64();
            }
            timings.push(index, seconds);
            task.advance((pass * prompts.len() + index + 1) as u64);
        }
        if pass > 0 && (timings.margin() <= PRECISION || began.elapsed().as_secs_f64() > MAX_SECONDS) {
            break;
        }
    }
    let seconds = timings.totals();
    let rate = |side: usize, seconds: f64| tokens.iter().map(|own| own[side]).sum::<usize>() as f64 / seconds;
    let [plain, speculative] = [0, 1].map(|side| rate(side, seconds[side]));
    // The speed-up if speculative decoding took `factor` times as long as measured.
    let speedup =
        |factor: f64| rate(1, factor * seconds[1] + encoder_seconds) / rate(0, seconds[0] + encoder_seconds);
    let mut metrics = Metrics::from([
        SPEEDUP.is(speedup(1.0)),
        SPEEDUP_LOW.is(speedup(timings.margin().exp())),
        SPEEDUP_HIGH.is(speedup((-timings.margin()).exp())),
        SPEEDUP_DRAFT_TOKENS.is(count as f64),
        PLAIN_THROUGHPUT.is(plain),
        DRAFT_THROUGHPUT.is(speculative),
    ]);
    if processor.is_some() {
        metrics.extend([
            DECODER_SPEEDUP.is(speculative / plain),
            ENCODER_SECONDS.is(encoder_seconds / prompts.len() as f64),
        ]);
    }
    Ok(metrics)
}

/// The number of draft tokens, up to `most`, that decodes fastest. Fewer make a round cheaper, but cap what it
/// commits at their number plus one.
fn fastest_draft_tokens(drafted: Generator, most: usize, prompt: &Sample, rounds: &[usize]) -> Result<usize> {
    let end = prompt.tokens[prompt.tokens.len().saturating_sub(PROBE_TOKENS)..].to_vec();
    let short = [Sample { encoder_states: prompt.encoder_states.clone(), ..Sample::unlabelled(end) }];
    let tokens = |count: usize| {
        rounds.iter().map(|&tokens| tokens.min(count + 1)).sum::<usize>() as f64 / rounds.len() as f64
    };
    let mut round_seconds = vec![Vec::new(); most];
    for count in (0..PROBE_PASSES).flat_map(|_| 1..=most) {
        let probe = Generator {
            draft: drafted.draft.map(|(draft, _)| (draft, count)),
            max_new_tokens: 2 + (PROBE_ROUNDS as f64 * tokens(count)) as usize,
            stop_tokens: &[],
            whole_rounds: true,
            ..drafted
        };
        let Completion { times, .. } = probe.generate(&short, 0)?.remove(0);
        round_seconds[count - 1].extend(times.windows(2).map(|pair| pair[1] - pair[0]));
    }
    let rates = (1..).zip(round_seconds).map(|(count, round_seconds)| {
        (count, median(round_seconds).map_or(0.0, |seconds| tokens(count) / seconds))
    });
    Ok(rates.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(1, |(count, _)| count))
}
