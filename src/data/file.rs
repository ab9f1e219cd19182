//! One file of data, known by its hash before it is downloaded.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::io::{HubFile, InputFile, Store, shipped, text};
use crate::redact;

#[derive(Clone)]
pub struct DataFile {
    /// Its path, or its URL without secrets.
    pub name: String,
    pub hash: String,
    origin: Origin,
}

#[derive(Clone)]
enum Origin {
    Local,
    /// The whole URL, and its place in the cache.
    Url(String, PathBuf),
    Shipped(&'static [u8]),
    Hub(HubFile),
}

/// A name's extension in lower case, and whether `.gz` follows it.
pub fn extension(name: &str) -> (String, bool) {
    let name = name.to_lowercase();
    let inner = name.strip_suffix(".gz");
    (
        Path::new(inner.unwrap_or(&name)).extension().unwrap_or_default().to_string_lossy().into(),
        inner.is_some(),
    )
}

impl DataFile {
    pub fn local(path: &Path, hash: String) -> Self {
        Self { name: path.to_string_lossy().into(), hash, origin: Origin::Local }
    }

    pub(super) fn at_url(store: &Store, url: &str, sha256: &str) -> Self {
        let origin = Origin::Url(url.into(), store.download_path(sha256));
        Self { name: redact::url(url), hash: sha256.into(), origin }
    }

    /// `name` is what follows `shipped://`.
    pub(super) fn shipped(name: &str) -> Result<Self> {
        let (contents, hash) = shipped::data(name)?;
        Ok(Self { name: format!("shipped://{name}"), hash, origin: Origin::Shipped(contents) })
    }

    pub(super) fn on_hub(url: String, file: HubFile) -> Self {
        Self { name: url, hash: file.oid().into(), origin: Origin::Hub(file) }
    }

    /// The extension that tells its format, and whether it is gzipped.
    pub fn format(&self) -> (String, bool) {
        extension(&self.name)
    }

    /// The error for a file that has no `contents`, which a failed copy may have left among good ones.
    pub fn empty(&self, contents: &str) -> Error {
        Error::input(format!("{} holds no {contents}", self.name))
            .hint("check that it was saved whole, or remove it")
    }

    /// What reading it depends on.
    pub fn identity(&self) -> serde_json::Value {
        serde_json::json!([self.hash, self.format()])
    }

    pub fn is_local(&self) -> bool {
        matches!(self.origin, Origin::Local)
    }

    /// Its text as UTF-8, unpacked if it is gzipped.
    pub(super) fn open_text(&self, store: &Store) -> Result<impl BufRead + use<>> {
        let file = InputFile::open(&self.fetch(store)?)?;
        let bytes: Box<dyn Read> =
            if self.format().1 { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) };
        Ok(BufReader::with_capacity(1 << 16, text::decoded(bytes)))
    }

    /// What `fetch` has yet to download. The size of a file at a plain URL is not known, and counts as 0.
    pub fn download_bytes(&self) -> u64 {
        match &self.origin {
            Origin::Hub(file) => file.download_bytes(),
            Origin::Local | Origin::Url(..) | Origin::Shipped(_) => 0,
        }
    }

    /// Its path, if it is local or has been downloaded. Only `fetch` checks a download.
    pub(super) fn on_disk(&self) -> Option<PathBuf> {
        let path = match &self.origin {
            Origin::Local => self.name.clone().into(),
            Origin::Url(_, cached) => cached.clone(),
            Origin::Hub(file) => file.cache_path(),
            Origin::Shipped(_) => return None,
        };
        path.exists().then_some(path)
    }

    /// Its SHA-256. A file on the hub is downloaded for this only if the listing does not confirm `expected`.
    pub(super) fn sha256(&self, store: &Store, expected: &str) -> Result<String> {
        match &self.origin {
            Origin::Hub(file) if file.is_listed_with(expected) => Ok(expected.into()),
            Origin::Hub(file) => store.hash(&file.fetch(store)?),
            _ => Ok(self.hash.clone()),
        }
    }

    pub fn fetch(&self, store: &Store) -> Result<PathBuf> {
        match &self.origin {
            Origin::Local => Ok(self.name.clone().into()),
            Origin::Url(url, _) => store.download(url, &self.hash),
            Origin::Shipped(contents) => store.keep(contents, &self.hash),
            Origin::Hub(file) => file.fetch(store),
        }
    }
}
