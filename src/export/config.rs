//! `[export]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a run writes at its end. It is no part of the run's id.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ExportConfig {
    /// `false` keeps no `model/`, for trials that need only their metrics. Those are the same.
    pub model: bool,
}

impl Default for ExportConfig {
    fn default() -> Self {
        Self { model: true }
    }
}
