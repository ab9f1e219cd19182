//! The local files that a glob matches: each real file once, whatever links lead to it.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use glob::Pattern;

use crate::error::{Error, FileContext, Result};
use crate::monitor::Monitor;

/// The files below `root` that match `pattern` and are `wanted`. Hidden files and run folders are skipped.
pub fn files(
    root: &Path,
    pattern: &Path,
    wanted: &dyn Fn(&Path) -> bool,
    monitor: &Monitor,
) -> Result<Vec<PathBuf>> {
    let mut parts = Vec::from_iter(pattern.iter().map(|part| part.to_string_lossy()));
    if parts.last().is_some_and(|last| last == "**") {
        parts.push("*".into());
    }
    let mut found = vec![root.to_path_buf()];
    for (index, part) in parts.iter().enumerate() {
        if part == "**" {
            found = with_subfolders(found, monitor)?;
            continue;
        }
        let glob = Pattern::new(part).reading(&root.join(pattern))?;
        let is_last = index + 1 == parts.len();
        let mut matches = Vec::new();
        for folder in &found {
            if part == ".." {
                matches.push(folder.join(".."));
                continue;
            }
            let named =
                |path: &PathBuf| glob.matches(&path.file_name().unwrap_or_default().to_string_lossy());
            let fits =
                |path: &PathBuf| if is_last { !path.is_dir() && wanted(path) } else { is_data_folder(path) };
            matches.extend(entries(folder, monitor)?.into_iter().filter(named).filter(fits));
        }
        found = distinct(matches)?;
    }
    match found.iter().find(|file| file.to_str().is_none()) {
        Some(file) => {
            Err(Error::input(format!("the name of {} is not UTF-8", file.display())).hint("rename it"))
        }
        None => Ok(found),
    }
}

fn is_data_folder(path: &Path) -> bool {
    path.is_dir() && !path.join("lock.json").exists()
}

fn entries(folder: &Path, monitor: &Monitor) -> Result<Vec<PathBuf>> {
    monitor.check_stop()?;
    let listed = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    let mut paths = Vec::new();
    for entry in fs::read_dir(listed).reading(folder)? {
        let name = entry.reading(folder)?.file_name();
        if !name.as_encoded_bytes().starts_with(b".") {
            paths.push(folder.join(name));
        }
    }
    paths.sort();
    Ok(paths)
}

fn real(path: &Path) -> Result<PathBuf> {
    Path::new(".").join(path).canonicalize().map_err(|error| {
        Error::input(format!("{} is a broken link: {error}", path.display())).hint("fix or remove the link")
    })
}

/// Keeps one path for each real file: the first that is not a symlink, if there is one.
fn distinct(mut paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    paths.sort_by_cached_key(|path| path.is_symlink());
    let mut seen = HashSet::new();
    let mut kept = Vec::new();
    for path in paths {
        if seen.insert(real(&path)?) {
            kept.push(path);
        }
    }
    Ok(kept)
}

/// Symlinks are followed last, so that a folder is found under its real name if possible.
fn with_subfolders(mut waiting: Vec<PathBuf>, monitor: &Monitor) -> Result<Vec<PathBuf>> {
    let mut seen = HashSet::new();
    let mut links = Vec::new();
    let mut folders = Vec::new();
    while let Some(folder) = waiting.pop().or_else(|| links.pop()) {
        if !seen.insert(real(&folder)?) {
            continue;
        }
        for path in entries(&folder, monitor)? {
            // A broken link without an extension may have been a folder of data.
            if is_data_folder(&path) || path.extension().is_none() && !path.exists() {
                if path.is_symlink() {
                    links.push(path);
                } else {
                    waiting.push(path);
                }
            }
        }
        folders.push(folder);
    }
    Ok(folders)
}
