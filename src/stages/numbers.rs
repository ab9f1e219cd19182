//! Caching for a stage whose output is a short list of numbers.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::entry::Entry;
use crate::error::Result;
use crate::io::{atomic, hash, text};

const FORMAT: u32 = 1;
const FILE: &str = "figures.json";

impl Entry {
    /// `None` if the stage has not run, or its file is damaged.
    pub(super) fn cached_numbers<T: DeserializeOwned>(&self) -> Option<Vec<T>> {
        let file: Value = text::read_json(&self.folder.join(FILE)).ok()?;
        if file["format"] != FORMAT || file["checksum"] != hash::of_json(&file["figures"]) {
            return None;
        }
        text::from_json(&file["figures"]).ok()
    }

    /// Returns the cached numbers, or computes them with `measure` and caches them.
    pub(super) fn numbers<T: Serialize + DeserializeOwned>(
        &self,
        measure: impl FnOnce() -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        if let Some(numbers) = self.cached_numbers() {
            return Ok(numbers);
        }
        let numbers = measure()?;
        let file =
            json!({ "format": FORMAT, "checksum": hash::of_json(&json!(numbers)), "figures": numbers });
        atomic::write_json(&self.folder.join(FILE), &file).map(|()| numbers)
    }
}

#[cfg(test)]
#[test]
fn numbers_are_measured_once_and_again_if_a_digit_changes() {
    let (store, _folder) = crate::io::Store::temporary();
    let entry = Entry::new(&store, "stage", 1, Value::Null);
    let numbers = |fresh: f64| entry.numbers(|| Ok(vec![fresh, 0.1 + 0.2])).unwrap()[0];
    assert_eq!([numbers(1.25), numbers(2.5)], [1.25; 2]);
    let path = entry.folder.join(FILE);
    std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace("1.25", "7.25")).unwrap();
    assert_eq!(numbers(2.5), 2.5);
}
