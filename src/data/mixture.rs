//! Sampling from several sources by weight. Each draw is a function of its index, so all ranks and a resumed run agree.

use super::batch::Sample;
use super::dataset::{Dataset, Samples};
use super::sampler::Order;
use crate::error::Result;
use crate::random::Key;

/// The denominator of the fixed-point shares.
const WHOLE: u128 = 1 << 48;

#[derive(Clone)]
pub struct MixSource {
    pub samples: Dataset,
    pub weight: f64,
    pub order: Order,
}

struct Mixture {
    /// Each source, its share of the draws that the earlier sources leave, and its random key.
    sources: Vec<(MixSource, u128, Key)>,
}

/// The mixture's length, one epoch, is the total number of samples in the sources with nonzero weight. Indices past
/// that keep drawing, and each source starts a new pass when it runs out.
pub fn mix(sources: Vec<MixSource>, key: Key) -> Dataset {
    let weights = Vec::from_iter(sources.iter().map(|source| source.weight));
    let drawn =
        sources.into_iter().enumerate().filter(|(_, source)| source.weight > 0.0).map(|(index, source)| {
            let share = source.weight / weights[index..].iter().sum::<f64>();
            (source, (share * WHOLE as f64).round() as u128, key.with(index))
        });
    Dataset::new(Mixture { sources: drawn.collect() })
}

impl Samples for Mixture {
    fn len(&self) -> usize {
        self.sources.iter().map(|(source, ..)| source.samples.len()).sum()
    }

    /// The sources take turns as evenly as their shares allow.
    fn get(&self, mut draw: usize) -> Result<Sample> {
        for (MixSource { samples, order, .. }, share, key) in &self.sources {
            let among_first = |draws: usize| ((draws as u128 * share + WHOLE / 2) / WHOLE) as usize;
            let before = among_first(draw);
            if among_first(draw + 1) > before {
                let count = samples.len();
                return samples.get(order.pick(key.with(before / count), before % count, count));
            }
            draw -= before;
        }
        unreachable!("the last source takes all the draws that are left")
    }
}

/// The datasets, and for each sample its dataset and its index there.
struct Interleaved(Vec<Dataset>, Vec<(usize, usize)>);

/// All their samples, one of each in turn, so that the first few cover every source.
pub fn interleave(sources: Vec<Dataset>) -> Dataset {
    let each = sources
        .iter()
        .enumerate()
        .flat_map(|(source, dataset)| (0..dataset.len()).map(move |index| (source, index)));
    let mut order = Vec::from_iter(each);
    order.sort_by_key(|(_, index)| *index);
    Dataset::new(Interleaved(sources, order))
}

impl Samples for Interleaved {
    fn len(&self) -> usize {
        self.1.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let (source, index) = self.1[index];
        self.0[source].get(index)
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::ops::tests::seeded(64))]

    #[test]
    fn every_start_of_a_mixture_has_the_shares_and_whole_passes(
        sources in proptest::collection::vec((0..9u32, 1..12u32), 1..5),
    ) {
        proptest::prop_assume!(sources.iter().any(|(weight, _)| *weight > 0));
        let ingredient = |(source, &(weight, count)): (u32, &(u32, u32))| {
            let samples = Vec::from_iter((0..count).map(|index| Sample::unlabelled(vec![source, index])));
            MixSource { samples: Dataset::new(samples), weight: weight.into(), order: Order::Shuffled }
        };
        let mixture = mix((0..).zip(&sources).map(ingredient).collect(), Key::new(0));
        let total: u32 = sources.iter().map(|(weight, _)| weight).sum();
        let mut drawn = vec![Vec::new(); sources.len()];
        for draw in 0..200 {
            let tokens = mixture.get(draw).unwrap().tokens;
            drawn[tokens[0] as usize].push(tokens[1]);
            for (indices, (weight, _)) in drawn.iter().zip(&sources) {
                let expected = (draw + 1) as f64 * f64::from(*weight) / f64::from(total);
                proptest::prop_assert!((indices.len() as f64 - expected).abs() < 2.0);
            }
        }
        for (indices, &(_, count)) in drawn.iter_mut().zip(&sources) {
            for pass in indices.chunks_exact_mut(count as usize) {
                pass.sort_unstable();
                proptest::prop_assert!(pass.iter().copied().eq(0..count));
            }
        }
    }
}
