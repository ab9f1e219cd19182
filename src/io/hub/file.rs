//! One file of a repository: its place in the cache, and the check of what was downloaded.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha1::{Digest, Sha1};

use super::remote::{Listed, Remote, RepoKind};
use crate::error::{Error, FileContext, Result};
use crate::io::{Store, hash};

#[derive(Clone)]
pub struct HubFile {
    pub(super) remote: Arc<Remote>,
    pub(super) listed: Listed,
}

impl HubFile {
    /// Identifies its contents without downloading it.
    pub fn oid(&self) -> &str {
        &self.listed.oid
    }

    /// Whether the listing shows that it has this SHA-256, which it can only for a large file.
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

    /// Its path in the cache, once it is there and has the hub's size and hash.
    pub fn fetch(&self, store: &Store) -> Result<PathBuf> {
        let path = self.cache_path();
        let name = format!("{} of {}", self.listed.path, self.remote.id);
        // The first round only checks what is cached. hf-hub caches error pages and cut bodies too.
        for download in [false, true, true] {
            if download {
                self.remote.download(store, &self.listed.path, self.listed.size)?;
            }
            if path.exists() {
                if self.is_whole(store, &path)? {
                    return Ok(path);
                }
                store.monitor.warn(format!("{name} is damaged, and is removed from the cache"));
                let blob = path.canonicalize().reading(&path)?;
                fs::remove_file(&path)
                    .and_then(|()| if blob.exists() { fs::remove_file(blob) } else { Ok(()) })
                    .writing(&path)?;
            }
        }
        Err(Error::failed(format!("{name} arrived damaged twice")).hint(
            "the hub or a proxy may be failing, or limiting requests; run the same command again later",
        ))
    }

    fn is_whole(&self, store: &Store, path: &Path) -> Result<bool> {
        let Listed { oid, size, pointer_size, .. } = &self.listed;
        if fs::metadata(path).reading(path)?.len() != *size {
            return Ok(false);
        }
        let git_hash = || Ok::<_, Error>(hex::encode(hash::absorb(git_hasher(*size), path)?.finalize()));
        // A dataset, and a file that has no etag, is held to its listing, unless its pointer has an unusual form.
        let usual_pointer = pointer(&"0".repeat(64), *size).len() as u64;
        if (self.remote.kind == RepoKind::Dataset || etag(path).is_none())
            && is_git_hash(oid)
            && pointer_size.is_none_or(|size| size == usual_pointer)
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
pub fn listed_from_cache(store: &Store, path: &Path, name: String) -> Result<Listed> {
    let size = fs::metadata(path).reading(path)?.len();
    let etag = etag(path).map_or_else(|| store.hash(path), Ok)?;
    let oid = if hash::is_sha256(&etag) { pointer_oid(&etag, size) } else { etag };
    Ok(Listed { path: name, oid, size, pointer_size: None })
}

pub fn is_git_hash(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A cached file links to a blob named by its etag: a large file's SHA-256, or a small one's git hash.
fn etag(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_str()?.to_owned())
}

fn git_hasher(size: u64) -> Sha1 {
    Sha1::new_with_prefix(format!("blob {size}\0"))
}

/// What git stores in place of a large file.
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
    // An absolute path takes the place of the snapshot's, which keeps the user's cache out of the test.
    let path = folder.path().join("0000.parquet").to_string_lossy().into();
    let listed = Listed { path, oid: String::new(), size: 3, pointer_size: None };
    let file = HubFile { remote: Remote::cached(RepoKind::Dataset, "owner/name", "main").into(), listed };
    assert_eq!(file.download_bytes(), 3);
    fs::write(file.cache_path(), "abc").unwrap();
    assert_eq!(file.download_bytes(), 0);
}
