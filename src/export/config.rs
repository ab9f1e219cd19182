//! `[export]`

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ServerName {
    Vllm,
    Sglang,
    #[serde(rename = "llama.cpp")]
    LlamaCpp,
}

/// What a run exports when it ends. This table is not part of the run's id.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ExportConfig {
    /// `false` skips writing `model/`, for trials that need only their metrics. The metrics do not change.
    pub model: bool,
    /// The servers that must be able to load the model: `vllm`, `sglang` and `llama.cpp`. If one of them could not,
    /// the recipe is refused before training.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub serve_with: Vec<ServerName>,
}

impl Default for ExportConfig {
    fn default() -> Self {
        Self { model: true, serve_with: Vec::new() }
    }
}
