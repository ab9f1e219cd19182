//! Where each key of a recipe was written.

use std::collections::HashMap;
use std::path::Path;

use super::check;
use crate::error::{Error, Place};
use crate::results::RECIPE;

/// Where each dotted key was last written.
#[derive(Debug, Clone, Default)]
pub struct Origins(pub(super) HashMap<String, Place>);

impl Origins {
    /// Underlines the key that an error blames, or else the nearest table around it.
    pub fn locate(&self, error: Error) -> Error {
        let mut outwards = std::iter::successors(error.0.key.as_deref(), |key| Some(key.rsplit_once('.')?.0));
        match outwards.find_map(|key| self.0.get(key)) {
            Some(place) => advise(error, place).at(place.clone()),
            None => error,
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
