//! The wall-clock speed-up of decoding one prompt at a time with a draft.

use std::time::Instant;

use crate::decode::{Completion, Generator};
use crate::error::Result;
use crate::monitor::Unit;
use crate::types::{Metrics, Sample};

/// Enough rounds for a steady median.
const PROBE_ROUNDS: usize = 7;
/// The probes read only the end of a prompt, since a long prefill would cost more than their rounds.
const PROBE_TOKENS: usize = 64;

/// `rounds` are the tokens committed by each round of `drafted` on the held-out prompts.
pub fn measure(drafted: Generator, prompts: &[Sample], rounds: &[usize]) -> Result<Metrics> {
    let Some((draft, most)) = drafted.draft else { return Ok(Metrics::new()) };
    let with = |count: usize| Generator { draft: Some((draft, count)), ..drafted };
    let task = drafted.monitor.task("time decoding", Unit::Items, 0, prompts.len() as u64);

    // With fewer proposals a round commits at most one more than their number, and costs less.
    let first = &prompts[0].tokens;
    let short = [Sample::unlabelled(first[first.len().saturating_sub(PROBE_TOKENS)..].into())];
    let mut best = (1, 0.0);
    for count in 1..=most {
        let tokens = rounds.iter().map(|&committed| committed.min(count + 1)).sum::<usize>() as f64
            / rounds.len() as f64;
        let probe = Generator {
            max_new_tokens: 1 + (count + 1) + (PROBE_ROUNDS as f64 * tokens) as usize,
            stop_tokens: &[],
            ..with(count)
        };
        let rate = tokens / seconds_per_round(&probe.generate(&short, 0, &|_| {})?[0]);
        if rate > best.1 {
            best = (count, rate);
        }
    }

    // Both ways take turns, so that a busy moment slows both. Prefills are included.
    let mut totals = [(0, 0.0); 2];
    for (index, prompt) in prompts.iter().enumerate() {
        for (generator, (tokens, seconds)) in
            [Generator { draft: None, ..drafted }, with(best.0)].iter().zip(&mut totals)
        {
            let start = Instant::now();
            *tokens += generator.generate(std::slice::from_ref(prompt), index, &|_| {})?[0].ids.len();
            *seconds += start.elapsed().as_secs_f64();
        }
        task.advance(index as u64 + 1);
    }
    let [plain, speculative] = totals.map(|(tokens, seconds)| tokens as f64 / seconds);
    Ok(Metrics::from([
        ("eval.speedup".into(), speculative / plain),
        ("eval.speedup_draft_tokens".into(), best.0 as f64),
        ("perf.plain_decode_tokens_per_second".into(), plain),
        ("perf.draft_decode_tokens_per_second".into(), speculative),
    ]))
}

fn seconds_per_round(completion: &Completion) -> f64 {
    let mut gaps: Vec<f64> = completion.times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort_by(f64::total_cmp);
    gaps.get(gaps.len() / 2).copied().unwrap_or(f64::INFINITY)
}
