//! `lineage.json`: a run's initial weights and kept layers. The run and its exports each have a copy.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::Result;
use crate::io::{atomic, text};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lineage {
    format: u32,
    /// Identifies the weights before any training.
    pub start: String,
    /// The source's layers that it keeps.
    pub layers: Vec<usize>,
    /// In a run, the `config.json` that its export will have.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub config: Value,
}

impl Lineage {
    pub const FILE: &str = "lineage.json";
    const FORMAT: u32 = 1;

    pub fn new(start: String, layers: Vec<usize>) -> Self {
        Self { format: Self::FORMAT, start, layers, config: Value::Null }
    }

    pub fn with_config(self, config: Value) -> Self {
        Self { config, ..self }
    }

    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::FILE);
        text::check_format(&path, Self::FORMAT)?;
        path.is_file().then(|| text::read_json(&path)).transpose()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        atomic::write_json(&folder.join(Self::FILE), self)
    }
}
