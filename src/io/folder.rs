//! Listing and measuring folders.

use std::path::{Path, PathBuf};

/// A folder's entries, sorted by name. Empty if it cannot be read.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    paths.sort();
    paths
}

/// The total size of a folder's files, recursively. Symlinks are not followed.
pub fn size(folder: &Path) -> u64 {
    let each = folder.read_dir().into_iter().flatten().flatten().map(|entry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => size(&entry.path()),
        _ => entry.metadata().map_or(0, |file| file.len()),
    });
    each.sum()
}

pub fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
