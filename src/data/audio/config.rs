//! The keys of `kind = "audio"`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const DEFAULT_COLUMNS: [&str; 8] =
    ["audio", "audio_filepath", "audio_path", "path", "file", "file_name", "filename", "wav"];

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Audio {
    /// The clips' language as a code such as `en`, or `auto` to let the target detect it.
    pub language: String,
    /// The maximum number of tokens in a transcript.
    #[schemars(range(min = 1))]
    pub max_new_tokens: usize,
    /// The fraction of the clips that may be unreadable. Those are skipped, and more than that fails the run.
    #[schemars(range(min = 0, max = 1))]
    pub max_failed_fraction: f64,
    /// The column with the clips' paths (relative to the manifest's folder), or with their bytes in a Parquet file. By
    /// default the first of `audio`, `audio_filepath`, `audio_path`, `path`, `file`, `file_name`, `filename` and `wav`.
    #[schemars(extend("x-outside-id" = true))]
    pub audio_column: Option<String>,
}

impl Default for Audio {
    fn default() -> Self {
        Self { language: "en".into(), max_new_tokens: 128, max_failed_fraction: 0.1, audio_column: None }
    }
}

/// A language code in lower case, or `None` for `auto`.
pub fn language(text: &str) -> Result<Option<String>> {
    match text.to_lowercase() {
        code if code == "auto" => Ok(None),
        code if (2..=3).contains(&code.len()) && code.bytes().all(|byte| byte.is_ascii_lowercase()) => {
            Ok(Some(code))
        }
        _ => Err(Error::input(format!("`{text}` is not a language code"))
            .hint("write one such as `en` or `fr`, or `auto`")),
    }
}

impl Audio {
    /// The columns of a manifest that are read.
    pub(super) fn columns(&self) -> Vec<&str> {
        self.audio_column.as_deref().into_iter().chain(DEFAULT_COLUMNS).chain(["offset", "start"]).collect()
    }

    /// The column that holds the clips or their paths, in a table with these columns.
    pub(super) fn column<'a>(&'a self, columns: &[&'a str]) -> Result<&'a str> {
        let find = |name: &&str| columns.iter().copied().find(|column| column.eq_ignore_ascii_case(name));
        self.audio_column.as_deref().or_else(|| DEFAULT_COLUMNS.iter().find_map(find)).ok_or_else(|| {
            Error::input("cannot tell which column holds the clips' paths or bytes").hint(format!(
                "set `data.audio_column` to one of `{}`, or name the clips' folder instead",
                columns.join("`, `")
            ))
        })
    }
}
