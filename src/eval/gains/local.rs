//! Measuring drafts by really decoding with them.

use std::time::Instant;

use super::figures::{Gain, Measurements, Timing, groups};
use crate::data::Sample;
use crate::error::Result;
use crate::generate::Generator;
use crate::monitor::Unit;

/// The gain of each of the `drafted` generators over the `plain` one, with so many sequences at a time. They take
/// turns on each group of prompts, also at going first, so that a busy moment slows them all.
pub fn measure(
    plain: Generator,
    drafted: &[Generator],
    prompts: &[Sample],
    batch_size: usize,
) -> Result<Vec<Gain>> {
    let sides = [&plain].into_iter().chain(drafted);
    let sides = Vec::from_iter(sides.map(|side| Generator {
        max_batch_size: batch_size,
        whole_rounds: true,
        ..*side
    }));
    for side in &sides {
        Generator { max_new_tokens: side.max_new_tokens.min(3), ..*side }.generate(&prompts[..1], 0)?;
    }
    let groups = groups(prompts.len(), batch_size);
    let task =
        plain.monitor.task(format!("decode {batch_size} at a time"), Unit::Items, 0, groups.len() as u64);
    let mut all = vec![Measurements::default(); sides.len()];
    for (number, (pass, group)) in groups.into_iter().enumerate() {
        for side in (0..sides.len()).map(|turn| (number + turn) % sides.len()) {
            let start = Instant::now();
            let completions = sides[side].generate(&prompts[group.clone()], group.start)?;
            let tokens = completions.iter().map(|own| own.ids.len() as f64).sum();
            all[side].timings.push(Timing { tokens, seconds: start.elapsed().as_secs_f64() });
            let rounds = completions.iter().filter(|_| pass == 0).map(|own| {
                let count = own.accepted.len();
                ((count + own.accepted.iter().sum::<usize>()) as f64, count as f64)
            });
            all[side].rounds.extend(rounds);
        }
        task.advance(number as u64 + 1);
    }
    Ok(all[1..].iter().map(|own| own.gain(&all[0].timings)).collect())
}
