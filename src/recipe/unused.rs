//! Finding the variables that nothing uses, which are misspelt more often than not.

use toml::{Table, Value};

use super::axes::{self, GROUPS};
use super::layer::Layer;
use super::template::{names, overlap};
use crate::error::{Error, Result, suggest};

fn set_in(values: &Table) -> Vec<String> {
    let mut keys = axes::leaves(values);
    keys.retain(|key| key.starts_with("vars."));
    keys
}

fn read_in(values: &Table) -> Vec<String> {
    values.values().flat_map(names).collect()
}

/// The variables that a sweep sets, each with the key to blame.
fn swept(sweep: &Value) -> Vec<(String, String)> {
    let inside = |group: &str| sweep.get(group).and_then(Value::as_table).into_iter().flatten();
    let mut found = Vec::new();
    for group in GROUPS {
        let axes = inside(group).filter(|(axis, _)| axis.starts_with("vars."));
        found.extend(axes.map(|(axis, _)| (axis.clone(), format!("sweep.{group}.{axis}"))));
    }
    for (axis, variants) in inside("variants") {
        for (name, variant) in variants.as_table().into_iter().flatten() {
            let own = variant.as_table().map(set_in).unwrap_or_default();
            found.extend(
                own.into_iter().map(|key| (key.clone(), format!("sweep.variants.{axis}.{name}.{key}"))),
            );
        }
    }
    found
}

/// Fails for a variable that nothing uses. It is fine if a later layer removed its use, as when a flag sets
/// the key that read it.
pub fn check(layers: &[Layer], merged: &Table) -> Result<()> {
    if !merged.contains_key("vars") && !merged.contains_key("sweep") {
        return Ok(());
    }
    let read = read_in(merged);
    let is_among = |variable: &str, names: &[String]| names.iter().any(|name| overlap(name, variable));
    let swept_in = |values: &Table| values.get("sweep").map(swept).unwrap_or_default();
    let is_unused = |(variable, _): &(String, String)| {
        let sets = |Layer { values, .. }: &Layer| {
            set_in(values).contains(variable) || swept_in(values).iter().any(|(other, _)| other == variable)
        };
        let was_used = |layer: &Layer| layer.is_stored_sweep || is_among(variable, &read_in(&layer.values));
        !is_among(variable, &read)
            && !layers[layers.iter().rposition(sets).unwrap_or(0)..].iter().any(was_used)
    };
    let own = set_in(merged).into_iter().map(|variable| (variable.clone(), variable));
    let Some((variable, key)) = swept_in(merged).into_iter().chain(own).find(is_unused) else {
        return Ok(());
    };
    let near = suggest(&variable[5..], read.iter().filter_map(|name| name.strip_prefix("vars.")));
    let hint = match near.starts_with("did") {
        true => near,
        false => format!("use it in some key as \"${{{variable}}}\", or remove it"),
    };
    Err(Error::input(format!("nothing uses the variable `{variable}`")).hint(hint).key(key))
}

/// Whether the recipe's keys read a variable, directly or through other variables.
pub fn is_read(merged: &Table, variable: &str) -> bool {
    let mut read =
        Vec::from_iter(merged.iter().filter(|(name, _)| *name != "vars").flat_map(|(_, value)| names(value)));
    let mut others = Vec::from_iter(merged.get("vars").and_then(Value::as_table).into_iter().flatten());
    while let Some(name) = read.pop() {
        if overlap(&name, variable) {
            return true;
        }
        let reached = others.extract_if(.., |(other, _)| overlap(&name, &format!("vars.{other}")));
        read.extend(reached.flat_map(|(_, value)| names(value)));
    }
    false
}
