//! A run's settings by dotted key, and those that tell several runs apart.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use serde_json::{Value, json};

use super::config::Recipe;
use super::{check, paths};
use crate::error::Result;
use crate::io::hash;
use crate::results::Lock;

/// A run's settings by dotted key, and the hashes of its inputs under names such as `(data contents)`.
#[derive(Clone, Default)]
pub struct Settings(pub BTreeMap<String, Value>);

fn flatten(value: Value, path: &str, here: &Path, keys: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(fields) => {
            fields
                .into_iter()
                .for_each(|(name, field)| flatten(field, &check::join(path, &name), here, keys));
        }
        Value::Array(tables) if tables.first().is_some_and(Value::is_object) => {
            (0..)
                .zip(tables)
                .for_each(|(index, table)| flatten(table, &format!("{path}.{index}"), here, keys));
        }
        Value::Null => {}
        mut value => {
            let items = if let Value::Array(items) = &mut value {
                &mut items[..]
            } else {
                std::slice::from_mut(&mut value)
            };
            for item in items {
                if let Some(path) = item.as_str().filter(|text| text.starts_with('/')) {
                    *item = paths::relative(path, here).trim_start_matches("./").into();
                }
            }
            keys.insert(path.into(), value);
        }
    }
}

/// Whether a key can change a result. A path counts, since it names an input better than its hash does.
fn matters(key: &str) -> bool {
    let names = Vec::from_iter(key.split('.'));
    let mut outwards = (1..=names.len()).filter_map(|depth| check::dotted(&names[..depth].join(".")).ok());
    ["train.batch_size", "train.accumulate"].contains(&key)
        || !outwards
            .any(|node| node.0["x-outside-id"] == true && (node.has_keys() || !paths::may_be_in(node)))
}

impl Settings {
    pub fn of_json(tables: Value) -> Self {
        let mut keys = BTreeMap::new();
        flatten(tables, "", &std::env::current_dir().unwrap_or_default(), &mut keys);
        Self(keys)
    }

    pub fn of(recipe: &Recipe, lock: &Lock) -> Self {
        let Self(mut keys) = Self::of_json(json!(recipe.without_secrets()));
        let data = lock
            .data
            .iter()
            .map(|(table, files)| (table, Vec::from_iter(files.iter().map(|file| &file.hash))));
        let models = lock.models.iter().map(|(table, model)| (table, model.files.values().collect()));
        for (table, hashes) in data.chain(models) {
            keys.insert(format!("({table} contents)"), hash::of_json(&json!(hashes))[..12].into());
        }
        Self(keys)
    }

    /// Fails for a key that no recipe has.
    pub fn check_key(key: &str) -> Result<()> {
        check::dotted(key).map(drop)
    }

    /// All the keys in which the runs differ.
    pub fn differing(runs: &[&Self]) -> Vec<String> {
        let all = BTreeSet::from_iter(runs.iter().flat_map(|run| run.0.keys()));
        all.into_iter()
            .filter(|key| runs.iter().any(|run| run.0.get(*key) != runs[0].0.get(*key)))
            .cloned()
            .collect()
    }

    /// A small set of keys that tells the runs apart. It skips keys that cannot change a result. Input
    /// hashes, and defaults of a table that only some runs have, are added only if the other keys are not
    /// enough.
    pub fn distinguishing(runs: &[&Self]) -> Vec<String> {
        let is_telling = |key: &String| {
            let Ok(node) = check::dotted(key) else { return !key.starts_with('(') };
            let mut values = runs.iter().filter_map(|run| run.0.get(key));
            let first = values.next();
            first != node.0.get("default") || values.any(|value| Some(value) != first)
        };
        let (mut chosen, rest): (Vec<_>, Vec<_>) =
            Self::differing(runs).into_iter().filter(|key| matters(key)).partition(is_telling);
        for key in rest.into_iter().rev() {
            let mut seen = HashMap::new();
            let adds = runs.iter().any(|run| {
                let others = Vec::from_iter(chosen.iter().map(|other| run.0.get(other)));
                *seen.entry(others).or_insert(run.0.get(&key)) != run.0.get(&key)
            });
            if adds {
                chosen.push(key);
            }
        }
        chosen
    }
}
