//! Stacking layers. figment merges them; what a layer removes is first taken out of those below it.

use figment::providers::Serialized;
use figment::value::{Dict, Map};
use figment::{Figment, Metadata, Profile, Provider};
use toml::{Table, Value};

use super::axes::GROUPS;
use super::check::{join, kind_of, segments};
use super::layer::Layer;
use super::schema::Node;
use crate::error::{Error, Result};

impl Provider for Layer {
    fn metadata(&self) -> Metadata {
        Metadata::named("a layer of the recipe")
    }

    fn data(&self) -> figment::Result<Map<Profile, Dict>> {
        Serialized::defaults(&self.values).data()
    }
}

/// Layers, lowest priority first.
#[derive(Clone, Default)]
pub struct Stack(Vec<Layer>);

impl Stack {
    /// A stack of one layer that is already merged.
    pub fn of(values: Table) -> Self {
        Self(vec![Layer { values, ..Layer::default() }])
    }

    pub fn push(&mut self, layer: Layer) -> Result<()> {
        self.remove(layer.unset.iter().map(|key| segments(key)));
        for key in &layer.unset {
            self.unset_axes(&segments(key));
        }
        // The layer's origins are dropped here, since `Layered` keeps them for the whole recipe.
        self.push_table(Node::root(), layer.values)
    }

    fn push_table(&mut self, node: Node, mut values: Table) -> Result<()> {
        let below = if self.0.is_empty() { Table::new() } else { self.merged()? };
        edit_lists(node, &below, &mut values, "")?;
        let mut displaced = Vec::new();
        displace(node, &below, &mut values, &[], &mut displaced);
        self.remove(displaced);
        self.0.push(Layer { values, ..Layer::default() });
        Ok(())
    }

    /// An axis is one key with dots in it, however it is spelt.
    fn unset_axes(&mut self, key: &[String]) {
        let [sweep, group, parts @ ..] = key else { return };
        let name = parts.join(".");
        for layer in self.0.iter_mut().filter(|_| sweep == "sweep") {
            if let Some(Value::Table(axes)) =
                layer.values.get_mut(sweep).and_then(|sweep| sweep.get_mut(group))
            {
                axes.retain(|axis, _| axis != name && !axis.starts_with(&format!("{name}.")));
            }
        }
    }

    /// Tables merge, and all else replaces.
    pub fn merged(&self) -> Result<Table> {
        if let [only] = &self.0[..] {
            return Ok(only.values.clone());
        }
        self.0
            .iter()
            .fold(Figment::new(), Figment::merge)
            .extract()
            .map_err(|error| Error::input(error.to_string()))
    }

    pub fn remove(&mut self, keys: impl IntoIterator<Item = Vec<String>>) {
        for key in keys {
            self.0.iter_mut().for_each(|layer| remove(&mut layer.values, &key));
        }
    }
}

/// Merges `above` onto `below`, where both are tables with the schema `node`.
pub fn overlay(node: Node, below: Table, above: Table) -> Result<Table> {
    let mut stack = Stack::of(below);
    stack.push_table(node, above)?;
    stack.merged()
}

/// Where a layer sets keys inside a list of tables, as `data.mix.0.weight` does, gives it the whole changed list.
fn edit_lists(node: Node, below: &Table, above: &mut Table, path: &str) -> Result<()> {
    for (name, value) in above.iter_mut() {
        let (Some(child), Value::Table(edits)) = (node.key(name, None), &mut *value) else { continue };
        let key = join(path, name);
        let Some(entry) = child.tables() else {
            edit_lists(
                child,
                below.get(name).and_then(Value::as_table).unwrap_or(&Table::new()),
                edits,
                &key,
            )?;
            continue;
        };
        let mut list = below.get(name).and_then(Value::as_array).cloned().unwrap_or_default();
        let count = list.len();
        for (index, edit) in std::mem::take(edits) {
            let table = index.parse().ok().and_then(|index: usize| list.get_mut(index)?.as_table_mut());
            let table = table.ok_or_else(|| {
                Error::input(format!("`{key}` has no table {index}"))
                    .hint(format!("it has {count}, counted from 0"))
                    .key(join(&key, &index))
            })?;
            *table = overlay(entry, std::mem::take(table), edit.as_table().cloned().unwrap_or_default())?;
        }
        *value = list.into();
    }
    Ok(())
}

pub fn remove(table: &mut Table, key: &[String]) {
    let [name, rest @ ..] = key else { return };
    match (table.get_mut(name), rest) {
        (_, []) => drop(table.remove(name)),
        (Some(Value::Table(inner)), _) => remove(inner, rest),
        (Some(Value::Array(items)), [index, rest @ ..]) => {
            match index.parse().ok().filter(|index: &usize| *index < items.len()) {
                Some(index) if rest.is_empty() => drop(items.remove(index)),
                Some(index) if let Some(inner) = items[index].as_table_mut() => remove(inner, rest),
                _ => {}
            }
        }
        _ => {}
    }
}

/// Finds the keys `below` that a layer removes: those of another kind, those that exclude one of its own
/// keys, and the tables that it sets to `false`.
fn displace(node: Node, below: &Table, above: &mut Table, path: &[String], displaced: &mut Vec<Vec<String>>) {
    let key = |name: &str| [path, &[name.to_owned()]].concat();
    let old_kind = kind_of(below).or(node.default_kind());
    if let Some(kind) = kind_of(above).filter(|&kind| old_kind.is_some_and(|old| old != kind)) {
        displaced
            .extend(below.keys().filter(|name| node.key(name, Some(kind)).is_none()).map(|name| key(name)));
    }
    above.retain(|name, value| {
        let Some(child) = node.key(name, None) else { return true };
        // An axis replaces the one of its name whole, also in another group.
        if child.is_any() {
            let is_axis =
                matches!(path, [sweep, group] if sweep == "sweep" && GROUPS.contains(&group.as_str()));
            let groups = GROUPS.iter().filter(|_| is_axis);
            displaced.extend(groups.map(|group| ["sweep", group, name].map(String::from).into()));
            return true;
        }
        displaced.extend(child.list("x-displaces").map(|rival| key(rival.text())));
        match value {
            Value::Boolean(false) if child.has_keys() => {
                displaced.push(key(name));
                false
            }
            // A table that only removes things must not come into being by that.
            Value::Table(inner) if !inner.is_empty() => {
                displace(
                    child,
                    below.get(name).and_then(Value::as_table).unwrap_or(&Table::new()),
                    inner,
                    &key(name),
                    displaced,
                );
                !inner.is_empty()
            }
            _ => true,
        }
    });
}
