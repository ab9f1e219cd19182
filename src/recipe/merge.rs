//! Putting one layer on the layers below it.

use figment::Figment;
use figment::providers::Serialized;
use toml::{Table, Value};

use super::check::{kind_of, segments};
use super::layer::Layer;
use super::schema::Node;
use crate::error::{Error, Result};

/// Tables merge and all else replaces, once the layer has removed what it displaces.
pub fn apply(mut below: Table, mut layer: Layer) -> Result<Table> {
    for key in &layer.unset {
        remove(&mut below, &segments(key));
    }
    displace(Node::root(), &mut below, &mut layer.values);
    let merged = Figment::from(Serialized::defaults(below)).merge(Serialized::defaults(layer.values));
    merged.extract().map_err(|error| Error::input(error.to_string()))
}

fn remove(table: &mut Table, key: &[String]) {
    match key {
        [] => {}
        [name] => drop(table.remove(name)),
        [name, rest @ ..] => table
            .get_mut(name)
            .and_then(Value::as_table_mut)
            .into_iter()
            .for_each(|inner| remove(inner, rest)),
    }
}

fn displace(node: Node, below: &mut Table, above: &mut Table) {
    if let Some(kind) =
        kind_of(above).filter(|&kind| kind_of(below).or(node.default_kind()).is_some_and(|old| old != kind))
    {
        below.retain(|name, _| node.key(name, Some(kind)).is_some());
    }
    above.retain(|name, value| {
        let Some(child) = node.key(name, None).filter(|child| !child.is_any()) else { return true };
        child.list("x-displaces").for_each(|rival| drop(below.remove(rival.text())));
        match value {
            Value::Boolean(false) if child.is_table() => {
                below.remove(name);
                false
            }
            // A table that only removes things must not come into being by that.
            Value::Table(inner) if !inner.is_empty() => {
                displace(
                    child,
                    below.get_mut(name).and_then(Value::as_table_mut).unwrap_or(&mut Table::new()),
                    inner,
                );
                !inner.is_empty()
            }
            _ => true,
        }
    });
}
