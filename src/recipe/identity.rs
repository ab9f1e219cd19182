//! The settings that are part of a run's id.
//!
//! A key is left out at its first released default, so neither a new key nor a changed default changes
//! the id of an earlier run.

use serde_json::{Map, Value, json};

use super::check::join;
use super::config::Recipe;
use super::defaults::{CHANGED_DEFAULTS, ChangedDefault};
use super::schema::Node;
use super::template::is_template;

/// For a dotted key and its table's kind, the value at which it is left out, if that is not its default.
type LeftOutAt<'a> = &'a dyn Fn(&str, Option<&str>) -> Option<Value>;

impl Node {
    /// `value` without its released defaults and without the keys that are no part of a run's id.
    pub fn identity(self, value: &Value) -> Value {
        self.without(value, "", &|key, kind| released(&CHANGED_DEFAULTS, key, kind))
    }

    /// Like `identity`, but by the current defaults.
    pub(super) fn plain_identity(self, value: &Value) -> Value {
        self.without(value, "", &|_, _| None)
    }

    fn without(self, value: &Value, path: &str, left_out_at: LeftOutAt) -> Value {
        if let Some((table, items)) = self.tables().zip(value.as_array()) {
            return items.iter().map(|item| table.without(item, path, left_out_at)).collect();
        }
        let Some(fields) = value.as_object().filter(|_| self.is_table()) else { return value.clone() };
        let kind = value["kind"].as_str().filter(|kind| !is_template(kind));
        let mut kept = Map::new();
        for (name, field) in fields.iter().filter(|(_, field)| !field.is_null()) {
            let Some(node) = self.key(name, kind).filter(|node| node.0["x-outside-id"] != true) else {
                continue;
            };
            let key = join(path, name);
            let identity = node.without(field, &key, left_out_at);
            if identity != left_out_at(&key, kind).unwrap_or_else(|| node.plain_identity(&node.0["default"]))
            {
                kept.insert(name.clone(), identity);
            }
        }
        kept.into()
    }
}

/// Null stands for a default that no value equals.
fn released(changes: &[ChangedDefault], key: &str, kind: Option<&str>) -> Option<Value> {
    let first = changes.iter().find(|change| change.concerns(key, kind))?;
    Some(first.released.clone().unwrap_or_default())
}

impl Recipe {
    pub fn identity(&self) -> Value {
        Node::root().identity(&json!(self))
    }

    /// For a stored recipe, the keys whose defaults have changed since it was stored.
    pub fn released_defaults(&self) -> Vec<String> {
        let is_later =
            |change: &&ChangedDefault| self.record.as_ref().is_some_and(|own| change.format > own.format);
        CHANGED_DEFAULTS.iter().filter(is_later).map(|change| change.key.clone()).collect()
    }

    /// The `format` of the lock that it was stored with. That says which defaults it has, so its runs keep it.
    pub fn stored_format(&self) -> Option<u32> {
        self.record.as_ref().map(|record| record.format)
    }

    /// For a stored recipe, the recorded id, and the settings as the release that stored it counted them.
    /// With the same inputs, those give that id again unless the recipe has been changed.
    pub fn recorded_identity(&self) -> Option<(&str, Value)> {
        self.recorded_identity_under(&CHANGED_DEFAULTS)
    }

    pub(super) fn recorded_identity_under(&self, changes: &[ChangedDefault]) -> Option<(&str, Value)> {
        let record = self.record.as_ref()?;
        let left_out_at = |key: &str, kind: Option<&str>| {
            let was_optional = |change: &ChangedDefault| {
                change.concerns(key, kind) && change.optional && change.format > record.format
            };
            match record.implied.get(key) {
                Some(value) => Some(value.clone()),
                None if changes.iter().any(was_optional) => Some(Value::Null),
                None => released(changes, key, kind),
            }
        };
        Some((&record.id, Node::root().without(&json!(self), "", &left_out_at)))
    }
}
