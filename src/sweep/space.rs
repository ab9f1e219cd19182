//! The combinations that a sweep tries.

use std::collections::BTreeSet;

use itertools::Itertools;
use toml::{Table, Value};

use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::random::Key;
use crate::recipe::axes::{same, whole_range};
use crate::recipe::sweep::{Any, Draw, RandomConfig, Seeds, SweepConfig};

const MAX_TRIALS: usize = 4096;
/// Enough attempts to find even the last of `trials` equally likely combinations.
const TRIES_PER_DRAW: usize = 64;

/// Each axis's key, and its value.
pub type Point = Vec<(String, Value)>;

impl Draw {
    /// Draws one value. A float is rounded to the digits that its range needs, plus `extra_digits`.
    fn value(&self, axis: &str, is_integer: bool, key: Key, extra_digits: usize) -> Value {
        let &[low, high] = match self {
            Self::Choice(values) => return values[key.below(values.len())].clone(),
            Self::Uniform(bounds) | Self::LogUniform(bounds) => bounds,
        };
        let between = |low: f64, high: f64| match self {
            Self::LogUniform(_) => low * (high / low).powf(key.uniform()),
            _ => low + key.uniform() * (high - low),
        };
        let is_integer_variable = is_integer && low.fract() == 0.0 && high.fract() == 0.0 && high > 1.0;
        if let Some([first, last]) =
            whole_range(axis, [low, high]).or(is_integer_variable.then_some([low as i64, high as i64]))
        {
            return (between(first as f64, last as f64 + 1.0).floor() as i64).clamp(first, last).into();
        }
        // Four digits keep the tables readable, and the draws the same on every machine. A narrow range needs more.
        let narrowness = (low.abs().max(high.abs()) / (high - low)).log10() as usize;
        let decimals = 3 + narrowness.saturating_sub(1) + extra_digits;
        let number = between(low, high);
        format!("{number:.decimals$e}").parse().unwrap_or(number).clamp(low, high).into()
    }
}

/// Draws `trials` distinct points, or all there are if that is fewer.
fn draws(config: &RandomConfig, seed: u64, monitor: &Monitor) -> Vec<Point> {
    let key = Key::new(seed).purpose("sweep");
    let draw = |index: usize, extra_digits: usize| -> Point {
        let value = |axis: &String, draw: &Draw| {
            draw.value(
                axis,
                config.whole_variables.contains(axis),
                key.purpose(axis).with(index),
                extra_digits,
            )
        };
        config.axes.iter().map(|(axis, Any(draw))| (axis.clone(), value(axis, draw))).collect()
    };
    let mut seen = BTreeSet::new();
    let new = (0..TRIES_PER_DRAW * config.trials).filter_map(|index| {
        [0, 2, 8]
            .into_iter()
            .map(|extra_digits| draw(index, extra_digits))
            .find(|point| seen.insert(format!("{point:?}")))
    });
    let points = Vec::from_iter(new.take(config.trials));
    if points.len() < config.trials {
        let (found, asked) = (points.len(), config.trials);
        monitor.warn(format!(
            "[sweep.random] has only {found} different combinations, not the {asked} that `trials` asks for"
        ));
    }
    points
}

/// Whether the point has all of an exclusion's values. Keys that were written without quotes are nested.
fn matches(point: &Point, entry: &Table, path: &str) -> bool {
    entry.iter().all(|(name, value)| match point.iter().find(|(axis, _)| *axis == format!("{path}{name}")) {
        Some((_, own)) => same(own, value),
        None => value
            .as_table()
            .is_some_and(|inner| !inner.is_empty() && matches(point, inner, &format!("{path}{name}."))),
    })
}

/// The seeds that each point repeats with, if the sweep names any.
pub fn seeds(config: &SweepConfig, first: u64) -> Option<Vec<u64>> {
    config.seeds.as_ref().map(|seeds| match seeds {
        Seeds::Count(count) => (first..).take((*count).min(MAX_TRIALS + 1)).collect(),
        Seeds::Listed(seeds) => BTreeSet::from_iter(seeds).into_iter().copied().collect(),
    })
}

pub fn points(config: &SweepConfig, seed: u64, monitor: &Monitor) -> Result<Vec<Point>> {
    let refuse = |message: String, hint: &str, key: &str| Err(Error::input(message).hint(hint).key(key));
    let zip_length = config.zip.values().map(|values| values.0.len()).max().unwrap_or(1);
    if let Some((key, values)) = config.zip.iter().find(|(_, values)| values.0.len() != zip_length) {
        let message = format!(
            "`{key}` has {} values, and another axis of [sweep.zip] has {zip_length}",
            values.0.len()
        );
        return refuse(
            message,
            "give each axis of [sweep.zip] as many values as the others",
            &format!("sweep.zip.{key}"),
        );
    }
    let (trials, drawn) =
        config.random.as_ref().map_or((1, None), |random| (random.trials, Some(&random.axes)));
    let sizes = config
        .grid
        .values()
        .map(|values| values.0.len())
        .chain(config.variants.values().map(|own| own.0.len()))
        .chain([zip_length, trials]);
    let count = sizes.chain(seeds(config, seed).map(|seeds| seeds.len())).fold(1, usize::saturating_mul);
    if count > MAX_TRIALS {
        let hint = "use fewer values, or sample some of the axes with [sweep.random]";
        return refuse(format!("the sweep has more than the limit of {MAX_TRIALS} trials"), hint, "sweep");
    }
    let mut names = Vec::from_iter(
        config
            .grid
            .keys()
            .chain(config.zip.keys())
            .chain(config.variants.keys())
            .chain(drawn.into_iter().flat_map(|axes| axes.keys()))
            .map(String::as_str),
    );
    names.extend(config.seeds.as_ref().map(|_| "seed"));
    names.sort_unstable();
    if let Some(twice) = names.windows(2).find(|pair| pair[0] == pair[1]) {
        return refuse(
            format!("`{}` is swept twice", twice[0]),
            "keep one of the axes that set it, and remove the others",
            "sweep",
        );
    } else if names.is_empty() || drawn.is_some_and(|axes| axes.is_empty()) {
        return refuse(
            "[sweep] or [sweep.random] has no axis".into(),
            "add one, such as \"optimizer.adamw.lr\" = [1e-3, 3e-3] under [sweep.grid]",
            "sweep",
        );
    }

    let named = config
        .variants
        .iter()
        .map(|(axis, Any(own))| (axis, Vec::from_iter(own.keys().map(|name| name.as_str().into()))));
    let lists = named.chain(config.grid.iter().map(|(axis, Any(values))| (axis, values.clone())));
    let mut factors: Vec<Vec<Point>> = lists
        .map(|(axis, values)| values.into_iter().map(|value| vec![(axis.clone(), value)]).collect())
        .collect();
    factors.push(
        (0..zip_length)
            .map(|index| {
                config.zip.iter().map(|(key, Any(values))| (key.clone(), values[index].clone())).collect()
            })
            .collect(),
    );
    factors.extend(config.random.as_ref().map(|random| draws(random, seed, monitor)));
    let mut points: Vec<Point> =
        factors.into_iter().multi_cartesian_product().map(|parts| parts.concat()).collect();
    // Variants are applied first, and a table before the keys inside it.
    let place = |axis: &String| (!config.variants.contains_key(axis), axis.clone());
    points.iter_mut().for_each(|point| point.sort_by_cached_key(|(axis, _)| place(axis)));
    if let Some(Any(unused)) = config
        .exclude
        .iter()
        .find(|entry| !config.is_pinned && !points.iter().any(|point| matches(point, &entry.0, "")))
    {
        let hint = format!("name values of the axes `{}`", names.join("`, `"));
        return refuse(
            format!("the exclusion {} matches no trial", Value::from(unused.clone())),
            &hint,
            "sweep.exclude",
        );
    }
    points.retain(|point| !config.exclude.iter().any(|entry| matches(point, &entry.0, "")));
    let mut seen = BTreeSet::new();
    points.retain(|point| seen.insert(format!("{point:?}")));
    if points.is_empty() {
        return refuse(
            "the exclusions leave no trial".into(),
            "remove some entries of `sweep.exclude`",
            "sweep.exclude",
        );
    }
    Ok(points)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(trials: usize) -> Vec<Point> {
        let axes = "'optimizer.adamw.lr' = { log_uniform = [1e-4, 1e-2] }\n'schedule.floor' = { uniform = [0, 1] }\n\
                    'train.batch_size' = { uniform = [1, 4] }\n'train.clip_norm' = { choice = [1, false] }";
        points(
            &toml::from_str(&format!("[random]\ntrials = {trials}\n{axes}")).unwrap(),
            3,
            &Monitor::silent(),
        )
        .unwrap()
    }

    #[test]
    fn draws_follow_their_distributions_and_more_trials_keep_the_earlier_ones() {
        let all = drawn(2000);
        assert_eq!(all[..5], drawn(5));
        let share = |axis: usize, test: &dyn Fn(&Value) -> bool| {
            all.iter().filter(|point| test(&point[axis].1)).count() as f64 / 2000.0
        };
        let shares = [
            (share(0, &|lr| (1e-4..1e-3).contains(&lr.as_float().unwrap())), 0.5),
            (share(1, &|floor| floor.as_float().unwrap() < 0.3), 0.3),
            (share(2, &|size| size.as_integer() == Some(4)), 0.25),
            (share(3, &Value::is_bool), 0.5),
        ];
        assert!(shares.iter().all(|(found, expected)| (found - expected).abs() < 0.04), "{shares:?}");
    }
}
