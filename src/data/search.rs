//! The files that a folder or a glob stands for, on disk or on the hub.

use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use super::file::{DataFile, extension};
use super::walk;
use crate::error::{Error, FileContext, Result, suggest};
use crate::io::{DatasetUrl, Repo, Store};

/// The file types that a kind of data reads from a folder.
pub struct FileTypes {
    pub extensions: &'static [&'static str],
    /// The hint for when there are none.
    pub advice: &'static str,
}

pub struct Search<'a> {
    pub wanted: &'a FileTypes,
    /// The extension to take from a folder that has none of the wanted ones.
    pub fallback: Option<&'static str>,
    /// Only this many files are needed, counted from the first.
    pub limit: usize,
}

impl<'a> Search<'a> {
    pub fn all(wanted: &'a FileTypes) -> Self {
        Self { wanted, fallback: None, limit: usize::MAX }
    }

    pub fn local(&self, store: &Store, path: &Path) -> Result<Vec<PathBuf>> {
        if path.is_file() {
            return Ok(vec![path.into()]);
        }
        // The part of the path that exists is taken literally, whatever characters it has. The rest is a glob.
        let root = path.ancestors().find(|ancestor| ancestor.is_dir()).unwrap_or(Path::new(""));
        let is_folder = root == path;
        let rest = if is_folder { Path::new("**/*") } else { path.strip_prefix(root).unwrap_or(path) };
        let mut files = walk::files(root, rest, &|file| !is_folder || self.may_take(file), &store.monitor)?;
        if is_folder {
            drop_bookkeeping(&mut files)?;
            self.prefer_wanted(store, &path.to_string_lossy(), &mut files);
        }
        if files.is_empty() {
            let problem = if is_folder { "holds no data files" } else { "matches no file" };
            let hint = format!(
                "{}; a path in a recipe is relative to that recipe, and one in --set to the working directory",
                self.wanted.advice
            );
            return Err(Error::input(format!("{} {problem}", path.display())).hint(hint));
        }
        sort_naturally(&mut files);
        Ok(files)
    }

    /// Lists as little of the repository as `url` needs.
    pub fn on_hub(&self, store: &Store, repo: &mut Repo, url: &DatasetUrl) -> Result<Vec<DataFile>> {
        let name = url.of(&url.path);
        let path = Path::new(&url.path);
        // The deepest folder that has no glob characters.
        let is_literal = |folder: &&Path| !folder.to_string_lossy().contains(['*', '?', '[']);
        let root = path.ancestors().find(is_literal).unwrap_or(Path::new(""));
        let parent = path.parent().unwrap_or(path);
        // Only a listing tells a file from a folder, so the likelier one is tried first.
        let listings = match root == path {
            true if self.may_take(path) => vec![(parent, false), (path, true)],
            true => vec![(path, true), (parent, false)],
            false => vec![(root, root != parent || url.path.contains("**"))],
        };
        for (folder, recursive) in listings {
            let complete = repo.list(store, &folder.to_string_lossy(), recursive)?;
            let is_file = repo.has(&url.path);
            let mut paths = match is_file {
                true => vec![path.into()],
                false if root == path && !recursive => continue,
                false => self.listed_matches(store, repo, url, root)?,
            };
            if paths.is_empty() {
                continue;
            }
            // The files that happen to be cached may be only a part of the data.
            if !complete && !is_file {
                return Err(Error::input(format!(
                    "the hub is unreachable, and the cache may hold only a part of {name}"
                ))
                .hint("run once with the network, or name each cached file"));
            }
            repo.warn_of_failure(store);
            sort_naturally(&mut paths);
            let file = |path: &PathBuf| {
                let path = path.to_string_lossy();
                Ok(DataFile::on_hub(url.of(&path), repo.file(&path)?.clone()))
            };
            return paths.iter().map(file).collect();
        }
        Err(repo.unreachable(&url.path).unwrap_or_else(|| {
            let hint = match repo.paths().next() {
                Some(_) => suggest(&url.path, repo.paths()),
                None => "check the path and the revision on the dataset's page".into(),
            };
            Error::input(format!("{name} matches no data file on the hub")).hint(hint)
        }))
    }

    /// The listed files that are in the folder `url`, or else those that it matches as a glob below `root`.
    fn listed_matches(
        &self,
        store: &Store,
        repo: &Repo,
        url: &DatasetUrl,
        root: &Path,
    ) -> Result<Vec<PathBuf>> {
        let name = url.of(&url.path);
        let visible = || repo.paths().map(Path::new).filter(|file| !is_hidden(file, root));
        let in_folder = visible().filter(|file| file.starts_with(&url.path) && self.may_take(file));
        let mut files = Vec::from_iter(in_folder.map(PathBuf::from));
        drop_bookkeeping(&mut files)?;
        self.prefer_wanted(store, &name, &mut files);
        if files.is_empty() {
            let pattern = Pattern::new(&url.path).reading(Path::new(&name))?;
            let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
            files
                .extend(visible().filter(|file| pattern.matches_path_with(file, options)).map(PathBuf::from));
        }
        Ok(files)
    }

    fn is_wanted(&self, file: &Path) -> bool {
        self.wanted.extensions.contains(&extension(&file.to_string_lossy()).0.as_str())
    }

    fn may_take(&self, file: &Path) -> bool {
        self.is_wanted(file) || self.fallback == Some(&extension(&file.to_string_lossy()).0)
    }

    /// Drops a folder's fallback files if it has wanted ones, since those are often unpacked from them.
    fn prefer_wanted(&self, store: &Store, folder: &str, files: &mut Vec<PathBuf>) {
        if !files.iter().any(|file| self.is_wanted(file)) {
            return;
        }
        // `datasets` describes a folder of clips in a file of this name.
        let is_metadata = |file: &Path| file.file_stem().is_some_and(|stem| stem == "metadata");
        if let Some(other) = files.iter().find(|file| !self.is_wanted(file) && !is_metadata(file)) {
            store.monitor.warn(format!(
                "{folder} holds individual audio files, so {} and any like it are left out; to read both, list both in `path`",
                other.display()
            ));
        }
        files.retain(|file| self.is_wanted(file));
    }
}

/// Drops the metadata and cache files in a `save_to_disk` folder of `datasets`, and rejects one with several splits.
fn drop_bookkeeping(files: &mut Vec<PathBuf>) -> Result<()> {
    let folders_with = |name: &str| {
        Vec::from_iter(
            files
                .iter()
                .filter(|file| file.ends_with(name))
                .filter_map(|file| file.parent())
                .map(PathBuf::from),
        )
    };
    let saved = folders_with("dataset_info.json");
    for whole in folders_with("dataset_dict.json") {
        let splits =
            Vec::from_iter(saved.iter().filter_map(|split| split.strip_prefix(&whole).ok()?.to_str()));
        if splits.len() > 1 {
            return Err(Error::input(format!(
                "{} holds the splits `{}`",
                whole.display(),
                splits.join("`, `")
            ))
            .hint("name the folder of one of them"));
        }
    }
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let is_saved = saved.iter().any(|folder| file.parent() == Some(folder));
        name != "dataset_dict.json"
            && !(is_saved
                && (["dataset_info.json", "state.json"].contains(&&*name) || name.starts_with("cache-")))
    });
    Ok(())
}

fn is_hidden(file: &Path, root: &Path) -> bool {
    file.strip_prefix(root).unwrap_or(file).iter().any(|part| part.to_string_lossy().starts_with('.'))
}

/// Numbers in names count as numbers, so that shard 10 follows shard 9.
fn sort_naturally(files: &mut [PathBuf]) {
    let digits = regex::Regex::new("[0-9]+").expect("a valid pattern");
    files.sort_by_cached_key(|file| {
        let padded = |number: &regex::Captures| format!("{:0>20}", &number[0]);
        (PathBuf::from(&*digits.replace_all(&file.to_string_lossy(), padded)), file.clone())
    });
}
