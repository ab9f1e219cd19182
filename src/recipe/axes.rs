//! The axes of `[sweep]` within one layer: their keys, values and paths.

use toml::{Table, Value};

use super::check::{self, join};
use super::schema::Node;
use super::sweep::Draw;
use super::{paths, template};
use crate::error::{Error, Result};
use crate::redact;

/// The tables of `[sweep]` that hold axes.
pub const GROUPS: [&str; 3] = ["grid", "zip", "random"];

/// The table that sets one dotted key.
pub fn nest(key: &str, value: Value) -> Table {
    let nested = check::segments(key)
        .into_iter()
        .rev()
        .fold(value, |inner, name| Table::from_iter([(name, inner)]).into());
    nested.try_into().unwrap_or_default()
}

/// The dotted keys of the values in a layer that are not tables with keys.
pub fn leaves(layer: &Table) -> Vec<String> {
    flatten(layer.clone(), "", &|_, inner| inner.is_empty()).into_iter().map(|(key, _)| key).collect()
}

/// The whole numbers between two bounds, if the key takes only whole ones there.
pub fn whole_range(key: &str, [low, high]: [f64; 2]) -> Option<[i64; 2]> {
    let node = check::dotted(key).ok()?;
    let counts = node.list("anyOf").chain([node]).any(|choice| choice.0["type"] == "integer");
    let takes_floats = [low, high].iter().all(|&bound| check::fits(node, &bound.into()));
    (counts && !takes_floats && (node.0["type"] == "integer" || high > 1.0))
        .then(|| [low.ceil() as i64, high.floor() as i64])
}

/// Whether two values mean the same, though one may be written as a whole number.
pub fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Integer(whole), Value::Float(number)) | (Value::Float(number), Value::Integer(whole)) => {
            *whole as f64 == *number
        }
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        (Value::Table(a), Value::Table(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| same(a, b)))
        }
        _ => a == b,
    }
}

/// Whether a layer leaves no place for the dotted `key`: it removes a table around it, or gives that a kind
/// which lacks it.
pub fn rules_out(layer: &Table, key: &str) -> bool {
    let (mut node, mut table) = (Node::root(), layer);
    let names = check::segments(key);
    for (depth, name) in names.iter().enumerate() {
        let Some(child) = node.key(name, check::kind_of(table)) else { return true };
        match table.get(name).filter(|_| depth + 1 < names.len()) {
            Some(Value::Table(inner)) => (node, table) = (child, inner),
            _ if child.is_any() => return false,
            other => return other == Some(&Value::Boolean(false)),
        }
    }
    false
}

/// Whether every value that `layer` sets is still in effect in the `merged` recipe.
pub(super) fn holds(node: Node, merged: Option<&Table>, layer: &Table) -> bool {
    layer.iter().all(|(name, value)| {
        let found = merged.and_then(|merged| merged.get(name));
        match (
            node.key(name, None).filter(|child| child.has_keys() || child.is_any() && value.is_table()),
            value,
        ) {
            (Some(child), Value::Table(edits)) if let Some(Value::Array(list)) = found => {
                let numbered = (0..).map(|index: usize| index.to_string()).zip(list.iter().cloned());
                holds(child, Some(&numbered.collect()), edits)
            }
            (Some(_), Value::Boolean(false)) => found.is_none(),
            (Some(_), Value::Table(inner)) if inner.is_empty() => found.is_some(),
            (Some(child), Value::Table(inner)) => holds(child, found.and_then(Value::as_table), inner),
            _ => found.is_some_and(|found| same(found, value)),
        }
    })
}

fn with_paths(key: &str, value: &Value, change: &dyn Fn(&str, bool) -> String) -> Value {
    let mut layer = nest(key, value.clone());
    paths::rewrite(Node::root(), &mut layer, change);
    check::segments(key).iter().fold(layer.into(), |outer: Value, name| outer[name].clone())
}

/// An axis's value as tables show it: its paths as they would be typed here, and its URLs without secrets.
pub fn shareable(key: &str, value: &Value) -> Value {
    let (here, mut value) = (std::env::current_dir().unwrap_or_default(), value.clone());
    if template::overlap(key, "vars") {
        template::change_texts(&mut value, &redact::private);
    }
    with_paths(key, &value, &|path, _| {
        let path = paths::relative(&redact::url(path), &here);
        path.strip_prefix("./").unwrap_or(&path).into()
    })
}

/// Turns nested tables into dotted keys, since TOML reads an unquoted axis name as nested tables. `is_value`
/// says which tables are values.
fn flatten(table: Table, path: &str, is_value: &dyn Fn(&str, &Table) -> bool) -> Table {
    let each = table.into_iter().flat_map(|(name, value)| match value {
        Value::Table(inner) if !is_value(&join(path, &name), &inner) => {
            flatten(inner, &join(path, &name), is_value)
        }
        value => Table::from_iter([(join(path, &name), value)]),
    });
    each.collect()
}

/// Checks a value as a layer of its own, and makes its paths absolute.
fn normalize_value(key: &str, value: &mut Value, locate: &dyn Fn(&str, bool) -> String) -> Result<()> {
    if ["sweep", "name", "description", "extends", "unset"].contains(&check::segments(key)[0].as_str()) {
        return Err(Error::input(format!("`{key}` cannot be an axis")));
    }
    check::layer(Node::root(), &nest(key, value.clone()), "")?;
    *value = with_paths(key, value, locate);
    Ok(())
}

/// Whether the whole axis is an expression. Expressions among its single values are evaluated by each trial
/// instead.
pub fn is_computed(axis: &Value) -> bool {
    let has_values = axis.is_array() || axis.get("choice").is_some_and(Value::is_array);
    !has_values && template::is_in(axis)
}

pub fn normalize_axis(
    group: &str,
    key: &str,
    axis: &mut Value,
    locate: &dyn Fn(&str, bool) -> String,
) -> Result<()> {
    check::dotted(key)?;
    let values = match (group, axis.clone().try_into()) {
        ("random", Ok(Draw::Choice(_))) => &mut axis["choice"],
        ("random", Ok(draw @ (Draw::Uniform([low, high]) | Draw::LogUniform([low, high])))) => {
            if !(low < high && (high - low).is_finite()) || matches!(draw, Draw::LogUniform(_)) && low <= 0.0
            {
                return Err(Error::input(
                    "the lower bound must be below the upper one, and positive for `log_uniform`",
                ));
            }
            let bounds = match whole_range(key, [low, high]) {
                Some([first, last]) if first > last => {
                    return Err(Error::input(format!(
                        "`{key}` takes whole numbers, and none lies between the bounds"
                    )));
                }
                Some(whole) => whole.map(Value::from),
                None => [low, high].map(Value::from),
            };
            return bounds.into_iter().try_for_each(|mut bound| normalize_value(key, &mut bound, locate));
        }
        ("random", Err(_)) => {
            return Err(Error::input(format!("`{key}` needs a distribution to sample from")).hint(
                "write { uniform = [LOW, HIGH] }, { log_uniform = [LOW, HIGH] } or { choice = [...] }",
            ));
        }
        _ => axis,
    };
    let values = values.as_array_mut().filter(|values| !values.is_empty());
    let values = values
        .ok_or_else(|| Error::input(format!("the axis `{key}` must be a list of one or more values")))?;
    values.iter_mut().try_for_each(|value| normalize_value(key, value, locate))
}

/// Gives every axis its dotted name, checks its values, and makes their paths absolute.
pub fn normalize(sweep: &mut Table, locate: &dyn Fn(&str, bool) -> String) -> Result<()> {
    let blame = |key: String| move |error: Error| error.replace_key(key);
    let is_leaf = |key: &str, _: &Table| !check::dotted(key).is_ok_and(Node::has_keys);
    for group in GROUPS {
        let Some(axes) = sweep.get_mut(group).and_then(Value::as_table_mut) else { continue };
        *axes = flatten(std::mem::take(axes), "", &|key, inner| {
            is_leaf(key, inner) || inner.is_empty() || inner.contains_key("choice")
        });
        for (key, axis) in axes
            .iter_mut()
            .filter(|(key, axis)| (group, key.as_str()) != ("random", "trials") && !is_computed(axis))
        {
            normalize_axis(group, key, axis, locate).map_err(blame(format!("sweep.{group}.{key}")))?;
        }
    }
    for entry in sweep.get_mut("exclude").and_then(Value::as_array_mut).into_iter().flatten() {
        let not_a_table = || Error::input("each entry of `exclude` must be a table of axes and their values");
        let entry = entry.as_table_mut().filter(|entry| !entry.is_empty()).ok_or_else(not_a_table);
        for (key, value) in entry.map_err(blame("sweep.exclude".into()))? {
            let normalized = normalize_value(key, value, locate);
            // It may name a variant, which another layer may bring.
            if !value.is_str() || key.contains('.') {
                normalized.map_err(blame("sweep.exclude".into()))?;
            }
        }
    }
    Ok(())
}

/// Changes the paths in all the axes, variants and exclusions of a whole sweep.
pub fn rewrite(sweep: &mut Table, change: &dyn Fn(&str, bool) -> String) {
    for (group, content) in sweep.iter_mut() {
        for entry in content.as_array_mut().into_iter().flatten().filter_map(Value::as_table_mut) {
            entry.iter_mut().for_each(|(key, value)| *value = with_paths(key, value, change));
        }
        for (key, axis) in content.as_table_mut().into_iter().flatten() {
            if group == "variants" {
                let variants =
                    axis.as_table_mut().into_iter().flatten().filter_map(|(_, own)| own.as_table_mut());
                variants.for_each(|variant| paths::rewrite(Node::root(), variant, change));
                continue;
            }
            let values = if axis.get("choice").is_some() { &mut axis["choice"] } else { axis };
            values
                .as_array_mut()
                .into_iter()
                .flatten()
                .for_each(|value| *value = with_paths(key, value, change));
        }
    }
}
