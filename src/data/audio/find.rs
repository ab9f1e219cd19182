//! Finding the files of `kind = "audio"`: loose clips, those that manifests list, and Parquet files of clips.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::Audio;
use super::shard::{Shard, is_parquet};
use crate::data::search::Search;
use crate::data::selection::Selector;
use crate::data::{DataFile, DataPath, FileTypes, Row, Selection, Sha256s, table};
use crate::error::{Error, Result};
use crate::io::Store;

/// Includes formats that cannot be decoded, so that such a clip is reported as unreadable rather than ignored.
const FILE_TYPES: FileTypes = FileTypes {
    extensions: &[
        "wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "m4b", "mp4", "aac", "webm", "mka", "aif", "aiff",
        "caf", "wma", "amr", "sph", "au", "wv", "ape", "3gp", "ac3",
    ],
    advice: "put WAV, FLAC, MP3, M4A, Ogg or Opus clips there, in any subfolders (LibriSpeech's do), or name your own \
             folder, manifest or Parquet files with --set data.path=...; `to_parquet` of `datasets` converts a saved dataset",
};
/// Where Common Voice and LJ Speech keep the clips that their manifests name.
const CLIP_FOLDERS: [&str; 3] = ["", "clips", "wavs"];

/// The audio files that `selection` can take, and the Parquet files that hold more clips. A manifest is replaced by the
/// clips that it lists. No Parquet file is downloaded.
pub fn find_files(
    store: &Store,
    path: &DataPath,
    sha256: Option<&Sha256s>,
    config: &Audio,
    selection: Selection,
) -> Result<Vec<DataFile>> {
    let limit = selection.rows_to_scan();
    let mut files = Vec::new();
    for file in
        path.resolve(store, sha256, &Search { wanted: &FILE_TYPES, fallback: Some("parquet"), limit })?
    {
        if is_manifest(store, &file, config)? {
            files.extend(listed_clips(store, &file, config, limit)?);
        } else {
            files.push(file);
        }
    }
    files.truncate(limit);
    if files.is_empty() {
        return Err(Error::input("the manifest lists no clip").hint(FILE_TYPES.advice));
    }
    Ok(select_loose_clips(store, files, selection))
}

fn is_manifest(store: &Store, file: &DataFile, config: &Audio) -> Result<bool> {
    if is_parquet(file) {
        return Ok(file.is_local() && !Shard::holds_clips(store, file, config)?);
    }
    Ok(table::EXTENSIONS.contains(&file.format().0.as_str()))
}

/// Applies `selection` to the audio files alone. That is safe: a file that a sample of these leaves out is also left
/// out of a sample of all the clips.
fn select_loose_clips(store: &Store, files: Vec<DataFile>, selection: Selection) -> Vec<DataFile> {
    let mut loose = Selector::new(selection);
    for (index, file) in files.iter().enumerate().filter(|(_, file)| !is_parquet(file)) {
        loose.offer(Some(file.hash.as_str()).filter(|hash| !hash.is_empty()), index);
    }
    if let missing @ 1.. = loose.missing_left_out() {
        store
            .monitor
            .warn(format!("{missing} of the listed clips are missing, and `sample` draws from the rest"));
    }
    let chosen = loose.finish();
    let kept = |(index, file): &(usize, DataFile)| is_parquet(file) || chosen.binary_search(index).is_ok();
    files.into_iter().enumerate().filter(kept).map(|(_, file)| file).collect()
}

/// The first `limit` clips of a manifest.
fn listed_clips(store: &Store, manifest: &DataFile, config: &Audio, limit: usize) -> Result<Vec<DataFile>> {
    let folder = Path::new(&manifest.name).parent().unwrap_or(Path::new(""));
    let mut paths = Vec::new();
    table::read_manifest(store, manifest, &config.columns(), &mut |row| {
        let path = path_in(&row, config).map_err(|error| error.within(&row.place))?;
        let name = shellexpand::tilde(path.trim());
        let names = [name.to_string(), format!("{name}.wav")];
        let mut places =
            CLIP_FOLDERS.iter().flat_map(|inner| names.iter().map(move |name| folder.join(inner).join(name)));
        paths.push(places.find(|path| path.is_file()).unwrap_or_else(|| folder.join(&*name)));
        Ok(if paths.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })?;
    // A missing clip gets an empty hash. The transcribe stage counts it as unreadable.
    let hashed = |path: &PathBuf| {
        store.monitor.check_stop()?;
        Ok(DataFile::local(path, store.pin(path).unwrap_or_default()))
    };
    paths.par_iter().map(hashed).collect()
}

fn path_in(row: &Row, config: &Audio) -> Result<String> {
    let starts_late = |value: &serde_json::Value| {
        value.as_f64().or(value.as_str().and_then(|text| text.parse().ok())).is_some_and(|at| at > 0.0)
    };
    if let Some(column) =
        ["offset", "start"].into_iter().find(|column| row.find(column).is_some_and(starts_late))
    {
        return Err(Error::input(format!(
            "`{column}` selects a segment of a file, but clips are always read whole"
        ))
        .hint("save each segment as its own file"));
    }
    let column = config.column(&Vec::from_iter(row.fields.keys().map(String::as_str)))?;
    row.get(column)?["path"].as_str().map_or_else(|| row.text(column), |path| Ok(path.into()))
}
