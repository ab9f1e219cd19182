//! Looking into folders.

use std::path::{Path, PathBuf};

/// What is in a folder, by name. One that cannot be read has nothing.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    paths.sort();
    paths
}

/// The bytes of a file, or of all that is in a folder.
pub fn size(path: &Path) -> u64 {
    path.symlink_metadata().map_or(0, |own| {
        if own.is_dir() { entries(path).iter().map(|inner| size(inner)).sum() } else { own.len() }
    })
}

pub fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
