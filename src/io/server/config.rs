//! The keys of `[target.server]`.

use reqwest::Url;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A running vLLM, SGLang or llama.cpp server that serves the target. It generates the answers to prompts instead of
/// the local copy.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ServerConfig {
    /// The base URL of its OpenAI-compatible API, such as `http://127.0.0.1:8000/v1`.
    #[schemars(extend("x-outside-id" = true))]
    pub url: String,
    /// The target's model name on the server. By default, the only model that the server lists.
    pub model: Option<String>,
    /// How many requests are in flight at a time.
    #[serde(default = "default_concurrency")]
    #[schemars(range(min = 1, max = 1024), extend("x-outside-id" = true))]
    pub concurrency: usize,
    /// The name of the environment variable that holds its API key.
    #[schemars(extend("x-outside-id" = true))]
    pub api_key_env: Option<String>,
    /// The timeout of one request, in seconds.
    #[serde(default = "default_timeout")]
    #[schemars(range(min = 0.1, max = 86_400), extend("x-outside-id" = true))]
    pub timeout: f64,
    /// How many times a request is retried after a 429, a 5xx, a timeout or a lost connection.
    #[serde(default = "default_retries")]
    #[schemars(range(max = 1000), extend("x-outside-id" = true))]
    pub max_retries: u32,
}

fn default_concurrency() -> usize {
    16
}

fn default_timeout() -> f64 {
    600.0
}

fn default_retries() -> u32 {
    8
}

impl ServerConfig {
    pub fn at(url: &str, api_key_env: Option<String>) -> Self {
        let (concurrency, timeout, max_retries) =
            (default_concurrency(), default_timeout(), default_retries());
        Self { url: url.into(), model: None, concurrency, api_key_env, timeout, max_retries }
    }

    /// Validates the settings without contacting the server, and returns the API's base URL. A URL with no path gets
    /// `/v1`.
    pub fn base(&self) -> Result<Url> {
        // The recipe is stored in run records, so reject an API key pasted in place of a name. Keys often look like
        // variable names, but have lowercase letters.
        let is_name = |name: &String| {
            let is_uppercase = name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
            !name.is_empty() && (is_uppercase || std::env::vars_os().any(|(known, _)| known == name.as_str()))
        };
        if !self.api_key_env.iter().all(is_name) {
            return Err(Error::input("`api_key_env` is not the name of an environment variable")
                .hint("put the key in a variable, such as VLLM_API_KEY, and write only that name here")
                .key("target.server.api_key_env"));
        }
        let url = Url::parse(self.url.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url = url.ok_or_else(|| {
            Error::input("the server's address is not an http or https URL")
                .hint("write it as in http://127.0.0.1:8000/v1")
                .key("target.server.url")
        })?;
        let path = url.path().trim_end_matches('/').to_owned();
        url.set_path(if path.is_empty() { "/v1" } else { &path });
        Ok(url)
    }
}
