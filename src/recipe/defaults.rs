//! The table of changed defaults, which lets a wrong default be fixed without losing stored runs.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

/// One row of `changed_defaults.toml`, which explains the fields.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChangedDefault {
    pub format: u32,
    pub key: String,
    pub kind: Option<String>,
    pub released: Option<Value>,
    #[serde(default)]
    pub optional: bool,
}

impl ChangedDefault {
    /// Whether it is about `key`, in a table of this kind.
    pub fn concerns(&self, key: &str, kind: Option<&str>) -> bool {
        self.key == key && self.kind.as_deref().is_none_or(|own| Some(own) == kind)
    }
}

pub static CHANGED_DEFAULTS: LazyLock<Vec<ChangedDefault>> =
    LazyLock::new(|| parse(include_str!("changed_defaults.toml")));

pub fn parse(text: &str) -> Vec<ChangedDefault> {
    #[derive(Deserialize)]
    struct Rows {
        #[serde(default)]
        change: Vec<ChangedDefault>,
    }
    toml::from_str::<Rows>(text).expect("a test reads the table").change
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::io::{atomic, text};
    use crate::recipe::check::join;
    use crate::recipe::schema::Node;
    use crate::testing::fixture;

    /// Each key's default, or null, under the name `KEY` or `KEY (KIND)`.
    fn collect(node: Node, path: &str, kind: Option<&str>, found: &mut BTreeMap<String, Value>) {
        for (name, child) in node.own_keys().filter(|(name, _)| *name != "kind") {
            let key = join(path, name);
            let name = kind.map_or(key.clone(), |kind| format!("{key} ({kind})"));
            if child.is_table() {
                found.insert(name, child.plain_identity(&child.0["default"]));
                collect(child, &key, kind, found);
            } else {
                found.insert(name, child.0["default"].clone());
            }
        }
        if let Some(entry) = node.entries().filter(|entry| entry.is_table()) {
            collect(entry, &join(path, "*"), kind, found);
        }
        for (name, variant) in node.kinds() {
            collect(variant, path, Some(name), found);
        }
    }

    #[test]
    fn a_default_changes_only_with_a_row_in_the_table() {
        let path = fixture("released_defaults.json");
        let mut released: BTreeMap<String, Value> = text::read_json(&path).unwrap_or_default();
        let mut current = BTreeMap::new();
        collect(Node::root(), "", None, &mut current);
        if std::env::var_os("RUNNER_UPDATE").is_some() {
            for (name, default) in &current {
                released.entry(name.clone()).or_insert(default.clone());
            }
            atomic::write_json(&path, &released).unwrap();
        }
        for (name, default) in &current {
            let then =
                released.get(name).unwrap_or_else(|| panic!("{name} is new: run with RUNNER_UPDATE=1"));
            let (key, kind) = match name.split_once(" (") {
                Some((key, kind)) => (key, kind.strip_suffix(')')),
                None => (name.as_str(), None),
            };
            let explains = |row: &ChangedDefault| {
                row.concerns(key, kind)
                    && if then.is_null() { row.optional } else { row.released.as_ref() == Some(then) }
            };
            assert!(
                then == default || CHANGED_DEFAULTS.iter().any(explains),
                "the default of {name} was released as {then} and is {default}: add a row to changed_defaults.toml"
            );
        }
    }
}
