//! Files from URLs, kept in the cache under their hashes.

use std::error::Error as _;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{Store, atomic};
use crate::error::{Error, FileContext, Result};
use crate::monitor::{Task, Unit};
use crate::redact;

/// How long a server may stay silent.
pub(super) fn download_timeout() -> Duration {
    let seconds =
        std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|seconds| seconds.parse::<u32>().ok());
    Duration::from_secs(seconds.unwrap_or(60).max(1).into())
}

/// Whether a boolean environment variable is true, by the rules of `huggingface_hub`.
pub(super) fn env_flag(variable: &str) -> bool {
    ["1", "on", "yes", "true"].contains(&std::env::var(variable).unwrap_or_default().to_lowercase().as_str())
}

/// The innermost cause, which is the one that says what went wrong.
pub(super) fn cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.last().map_or_else(|| error.to_string(), ToString::to_string)
}

impl Store {
    /// Where the file with this hash is kept, whether or not it has been downloaded.
    pub fn download_path(&self, sha256: &str) -> PathBuf {
        self.cache.join("downloads-v1").join(sha256)
    }

    /// Writes a file that is embedded in the binary into the download cache.
    pub fn keep(&self, contents: &[u8], sha256: &str) -> Result<PathBuf> {
        let path = self.download_path(sha256);
        if self.hash(&path).ok().is_none_or(|found| found != sha256) {
            atomic::write(&path, contents)?;
        }
        Ok(path)
    }

    pub fn download(&self, url: &str, sha256: &str) -> Result<PathBuf> {
        let path = self.download_path(sha256);
        if path.exists() && self.hash(&path)? == sha256 {
            return Ok(path);
        }
        let name = redact::url(url);
        let failed = |why: String| {
            Error::input(format!("cannot download {name}: {}", redact::without_secrets(&why))).hint(
                "check the network, or set the path to a local copy, which is still checked against the hash; note \
                 that a stored recipe does not keep its URL's password and query",
            )
        };
        let client = reqwest::blocking::Client::builder().timeout(download_timeout()).build();
        let response = client.and_then(|client| client.get(url).send()?.error_for_status());
        let response = response.map_err(|error| failed(cause(&error)))?;
        let task = self.monitor.task(
            format!("downloading {name}"),
            Unit::Bytes,
            0,
            response.content_length().unwrap_or(0),
        );
        atomic::write_with(&path, |file| match self.receive(response, file, &path, &task, &failed)? {
            found if found == sha256 => Ok(()),
            found => Err(Error::input(format!("{name} has the SHA-256 {found}, not {sha256}"))
                .hint("if the file was meant to change, put its new hash in the recipe")),
        })?;
        Ok(path)
    }

    /// Streams a response into `file` and returns its SHA-256. `path` is for error messages.
    pub(super) fn receive(
        &self,
        mut response: impl Read,
        file: &mut impl Write,
        path: &Path,
        task: &Task,
        failed: &dyn Fn(String) -> Error,
    ) -> Result<String> {
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; 1 << 16];
        let mut done = 0;
        while let count @ 1.. = response.read(&mut buffer).map_err(|error| failed(error.to_string()))? {
            self.monitor.check_stop()?;
            hasher.update(&buffer[..count]);
            file.write_all(&buffer[..count]).writing(path)?;
            done += count as u64;
            task.advance(done);
        }
        Ok(hex::encode(hasher.finalize()))
    }
}
