//! One file of a hub repository: its path in the cache, and the verification of its download.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha1::{Digest, Sha1};

use super::remote::{ListedFile, Remote, RepoKind};
use crate::error::{Error, FileContext, Result};
use crate::io::{Store, hash};

#[derive(Clone)]
pub struct HubFile {
    pub(super) remote: Arc<Remote>,
    pub(super) listed: ListedFile,
}

impl HubFile {
    /// Identifies its contents without downloading it.
    pub fn oid(&self) -> &str {
        &self.listed.oid
    }

    /// Whether the listing proves that it has this SHA-256. That is possible only for a Git LFS file.
    pub fn is_listed_with(&self, sha256: &str) -> bool {
        pointer_oid(sha256, self.listed.size) == self.listed.oid
    }

    /// Where it is kept, whether or not it has been downloaded.
    pub fn cache_path(&self) -> PathBuf {
        self.remote.snapshot().join(&self.listed.path)
    }

    pub fn download_bytes(&self) -> u64 {
        if self.cache_path().exists() { 0 } else { self.listed.size }
    }

    /// Downloads it if needed, verifies its size and hash, and returns its path in the cache.
    pub fn fetch(&self, store: &Store) -> Result<PathBuf> {
        let path = self.cache_path();
        let name = format!("{} of {}", self.listed.path, self.remote.id);
        // The first round only verifies what is cached, since hf-hub also caches error pages and truncated bodies.
        for download in [false, true, true] {
            if download {
                self.remote.download(store, &self.listed.path, self.listed.size)?;
            }
            if path.exists() {
                if self.is_intact(store, &path)? {
                    return Ok(path);
                }
                store.monitor.warn(format!("{name} is damaged, and is removed from the cache"));
                let blob = path.canonicalize().reading(&path)?;
                fs::remove_file(&path).writing(&path)?;
                if blob.exists() {
                    fs::remove_file(blob).writing(&path)?;
                }
            }
        }
        Err(Error::failed(format!("{name} was damaged in two downloads in a row"))
            .hint("the hub or a proxy may be failing, or rate-limiting; run the same command again later"))
    }

    fn is_intact(&self, store: &Store, path: &Path) -> Result<bool> {
        let ListedFile { oid, size, pointer_size, .. } = &self.listed;
        if fs::metadata(path).reading(path)?.len() != *size {
            return Ok(false);
        }
        let git_hash =
            || Ok::<_, Error>(hex::encode(hash::update_from_file(git_hasher(*size), path)?.finalize()));
        // A dataset file, or a file without an etag, is verified against the listing, unless its LFS pointer has a
        // nonstandard form.
        let standard_pointer_size = pointer(&"0".repeat(64), *size).len() as u64;
        if (self.remote.kind == RepoKind::Dataset || etag(path).is_none())
            && is_git_hash(oid)
            && pointer_size.is_none_or(|size| size == standard_pointer_size)
        {
            return Ok(self.is_listed_with(&store.hash(path)?) || git_hash()? == *oid);
        }
        Ok(match etag(path) {
            Some(etag) if etag.len() == 64 => store.hash(path)? == etag,
            Some(etag) if etag.len() == 40 => git_hash()? == etag,
            _ => true,
        })
    }
}

/// What the hub would list for the cached file at `path`, whose path in the repository is `name`.
pub fn listed_from_cache(store: &Store, path: &Path, name: String) -> Result<ListedFile> {
    let size = fs::metadata(path).reading(path)?.len();
    let etag = etag(path).map_or_else(|| store.hash(path), Ok)?;
    let oid = if hash::is_sha256(&etag) { pointer_oid(&etag, size) } else { etag };
    Ok(ListedFile { path: name, oid, size, pointer_size: None })
}

pub fn is_git_hash(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A cached file is a symlink to a blob named by its etag: the SHA-256 of an LFS file, or else its git hash.
fn etag(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_str()?.to_owned())
}

fn git_hasher(size: u64) -> Sha1 {
    Sha1::new_with_prefix(format!("blob {size}\0"))
}

/// The Git LFS pointer of a file.
fn pointer(sha256: &str, size: u64) -> String {
    format!("version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n")
}

fn pointer_oid(sha256: &str, size: u64) -> String {
    let pointer = pointer(sha256, size);
    hex::encode(git_hasher(pointer.len() as u64).chain_update(pointer).finalize())
}

#[cfg(test)]
#[test]
fn only_a_file_that_is_not_cached_counts_as_a_download() {
    let folder = tempfile::tempdir().unwrap();
    // An absolute path replaces the snapshot's, which keeps the user's cache out of the test.
    let path = folder.path().join("0000.parquet").to_string_lossy().into();
    let listed = ListedFile { path, oid: String::new(), size: 3, pointer_size: None };
    let file = HubFile { remote: Remote::cached(RepoKind::Dataset, "owner/name", "main").into(), listed };
    assert_eq!(file.download_bytes(), 3);
    fs::write(file.cache_path(), "abc").unwrap();
    assert_eq!(file.download_bytes(), 0);
}
