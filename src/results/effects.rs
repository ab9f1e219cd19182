//! How much each axis of a sweep affects a metric.
//!
//! The metric is fitted as a mean plus an effect for each value of each axis. An axis's share of the variance is
//! what the fit loses without it. A pair's share is what the fit gains from an effect for each combination of the
//! two. On a full grid these are the marginal means and the shares of an analysis of variance (ANOVA).

use std::collections::HashMap;

use itertools::Itertools;
use statrs::distribution::{ContinuousCDF, FisherSnedecor};

use super::standings::Entry;

/// A numeric axis with more values than this is binned into ranges, and so is a random one with more than half as
/// many.
const MAX_LEVELS: usize = 12;
/// Interactions are fitted only among this many of the strongest axes.
const MAX_PAIRED: usize = 6;
const MAX_ITERATIONS: usize = 200;
/// The level of the F-test against the variance between seeds.
const SIGNIFICANCE: f64 = 0.05;

/// A factor of the fit: one axis, several that always change together, or the interaction of two.
#[derive(Default)]
pub struct Factor {
    pub name: String,
    /// The labels of its distinct values.
    pub levels: Vec<String>,
    /// Each trial's index into `levels`, or `None` if the axis does not apply to that trial.
    pub level_of: Vec<Option<usize>>,
    /// Each trial's value, if they are numbers.
    pub numbers: Option<Vec<Option<f64>>>,
    /// For each level, how far it moves the metric from the mean.
    pub effects: Vec<f64>,
    /// The share of the variance that it explains.
    pub share: f64,
    /// Whether its effect passes the F-test. `None` with one seed, or where confounding may hide the effect.
    pub is_significant: Option<bool>,
    /// Whether it stands for several axes that always change together.
    pub is_joint: bool,
    /// The share that it explains with no other axis in the fit.
    pub share_alone: f64,
    has_ranges: bool,
}

pub struct Effects {
    pub scores: Vec<f64>,
    pub mean: f64,
    /// The one with the largest share first.
    pub factors: Vec<Factor>,
    /// Interactions of two axes, as when each optimizer has its own best learning rate. The largest first.
    pub pairs: Vec<Factor>,
    /// The share that the axes explain together but that belongs to none of them, since some values were only tried
    /// together.
    pub confounded: f64,
    /// The share of the variance between seeds, if there are several.
    pub seeds: Option<f64>,
    /// The share that remains unexplained.
    pub rest: f64,
}

/// Numbers each key by its first appearance.
fn numbered<K: std::hash::Hash + Eq>(keys: impl Iterator<Item = Option<K>>) -> Vec<Option<usize>> {
    let mut known = HashMap::new();
    let mut number = |key| {
        let next = known.len();
        *known.entry(key).or_insert(next)
    };
    keys.map(|key| key.map(&mut number)).collect()
}

impl Factor {
    /// Numeric levels are in ascending order, and others in the order of `trials`.
    fn new(name: &str, axis: usize, trials: &[&Entry]) -> Self {
        let value = |entry: &&Entry| entry.values.get(name).filter(|value| !value.is_null()).cloned();
        let numbers: Option<Vec<Option<f64>>> = trials
            .iter()
            .map(|entry| value(entry).map_or(Some(None), |value| value.as_f64().map(Some)))
            .collect();
        let mut order = Vec::from_iter((0..trials.len()).filter(|&trial| value(&trials[trial]).is_some()));
        if let Some(numbers) = &numbers {
            order.sort_by(|&a, &b| numbers[a].unwrap_or(0.0).total_cmp(&numbers[b].unwrap_or(0.0)));
        }
        let levels = Vec::from_iter(order.iter().map(|&trial| trials[trial].labels[axis].clone()).unique());
        let places: HashMap<&String, usize> = levels.iter().zip(0..).collect();
        let level_of = trials.iter().map(|entry| places.get(&entry.labels[axis]).copied()).collect();
        Self { name: name.into(), levels, level_of, numbers, ..Self::default() }
    }

    /// The interaction of two factors, if it can be estimated. Binned factors have too few trials for that.
    fn interaction(&self, other: &Self) -> Option<Self> {
        let level_of =
            numbered(self.level_of.iter().zip(&other.level_of).map(|(own, theirs)| own.zip(*theirs)));
        let levels = vec![String::new(); level_of.iter().flatten().max()? + 1];
        let name = format!("{} × {}", self.name, other.name);
        let is_new =
            !self.has_ranges && !other.has_ranges && levels.len() >= self.levels.len() + other.levels.len();
        is_new.then(|| Self { name, levels, level_of, ..Self::default() })
    }

    /// How it groups the trials, in a form that is equal for two factors that group them alike.
    fn partition(&self) -> Vec<Option<usize>> {
        numbered(self.level_of.iter().copied())
    }

    /// Bins its values into a few ranges of equal size, since an axis whose every value is tried once would seem to
    /// explain everything.
    fn bin_into_ranges(&mut self) {
        let count = self.levels.len();
        let ranges = (count / 8).clamp(2, 6);
        let range_of = |level: usize| level * ranges / count;
        let names = (0..ranges).map(|range| {
            let inside = Vec::from_iter((0..count).filter(|&level| range_of(level) == range));
            format!("{} to {}", self.levels[inside[0]], self.levels[inside[inside.len() - 1]])
        });
        self.levels = names.collect();
        self.has_ranges = true;
        self.level_of.iter_mut().flatten().for_each(|level| *level = range_of(*level));
    }

    /// Merges in an axis that always changes together with this one.
    fn merge(&mut self, other: &Self) {
        self.is_joint = true;
        self.name += &format!(" with {}", other.name);
        let pairs = self.level_of.iter().flatten().zip(other.level_of.iter().flatten()).unique();
        pairs.for_each(|(&own, &theirs)| self.levels[own] += &format!(" with {}", other.levels[theirs]));
    }
}

fn factors(axes: &[String], trials: &[&Entry]) -> Vec<Factor> {
    let each = axes.iter().enumerate().filter(|(_, name)| *name != "seed");
    let mut all = Vec::from_iter(each.map(|(axis, name)| Factor::new(name, axis, trials)));
    all.retain(|factor| factor.levels.len() > 1);
    let partitions = Vec::from_iter(all.iter().map(Factor::partition));
    for (factor, own) in all.iter_mut().zip(&partitions) {
        // Random axes are drawn together, so they all group the trials alike.
        let is_random = partitions.iter().filter(|other| *other == own).count() > 1;
        let max_levels = if is_random { MAX_LEVELS / 2 } else { MAX_LEVELS };
        if factor.numbers.is_some() && factor.levels.len() > max_levels {
            factor.bin_into_ranges();
        }
    }
    let mut distinct: Vec<Factor> = Vec::new();
    for factor in all {
        match distinct.iter_mut().find(|other| other.partition() == factor.partition()) {
            Some(twin) => twin.merge(&factor),
            None => distinct.push(factor),
        }
    }
    distinct
}

/// Fits the factors to the `centred` scores by backfitting. Returns each factor's effects, and the residual sum of
/// squares.
fn fit(factors: &[&Factor], centred: &[f64]) -> (Vec<Vec<f64>>, f64) {
    let squares = |values: &[f64]| values.iter().map(|value| value * value).sum::<f64>();
    let mut residuals = centred.to_vec();
    let mut effects = Vec::from_iter(factors.iter().map(|factor| vec![0.0; factor.levels.len()]));
    for _ in 0..MAX_ITERATIONS {
        let before = squares(&residuals);
        for (factor, own) in factors.iter().zip(&mut effects) {
            let mut sums = vec![(0.0, 0.0); own.len()];
            for (level, residual) in
                factor.level_of.iter().zip(&residuals).filter_map(|(level, own)| Some(((*level)?, own)))
            {
                sums[level] = (sums[level].0 + residual, sums[level].1 + 1.0);
            }
            // Where it applies to only some trials, their difference from the rest belongs to another axis.
            let offset =
                sums.iter().map(|sum| sum.0).sum::<f64>() / sums.iter().map(|sum| sum.1).sum::<f64>();
            let moves = Vec::from_iter(sums.iter().map(|(sum, count)| sum / count - offset));
            own.iter_mut().zip(&moves).for_each(|(effect, more)| *effect += more);
            for (level, residual) in factor.level_of.iter().zip(&mut residuals) {
                *residual -= level.map_or(0.0, |level| moves[level]);
            }
        }
        if before - squares(&residuals) <= 1e-12 * before {
            break;
        }
    }
    (effects, squares(&residuals))
}

impl Effects {
    /// `combination` has an id for each trial, equal for those that differ only in their seeds. Returns `None` if
    /// nothing varies.
    pub fn of(axes: &[String], trials: &[&Entry], scores: Vec<f64>, combination: &[usize]) -> Option<Self> {
        let mut factors = factors(axes, trials);
        let mean = scores.iter().sum::<f64>() / scores.len() as f64;
        let centred = Vec::from_iter(scores.iter().map(|score| score - mean));
        let total = fit(&[], &centred).1;
        if factors.is_empty() || scores.iter().all_equal() || !total.is_normal() {
            return None;
        }
        let repeats = combination.iter().zip(&scores).into_group_map();
        let squares_within = repeats.iter().sorted_by_key(|(number, _)| **number).map(|(_, seeds)| {
            let mean = seeds.iter().copied().sum::<f64>() / seeds.len() as f64;
            seeds.iter().map(|&score| (score - mean).powi(2)).sum::<f64>()
        });
        let seed_squares: f64 = squares_within.sum();
        let residual_df = (scores.len() - repeats.len()) as f64;

        let all = Vec::from_iter(&factors);
        let (effects, residual) = fit(&all, &centred);
        let without = |index: usize| fit(&[&all[..index], &all[index + 1..]].concat(), &centred).1;
        let explained = Vec::from_iter((0..all.len()).map(|index| (without(index) - residual).max(0.0)));
        let alone = Vec::from_iter(all.iter().map(|&factor| 1.0 - fit(&[factor], &centred).1 / total));
        let confounded = ((total - residual - explained.iter().sum::<f64>()) / total).max(0.0);
        let is_significant = |explained: f64, factor_df: usize| {
            let f_distribution = FisherSnedecor::new(factor_df as f64, residual_df).ok()?;
            let ratio = explained / factor_df as f64 / (seed_squares / residual_df);
            Some(if ratio.is_finite() {
                f_distribution.sf(ratio) < SIGNIFICANCE
            } else {
                explained > 1e-9 * total
            })
        };
        let strongest =
            (0..all.len()).sorted_by(|&a, &b| explained[b].total_cmp(&explained[a])).take(MAX_PAIRED);
        let pairs = strongest.sorted().tuple_combinations().filter_map(|(a, b)| {
            let pair = all[a].interaction(all[b])?;
            let gained = (residual - fit(&[&all[..], &[&pair]].concat(), &centred).1).max(0.0);
            let factor_df = pair.levels.len() + 1 - all[a].levels.len() - all[b].levels.len();
            Some(Factor { share: gained / total, is_significant: is_significant(gained, factor_df), ..pair })
        });
        let pairs = Vec::from_iter(
            pairs.filter(|pair| pair.share >= 0.005).sorted_by(|a, b| b.share.total_cmp(&a.share)),
        );
        for (factor, effects, explained, alone) in itertools::izip!(&mut factors, effects, explained, alone) {
            // A confounded effect may be real though it fails the test, so it stays undecided.
            let may_be_hidden = alone * total > 2.0 * explained && alone > 0.1;
            factor.is_significant =
                is_significant(explained, factor.levels.len() - 1).filter(|&passes| passes || !may_be_hidden);
            factor.share_alone = alone;
            factor.effects = effects;
            factor.share = explained / total;
        }
        factors.sort_by(|a, b| b.share.total_cmp(&a.share));
        let rest = 1.0
            - confounded
            - seed_squares / total
            - factors.iter().chain(&pairs).map(|factor| factor.share).sum::<f64>();
        Some(Self {
            scores,
            mean,
            factors,
            pairs,
            confounded,
            seeds: (residual_df > 0.0).then_some(seed_squares / total),
            rest: rest.max(0.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn effects(rows: &[(Value, Value, &[f64])]) -> Effects {
        let axes = ["a".to_owned(), "b".to_owned()];
        let (mut entries, mut scores, mut combination) = (Vec::new(), Vec::new(), Vec::new());
        for (number, (a, b, seeds)) in rows.iter().enumerate() {
            let labels = [a, b].map(|value| if value.is_null() { String::new() } else { value.to_string() });
            let values = axes.iter().cloned().zip([a.clone(), b.clone()]).collect();
            entries.extend(vec![Entry::pending("", number, 0, values, labels.into()); seeds.len()]);
            scores.extend(*seeds);
            combination.extend(vec![number; seeds.len()]);
        }
        Effects::of(&axes, &Vec::from_iter(&entries), scores, &combination).unwrap()
    }

    #[track_caller]
    fn assert_near(found: &[f64], expected: &[f64]) {
        assert!(found.iter().zip_eq(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?}");
    }

    #[test]
    fn a_full_grid_gives_the_analysis_of_variance() {
        // The sums of squares are 72 for b, 18 for a, 2 for the two together and 8 for the seeds.
        let found = effects(&[
            (json!(1), json!("x"), &[0.0, 2.0]),
            (json!(1), json!("y"), &[5.0, 7.0]),
            (json!(2), json!("x"), &[2.0, 4.0]),
            (json!(2), json!("y"), &[9.0, 11.0]),
        ]);
        let [b, a] = &found.factors[..] else { panic!() };
        assert_near(
            &[b.share, a.share, found.pairs[0].share, found.seeds.unwrap()],
            &[0.72, 0.18, 0.02, 0.08],
        );
        assert_near(&[&b.effects[..], &a.effects].concat(), &[-3.0, 3.0, -1.5, 1.5]);
        // F is 36, 9 and 1, and its 95th percentile for 1 and 4 degrees of freedom is 7.71.
        assert_eq!(
            [b, a, &found.pairs[0]].map(|factor| factor.is_significant),
            [true, true, false].map(Some)
        );
    }

    #[test]
    fn a_hole_in_the_grid_gives_no_effect_to_an_idle_axis() {
        let found = effects(&[
            (json!(1), json!("x"), &[1.0]),
            (json!(1), json!("y"), &[1.0]),
            (json!(2), json!("x"), &[5.0]),
        ]);
        assert_eq!((found.factors[0].name.as_str(), found.seeds), ("a", None));
        assert_near(&found.factors[1].effects, &[0.0, 0.0]);
    }

    #[test]
    fn an_axis_that_applies_to_one_variant_does_not_take_its_credit() {
        let found = effects(&[
            (json!("p"), json!(1), &[1.0]),
            (json!("p"), json!(2), &[1.0]),
            (json!("q"), Value::Null, &[4.0]),
        ]);
        assert_near(&[found.factors[0].share, found.factors[1].share], &[1.0, 0.0]);
    }

    #[test]
    fn what_two_axes_share_is_neither_lost_nor_given_to_one() {
        let rows =
            [("p", 1, &[3.0, 3.1]), ("p", 2, &[3.0, 3.1]), ("q", 3, &[1.0, 1.1]), ("q", 4, &[1.0, 1.1])];
        let found = effects(&rows.map(|(a, b, seeds)| (json!(a), json!(b), &seeds[..])));
        assert!(
            found.confounded > 0.99
                && found.factors.iter().all(|factor| factor.share < 1e-9 && factor.is_significant.is_none())
        );
    }

    #[test]
    fn drawn_axes_are_told_apart() {
        let scores = Vec::from_iter((0..40).map(|draw| [f64::from(draw * 7 % 40)]));
        let rows = Vec::from_iter((0..40).map(|draw| (json!(draw), json!(draw * 7 % 40), &scores[draw][..])));
        let found = effects(&rows);
        assert!(
            found.factors[0].name == "b" && found.factors[0].share > 0.8 && found.factors[1].share < 0.03
        );
    }
}
