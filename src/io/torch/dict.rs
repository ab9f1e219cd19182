//! Looking up tensors and numbers in a saved dict.

use std::collections::BTreeMap;
use std::path::Path;

use super::archive::open;
use super::tensor;
use crate::error::{Error, Result, suggest};
use crate::io::weights::Stored;

/// Where trainers keep the weights in a checkpoint.
const USUAL_KEYS: [&str; 3] = ["model_state", "model", "state_dict"];

/// A value of the dict.
pub enum Entry {
    Tensor(Stored),
    Integers(Vec<i64>),
    Other,
}

/// The dict's string keys. Only the values of the `wanted` keys are inspected, and no tensor data is read.
pub fn list(path: &Path, wanted: &[&str]) -> Result<BTreeMap<String, Entry>> {
    open(path, |archive, dict| {
        let each = dict.into_iter().map(|(name, value)| {
            let entry = match archive.integers(value) {
                _ if !wanted.contains(&name) => None,
                Some(integers) => Some(Entry::Integers(integers)),
                None => tensor::locate(archive, name, value).map(Entry::Tensor),
            };
            (name.into(), entry.unwrap_or(Entry::Other))
        });
        Ok(each.collect())
    })
}

/// The tensors of the dict under the dotted `key`. Without a key, those under one of `USUAL_KEYS`, or else those at the
/// top level.
pub fn state(path: &Path, key: Option<&str>) -> Result<Vec<Stored>> {
    open(path, |archive, mut dict| {
        let holds_dict = |name: &&str| dict.get(name).and_then(|&id| archive.dict(id)).is_some();
        let usual = Vec::from_iter(USUAL_KEYS.into_iter().filter(holds_dict));
        if key.is_none() && usual.len() > 1 {
            return Err(Error::input(format!(
                "{} has dicts under `{}`",
                path.display(),
                usual.join("` and `")
            ))
            .hint("choose one with `init_key`"));
        }
        for name in key.map_or(usual, |key| key.split('.').collect()) {
            dict = dict.get(name).and_then(|&id| archive.dict(id)).ok_or_else(|| {
                Error::input(format!("{} has no dict under `{name}`", path.display()))
                    .hint(suggest(name, dict.keys().filter(|other| **other != name)))
            })?;
        }
        let tensors =
            Vec::from_iter(dict.iter().filter_map(|(name, &value)| tensor::locate(archive, name, value)));
        if tensors.is_empty() {
            let keys = Vec::from_iter(dict.into_keys().take(24)).join("`, `");
            return Err(Error::input(format!("{} has no tensors under the keys `{keys}`", path.display()))
                .hint("name the dict of weights in `init_key`"));
        }
        Ok(tensors)
    })
}

/// The integer under these nested keys, if there is one.
pub fn integer(path: &Path, keys: &[&str]) -> Result<Option<i64>> {
    open(path, |archive, dict| {
        let found =
            || keys[1..].iter().try_fold(*dict.get(keys[0])?, |id, key| archive.dict(id)?.remove(key));
        Ok(found().and_then(|id| archive.integer(id)))
    })
}
