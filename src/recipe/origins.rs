//! Where each key of a recipe was written.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::check;
use crate::error::{Error, Place};
use crate::results::RECIPE;

/// Where each dotted key was last written.
#[derive(Debug, Clone, Default)]
pub struct Origins(pub(super) HashMap<String, Place>);

impl Origins {
    /// Where a key was written, or else the nearest table that contains it.
    fn place(&self, key: Option<&str>) -> Option<&Place> {
        std::iter::successors(key, |key| Some(key.rsplit_once('.')?.0)).find_map(|key| self.0.get(key))
    }

    /// Underlines the key that an error blames.
    pub fn locate(&self, error: Error) -> Error {
        match self.place(error.0.key.as_deref()) {
            Some(place) => advise(error, place).at(place.clone()),
            None => error,
        }
    }

    /// Where a key's relative paths start: at its file, or for a flag at the working folder.
    pub(super) fn folder_of(&self, key: &str) -> PathBuf {
        let file = self.place(Some(key)).and_then(|place| Path::new(&*place.origin).canonicalize().ok());
        file.and_then(|file| Some(file.parent()?.into())).or(std::env::current_dir().ok()).unwrap_or_default()
    }

    /// Blames `keys` on what is written under the key `source`.
    pub(super) fn redirect(&mut self, keys: Vec<String>, source: impl Fn(&str) -> String) {
        for key in keys {
            let place = self.place(Some(&source(&key))).cloned();
            self.0.extend(place.map(|place| (key, place)));
        }
    }
}

/// A stored recipe is not for editing, so an input that has moved is named on the command line.
fn advise(error: Error, place: &Place) -> Error {
    let is_path = |key: &String| {
        check::dotted(key).is_ok_and(|node| ["path", "source"].iter().any(|own| node.0["format"] == *own))
    };
    let is_stored = place.origin.ends_with(&format!("/{RECIPE}"))
        && Path::new(&*place.origin).with_file_name("lock.json").exists();
    match error.0.key.clone().filter(|key| is_stored && error.0.place.is_none() && is_path(key)) {
        Some(key) => error.also(format!("if it or the run has moved, pass --set {key}=PATH")),
        None => error,
    }
}
