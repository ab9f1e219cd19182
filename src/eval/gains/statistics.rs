//! Turns measurements of groups of prompts into metrics with standard errors.

use std::ops::Range;

use serde::Serialize;

/// The fewest timings for a standard error.
const MIN_TIMINGS: usize = 3;
/// A group has up to this many batches of prompts, so that most of it runs at the full batch size.
const GROUP_BATCHES: usize = 4;

/// Splits the prompts into groups to time, each with the number of its pass. With too few groups, there are several
/// passes.
pub fn groups(prompts: usize, batch_size: usize) -> Vec<(usize, Range<usize>)> {
    let size = if batch_size == 1 {
        1
    } else {
        (prompts / MIN_TIMINGS).clamp(batch_size, GROUP_BATCHES * batch_size)
    };
    let count = (prompts / size).max(1);
    let passes = 0..MIN_TIMINGS.div_ceil(count);
    passes
        .flat_map(|pass| {
            (0..count).map(move |group| (pass, prompts * group / count..prompts * (group + 1) / count))
        })
        .collect()
}

/// The ratio of two sums over independent pairs, and with two pairs or more its standard error.
fn ratio(pairs: &[(f64, f64)]) -> Option<(f64, Option<f64>)> {
    let (numerator, denominator) =
        pairs.iter().fold((0.0, 0.0), |sums, pair| (sums.0 + pair.0, sums.1 + pair.1));
    let ratio = numerator / denominator;
    let count = pairs.len() as f64;
    let squares: f64 =
        pairs.iter().map(|(numerator, denominator)| (numerator - ratio * denominator).powi(2)).sum();
    let error = (count > 1.0).then(|| (squares * count / (count - 1.0)).sqrt() / denominator);
    ratio.is_finite().then_some((ratio, error))
}

/// How long some tokens took.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub tokens: f64,
    pub seconds: f64,
}

#[derive(Clone, Default)]
pub struct Measurements {
    /// For each prompt or group, the tokens that its rounds committed, and their number.
    pub rounds: Vec<(f64, f64)>,
    /// For each group.
    pub timings: Vec<Timing>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Gain {
    pub acceptance_length: Option<f64>,
    pub acceptance_length_error: Option<f64>,
    pub speedup: Option<f64>,
    pub speedup_error: Option<f64>,
    pub tokens_per_second: Option<f64>,
}

impl Measurements {
    /// `plain` has the timings of the same groups without a draft, if there are any.
    pub fn gain(&self, plain: &[Timing]) -> Gain {
        let (acceptance_length, acceptance_length_error) = ratio(&self.rounds).unzip();
        // Sampled answers differ in their lengths, so each side is scaled to the same tokens.
        let seconds = plain.iter().zip(&self.timings).filter(|(plain, _)| plain.tokens > 0.0);
        let seconds = seconds.map(|(plain, own)| (plain.seconds / plain.tokens * own.tokens, own.seconds));
        let (speedup, speedup_error) = ratio(&Vec::from_iter(seconds)).unzip();
        let rate = ratio(&Vec::from_iter(self.timings.iter().map(|own| (own.tokens, own.seconds))));
        Gain {
            acceptance_length,
            acceptance_length_error: acceptance_length_error.flatten(),
            speedup,
            speedup_error: speedup_error.flatten(),
            tokens_per_second: rate.map(|(rate, _)| rate),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Key;

    #[test]
    fn the_standard_error_is_the_spread_over_other_prompts() {
        // Each prompt has its own acceptance and its own number of rounds.
        let estimate = |set: usize| {
            let draw = |prompt: usize, which: usize| Key::new(0).with(set).with(prompt).with(which).uniform();
            let rounds = |prompt| (5.0 + 40.0 * draw(prompt, 0)).floor();
            ratio(&Vec::from_iter(
                (0..30).map(|prompt| (rounds(prompt) * (1.0 + 2.0 * draw(prompt, 1)), rounds(prompt))),
            ))
            .unwrap()
        };
        let all = Vec::from_iter((0..2000).map(estimate));
        let spread = (all.iter().map(|(value, _)| (value - 2.0).powi(2)).sum::<f64>() / 2000.0).sqrt();
        let stated = all.iter().map(|(_, error)| error.unwrap()).sum::<f64>() / 2000.0;
        assert!((stated / spread - 1.0).abs() < 0.06, "{stated} against {spread}");
    }

    #[test]
    fn the_groups_of_a_pass_cover_each_prompt_once() {
        for (prompts, batch_size) in [(1, 1), (7, 1), (5, 8), (67, 4)] {
            let all = groups(prompts, batch_size);
            assert!(all.len() >= MIN_TIMINGS);
            assert!(all.into_iter().filter(|(pass, _)| *pass == 0).flat_map(|(_, own)| own).eq(0..prompts));
        }
    }
}
