//! Measuring drafts by speculative decoding in runner itself.

use std::time::Instant;

use super::statistics::{Gain, Measurements, Timing, groups};
use crate::data::Sample;
use crate::error::Result;
use crate::generate::Generator;
use crate::monitor::Unit;

/// The gain of each `drafted` generator over the `plain` one. They take turns on each group of prompts, and rotate
/// who goes first, so that load on the machine slows them all alike.
pub fn measure(
    plain: Generator,
    drafted: &[Generator],
    prompts: &[Sample],
    batch_size: usize,
) -> Result<Vec<Gain>> {
    let generators = [&plain].into_iter().chain(drafted);
    let generators = Vec::from_iter(generators.map(|generator| Generator {
        max_batch_size: batch_size,
        whole_rounds: true,
        ..*generator
    }));
    // Warm up.
    for generator in &generators {
        Generator { max_new_tokens: generator.max_new_tokens.min(3), ..*generator }
            .generate(&prompts[..1], 0)?;
    }
    let groups = groups(prompts.len(), batch_size);
    let task = plain.monitor.task(
        format!("decoding (batch size {batch_size})"),
        Unit::Items,
        0,
        groups.len() as u64,
    );
    let mut all = vec![Measurements::default(); generators.len()];
    for (number, (pass, group)) in groups.into_iter().enumerate() {
        for index in (0..generators.len()).map(|turn| (number + turn) % generators.len()) {
            let start = Instant::now();
            let completions = generators[index].generate(&prompts[group.clone()], group.start)?;
            let tokens = completions.iter().map(|own| own.ids.len() as f64).sum();
            all[index].timings.push(Timing { tokens, seconds: start.elapsed().as_secs_f64() });
            let rounds = completions.iter().filter(|_| pass == 0).map(|own| {
                let count = own.accepted.len();
                ((count + own.accepted.iter().sum::<usize>()) as f64, count as f64)
            });
            all[index].rounds.extend(rounds);
        }
        task.advance(number as u64 + 1);
    }
    Ok(all[1..].iter().map(|own| own.gain(&all[0].timings)).collect())
}
