//! Showing what each axis of a sweep does: a table of effects, a chart, and heat maps of pairs.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde_json::{Value, json};

use super::chart::{COLOURS, Chart, Point, Scale, Series};
use crate::results::catalog::show;
use crate::results::effects::{Effects, Factor};
use crate::results::score::{Score, show_difference};
use crate::results::standings::Goal;

const MAX_HEAT_MAPS: usize = 3;
/// A factor with more levels than this gets no heat map, and no chart unless it is numeric.
const MAX_LEVELS: usize = 24;
/// An axis whose highest value is at least this many times its lowest is drawn on a log scale.
const LOG_SCALE_RATIO: f64 = 8.0;

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    Score::of(values).map(|score| score.mean)
}

/// The metric against one factor, with a line for each level of a second one, preferably a categorical one.
fn chart(effects: &Effects, factor: &Factor, metric: &str) -> Option<Chart> {
    let others = effects
        .factors
        .iter()
        .filter(|other| other.name != factor.name && other.levels.len() <= COLOURS.len());
    let by = others.min_by_key(|other| other.numbers.is_some());
    let place = |trial: usize| match &factor.numbers {
        Some(numbers) => numbers[trial],
        None => factor.level_of[trial].map(|level| level as f64),
    };
    let places = Vec::from_iter((0..effects.scores.len()).filter_map(place));
    let (low, high) = places.iter().copied().minmax().into_option()?;
    let scale = match factor.numbers {
        None if factor.levels.len() > MAX_LEVELS => return None,
        None => Scale::Named(&factor.levels),
        Some(_) if low > 0.0 && high >= LOG_SCALE_RATIO * low => Scale::Logarithmic,
        Some(_) => Scale::Linear,
    };
    let mut lines: BTreeMap<Option<usize>, BTreeMap<usize, Vec<Point>>> = BTreeMap::new();
    for (trial, &score) in effects.scores.iter().enumerate() {
        if let Some((level, x)) = factor.level_of[trial].zip(place(trial)) {
            lines
                .entry(by.and_then(|by| by.level_of[trial]))
                .or_default()
                .entry(level)
                .or_default()
                .push((x, score));
        }
    }
    let series = lines.into_iter().map(|(line_level, levels)| {
        let middle = |dots: &Vec<Point>| {
            let x = dots.iter().map(|dot| dot.0).sorted_by(f64::total_cmp).nth(dots.len() / 2)?;
            Some((x, mean(dots.iter().map(|dot| dot.1))?))
        };
        let name =
            by.map(|by| format!("{} = {}", by.name, line_level.map_or("none", |level| &by.levels[level])));
        let line = levels.values().filter_map(middle).collect();
        Series {
            name: name.unwrap_or_default(),
            line,
            dots: levels.into_values().flatten().collect(),
            ..Series::default()
        }
    });
    Chart::new(metric, &factor.name, scale, series.collect())
}

/// The factor with fewer levels gets the columns, so that the map fits a narrow screen.
fn heat_map(effects: &Effects, pair: [&Factor; 2], goal: &Goal) -> Value {
    let [down, across] = if pair[0].levels.len() < pair[1].levels.len() { [pair[1], pair[0]] } else { pair };
    let places = down.level_of.iter().zip(&across.level_of).zip(&effects.scores);
    let cells =
        places.filter_map(|((row, column), &score)| Some((row.zip(*column)?, score))).into_group_map();
    let means = BTreeMap::from_iter(
        cells.into_iter().filter_map(|(place, scores)| Some((place, mean(scores.into_iter())?))),
    );
    // Colours go by rank, so that one outlier does not wash out the rest.
    let ranked =
        Vec::from_iter(means.values().copied().sorted_by(|&a, &b| goal.order(Some(b), Some(a))).dedup());
    let cell = |row: usize, column: usize| {
        let mean = means.get(&(row, column))?;
        let goodness =
            ranked.iter().position(|other| other == mean)? as f64 / (ranked.len() - 1).max(1) as f64;
        let colour = format!("hsl(205, 65%, {:.0}%)", 97.0 - 39.0 * goodness);
        Some(
            json!({ "text": show(&goal.metric, *mean), "colour": colour, "is_best": Some(mean) == ranked.last() }),
        )
    };
    let rows = down.levels.iter().enumerate().map(|(row, name)| {
        json!({ "name": name, "cells": Vec::from_iter((0..across.levels.len()).map(|column| cell(row, column))) })
    });
    json!({ "down": down.name, "across": across.name, "columns": across.levels, "rows": Vec::from_iter(rows) })
}

pub fn context(effects: &Effects, goal: &Goal) -> Value {
    let metric = &goal.metric;
    let axes = effects.factors.iter().map(|factor| {
        let levels = factor.levels.iter().zip(&factor.effects).map(|(name, &effect)| {
            let sign = if effect < 0.0 { '−' } else { '+' };
            [name.clone(), show(metric, effects.mean + effect), format!("{sign}{}", show_difference(metric, effect.abs()))]
        });
        let heading = [factor.name.clone(), "mean".into(), "effect".into()];
        json!({
            "name": factor.name, "share": 100.0 * factor.share, "is_significant": factor.is_significant,
            "levels": Vec::from_iter([heading].into_iter().chain(levels)), "chart": chart(effects, factor, metric),
        })
    });
    let interactions = effects
        .pairs
        .iter()
        .map(|pair| json!({ "name": pair.name, "share": 100.0 * pair.share, "is_significant": pair.is_significant }));
    let small = effects.factors.iter().filter(|factor| factor.levels.len() <= MAX_LEVELS);
    let pairs = small
        .tuple_combinations()
        .sorted_by(|(a, b), (c, d)| (c.share + d.share).total_cmp(&(a.share + b.share)));
    let maps = pairs.take(MAX_HEAT_MAPS).map(|(a, b)| heat_map(effects, [a, b], goal));
    json!({
        "axes": Vec::from_iter(axes), "heat_maps": Vec::from_iter(maps), "rest": 100.0 * effects.rest, "confounded": 100.0 * effects.confounded,
        "pairs": Vec::from_iter(interactions),
        "seeds": effects.seeds.map(|share| 100.0 * share),
    })
}
