//! `kind = "audio"`: clips, from a folder or a manifest, that the target transcribes.

mod clip;

use std::ops::ControlFlow;
use std::path::Path;

use rayon::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use clip::{SAMPLE_RATE, read_clip};

use super::{DataFile, Row, Wanted, read_rows, table};
use crate::error::{Error, Result};
use crate::store::Store;

pub const WANTED: Wanted = Wanted {
    extensions: &["wav", "flac", "mp3", "ogg", "oga"],
    advice: "put WAV, FLAC, MP3 or Ogg clips there, in any subfolders (LibriSpeech's do), or name your own folder \
             or manifest with --set data.path=...",
};
const USUAL_COLUMNS: [&str; 8] =
    ["audio", "audio_filepath", "audio_path", "path", "file", "file_name", "filename", "wav"];

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Audio {
    /// The clips' language as a code such as `en`, or `auto` for the target to detect it.
    pub language: String,
    /// The most tokens in a transcript.
    #[schemars(range(min = 1))]
    pub max_new_tokens: usize,
    /// The share of the clips that may be unreadable, and are then skipped, before the run fails.
    #[schemars(range(min = 0, max = 1))]
    pub max_failed_fraction: f64,
    /// A manifest's column of paths, which start at its folder. By default the first of `audio`,
    /// `audio_filepath`, `audio_path`, `path`, `file`, `file_name`, `filename` and `wav`.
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
    /// The first `limit` clips, where each manifest among `files` stands for those that it lists.
    pub fn clips(&self, store: &Store, files: Vec<DataFile>, limit: usize) -> Result<Vec<DataFile>> {
        let mut clips = Vec::new();
        for file in files {
            if !table::EXTENSIONS.contains(&file.format().0.as_str()) {
                clips.push(file);
                continue;
            }
            let (folder, mut paths) = (Path::new(&file.name).parent().unwrap_or(Path::new("")), Vec::new());
            read_rows(store, std::slice::from_ref(&file), &mut |row| {
                let path = self.path_in(&row).map_err(|error| error.within(&row.place))?;
                paths.push(folder.join(&*shellexpand::tilde(path.trim())));
                Ok(if paths.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            })?;
            // A clip that is missing is one of the unreadable ones, which the stage counts.
            clips.par_extend(
                paths.par_iter().map(|path| DataFile::local(path, store.hash(path).unwrap_or_default())),
            );
        }
        clips.truncate(limit);
        if clips.is_empty() {
            Err(Error::input("the manifest lists no clip").hint(WANTED.advice))
        } else {
            Ok(clips)
        }
    }

    fn path_in(&self, row: &Row) -> Result<String> {
        let starts_late = |value: &serde_json::Value| {
            value.as_f64().or(value.as_str().and_then(|text| text.parse().ok())).is_some_and(|at| at > 0.0)
        };
        if let Some(column) =
            ["offset", "start"].into_iter().find(|column| row.find(column).is_some_and(starts_late))
        {
            return Err(Error::input(format!("`{column}` marks a part of a file, and clips are read whole"))
                .hint("cut the parts into files of their own"));
        }
        let usual = USUAL_COLUMNS
            .iter()
            .find_map(|name| row.fields.keys().find(|column| column.eq_ignore_ascii_case(name)));
        let column = self.audio_column.as_ref().or(usual).ok_or_else(|| {
            let columns = Vec::from_iter(row.fields.keys().map(String::as_str)).join("`, `");
            Error::input("no column is known to hold the clips' paths").hint(format!(
                "set `data.audio_column` to one of `{columns}`, or name the clips' folder instead"
            ))
        })?;
        row.get(column)?["path"].as_str().map_or_else(|| row.text(column), |path| Ok(path.into()))
    }
}
