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

/// What a run writes at its end. It is no part of the run's id.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ExportConfig {
    /// `false` keeps no `model/`, for trials that need only their metrics. Those are the same.
    pub model: bool,
    /// The servers that have to load the model: `vllm`, `sglang` and `llama.cpp`. A recipe that one of them could not is
    /// refused before it trains.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub serve_with: Vec<ServerName>,
}

impl Default for ExportConfig {
    fn default() -> Self {
        Self { model: true, serve_with: Vec::new() }
    }
}
