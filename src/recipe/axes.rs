//! The axes of `[sweep]` within one layer: their keys, values and paths.

use toml::{Table, Value};

use super::check::{self, join};
use super::paths;
use super::schema::Node;
use super::sweep::Draw;
use crate::error::{Error, Result};

/// The table that sets one dotted key.
pub fn nest(key: &str, value: Value) -> Table {
    let nested = check::segments(key)
        .into_iter()
        .rev()
        .fold(value, |inner, name| Table::from_iter([(name, inner)]).into());
    nested.try_into().unwrap_or_default()
}

/// Whether the key takes only whole numbers.
pub fn is_whole(key: &str) -> bool {
    check::dotted(key).is_ok_and(|node| node.0["type"] == "integer")
}

/// An axis that was written without quotes is a nest of tables, which `is_value` says where to stop in.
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
fn settle_value(key: &str, value: &mut Value, locate: &dyn Fn(&str, bool) -> String) -> Result<()> {
    if ["sweep", "name", "description", "extends", "unset"].contains(&check::segments(key)[0].as_str()) {
        return Err(Error::input(format!("`{key}` cannot be an axis")));
    }
    let mut layer = nest(key, value.clone());
    check::layer(Node::root(), &layer, "")?;
    paths::rewrite(Node::root(), &mut layer, locate);
    *value = check::segments(key).iter().fold(layer.into(), |outer: Value, name| outer[name].clone());
    Ok(())
}

fn settle_axis(
    group: &str,
    key: &str,
    axis: &mut Value,
    locate: &dyn Fn(&str, bool) -> String,
) -> Result<()> {
    let node = check::dotted(key)?;
    let values = match (group, axis.clone().try_into()) {
        ("random", Ok(Draw::Choice(_))) => &mut axis["choice"],
        ("random", Ok(draw @ (Draw::Uniform([low, high]) | Draw::LogUniform([low, high])))) => {
            if !(low < high && (high - low).is_finite()) || matches!(draw, Draw::LogUniform(_)) && low <= 0.0
            {
                return Err(Error::input("the bounds must rise, and be positive for `log_uniform`"));
            }
            let bound = |bound: f64| {
                if node.0["type"] == "integer" { Value::from(bound as i64) } else { bound.into() }
            };
            return [low, high].into_iter().try_for_each(|edge| settle_value(key, &mut bound(edge), locate));
        }
        ("random", Err(_)) => {
            return Err(Error::input(format!("`{key}` does not say how it is drawn")).hint(
                "write { uniform = [LOW, HIGH] }, { log_uniform = [LOW, HIGH] } or { choice = [...] }",
            ));
        }
        _ => axis,
    };
    let values = values.as_array_mut().filter(|values| !values.is_empty());
    let values = values
        .ok_or_else(|| Error::input(format!("the axis `{key}` must be a list of one or more values")))?;
    values.iter_mut().try_for_each(|value| settle_value(key, value, locate))
}

/// Gives every axis its dotted name, checks its values, and makes their paths absolute.
pub fn settle(sweep: &mut Table, locate: &dyn Fn(&str, bool) -> String) -> Result<()> {
    let blame = |key: String| {
        move |mut error: Error| {
            error.0.key = Some(key);
            error
        }
    };
    let is_leaf = |key: &str, _: &Table| !check::dotted(key).is_ok_and(Node::is_table);
    for group in ["grid", "zip", "random"] {
        let Some(axes) = sweep.get_mut(group).and_then(Value::as_table_mut) else { continue };
        *axes = flatten(std::mem::take(axes), "", &|key, inner| {
            is_leaf(key, inner) || inner.is_empty() || inner.contains_key("choice")
        });
        for (key, axis) in axes.iter_mut().filter(|(key, _)| (group, key.as_str()) != ("random", "trials")) {
            settle_axis(group, key, axis, locate).map_err(blame(format!("sweep.{group}.{key}")))?;
        }
    }
    for entry in sweep.get_mut("exclude").and_then(Value::as_array_mut).into_iter().flatten() {
        let not_a_table = || Error::input("each entry of `exclude` must be a table of axes and their values");
        let entry = entry.as_table_mut().filter(|entry| !entry.is_empty()).ok_or_else(not_a_table);
        let settled = entry
            .and_then(|entry| entry.iter_mut().try_for_each(|(key, value)| settle_value(key, value, locate)));
        settled.map_err(blame("sweep.exclude".into()))?;
    }
    Ok(())
}
