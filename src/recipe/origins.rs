//! Where each key of a recipe was written.

use std::collections::HashMap;

use crate::error::{Error, Place};

/// Where each dotted key was last written.
#[derive(Debug, Clone, Default)]
pub struct Origins(pub(super) HashMap<String, Place>);

impl Origins {
    /// Underlines the key that an error blames, or else the nearest table around it.
    pub fn locate(&self, error: Error) -> Error {
        let mut outwards = std::iter::successors(error.0.key.as_deref(), |key| Some(key.rsplit_once('.')?.0));
        match outwards.find_map(|key| self.0.get(key)) {
            Some(place) => error.at(place.clone()),
            None => error,
        }
    }
}
