//! A flag or an environment variable that sets the key of a sweep's axis fixes that axis at one value. It
//! overrides variants too.

use toml::{Table, Value};

use super::axes::{self, GROUPS};
use super::check::{self, segments};
use super::layer::Layer;
use super::merge;
use super::schema::Node;

fn find<'a>(values: &'a Table, key: &[String]) -> Option<&'a Value> {
    let (first, rest) = key.split_first()?;
    rest.iter().try_fold(values.get(first)?, |outer, name| outer.get(name))
}

/// Whether the layer removes the axis's key, or sets a key that excludes it.
fn removes(layer: &Layer, axis: &str) -> bool {
    let key = segments(axis);
    let rivals = check::dotted(axis).into_iter().flat_map(|node| node.list("x-displaces")).map(Node::text);
    let mut rivals = rivals.map(|rival| [&key[..key.len() - 1], &[rival.into()]].concat());
    layer.unset.iter().any(|unset| key.starts_with(&segments(unset)))
        || axes::rules_out(&layer.values, axis)
        || rivals.any(|rival| find(&layer.values, &rival).is_some())
}

/// Gives the keys that both tables have the values of `pinned`.
fn overwrite(value: &mut Value, pinned: &Value) {
    match (value.as_table_mut(), pinned.as_table()) {
        (Some(own), Some(pinned)) => {
            own.iter_mut()
                .filter_map(|(name, own)| Some((own, pinned.get(name)?)))
                .for_each(|(own, new)| overwrite(own, new));
        }
        // A table that the axis removes stays removed.
        (None, Some(_)) => {}
        _ => *value = pinned.clone(),
    }
}

/// Changes the axes of `sweep` as the layer asks, and says whether any changed.
pub fn apply(sweep: &mut Table, layer: &Layer) -> bool {
    let before = sweep.clone();
    if let Some((Value::Array(seeds), seed)) = sweep.get_mut("seeds").zip(layer.values.get("seed")) {
        *seeds = vec![seed.clone()];
    }
    let named = sweep.get_mut("variants").and_then(Value::as_table_mut).into_iter().flatten();
    for (_, variant) in named.filter_map(|(_, variants)| variants.as_table_mut()).flatten() {
        let Some(own) = variant.as_table_mut() else { continue };
        for key in axes::leaves(own).iter().filter(|key| removes(layer, key)) {
            merge::remove(own, &segments(key));
        }
        overwrite(variant, &layer.values.clone().into());
    }
    for group in GROUPS {
        let Some(Value::Table(axes)) = sweep.get_mut(group) else { continue };
        let had_axes = axes.keys().any(|axis| axis != "trials");
        axes.retain(|axis, _| axis == "trials" || !removes(layer, axis));
        for (axis, values) in axes.iter_mut() {
            let Some(pinned) = find(&layer.values, &segments(axis)) else { continue };
            if values.get("choice").is_none() && group == "random" {
                *values = axes::nest("choice", vec![pinned.clone()].into()).into();
            }
            if group != "random" && axes::is_computed(values) {
                *values = vec![pinned.clone()].into();
            }
            let list = if group == "random" { &mut values["choice"] } else { values };
            // Where the layer names the axis itself, and not a key inside it, its value is the only one.
            let is_whole =
                layer.origins.0.contains_key(axis) || pinned.as_table().is_some_and(Table::is_empty);
            for value in list.as_array_mut().into_iter().flatten() {
                if is_whole { *value = pinned.clone() } else { overwrite(value, pinned) }
            }
        }
        if had_axes && axes.keys().all(|axis| axis == "trials") {
            sweep.remove(group);
        }
    }
    *sweep != before
}
