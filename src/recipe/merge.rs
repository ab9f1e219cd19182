//! Stacking layers. figment merges them; what a layer removes is first taken out of those below it.

use figment::providers::Serialized;
use figment::value::{Dict, Map};
use figment::{Figment, Metadata, Profile, Provider};
use toml::{Table, Value};

use super::axes::GROUPS;
use super::check::{kind_of, segments};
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

/// Layers, the weakest first.
#[derive(Clone, Default)]
pub struct Stack(Vec<Layer>);

impl Stack {
    pub fn push(&mut self, mut layer: Layer) -> Result<()> {
        self.remove(layer.unset.iter().map(|key| segments(key)));
        for key in &layer.unset {
            self.unset_axes(&segments(key));
        }
        let mut displaced = Vec::new();
        displace(Node::root(), &self.merged()?, &mut layer.values, &[], &mut displaced);
        self.remove(displaced);
        // The recipe as a whole keeps the places of its keys.
        self.0.push(Layer { values: layer.values, ..Layer::default() });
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

fn remove(table: &mut Table, key: &[String]) {
    match key {
        [] => {}
        [name] => drop(table.remove(name)),
        [name, rest @ ..] => {
            if let Some(Value::Table(inner)) = table.get_mut(name) {
                remove(inner, rest);
            }
        }
    }
}

/// Finds the keys `below` that a layer displaces: those of another kind, the rivals of its own keys, and the
/// tables that it sets to `false`.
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
            displaced.extend(GROUPS.map(|group| ["sweep", group, name].map(String::from).into()));
            return true;
        }
        displaced.extend(child.list("x-displaces").map(|rival| key(rival.text())));
        match value {
            Value::Boolean(false) if child.is_table() => {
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
