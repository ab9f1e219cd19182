//! One data file, identified by its hash before it is downloaded.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::id_type::IdType;
use crate::error::{Error, FileContext, Result};
use crate::io::{DatasetUrl, HubFile, InputFile, Repo, RepoKind, Store, shipped, text};
use crate::redact;

#[derive(Clone)]
pub struct DataFile {
    /// Its path, or its URL without secrets.
    pub name: String,
    pub hash: String,
    /// For token ids, the type that a companion file declares.
    pub id_type: Option<IdType>,
    origin: Origin,
}

#[derive(Clone)]
enum Origin {
    Local,
    /// The full URL, and the file's path in the cache.
    Url(String, PathBuf),
    Shipped(&'static [u8]),
    Hub(HubFile),
}

/// The extensions of the supported compression formats.
const COMPRESSED: [&str; 4] = ["gz", "zst", "zstd", "xz"];
/// Those of unsupported ones, each with the command that unpacks it.
const UNSUPPORTED: [(&str, &str); 5] =
    [("bz2", "bunzip2"), ("zip", "unzip"), ("lz4", "unlz4"), ("br", "brotli -d"), ("7z", "7z x")];

/// A name's extension in lower case, ignoring any compression suffix, and whether it has such a suffix.
pub fn extension(name: &str) -> (String, bool) {
    let name = name.to_lowercase();
    let is_compressed =
        |last: &str| COMPRESSED.contains(&last) || UNSUPPORTED.iter().any(|(suffix, _)| *suffix == last);
    let inner = name.rsplit_once('.').filter(|(_, last)| is_compressed(last)).map(|(inner, _)| inner);
    (
        Path::new(inner.unwrap_or(&name)).extension().unwrap_or_default().to_string_lossy().into(),
        inner.is_some(),
    )
}

fn decompressed(bytes: Box<dyn Read>) -> Result<Box<dyn Read>, niffler::Error> {
    Ok(match niffler::sniff(bytes)? {
        // niffler's own decoder would silently stop after the first stream of files that were joined with `cat`.
        (bytes, niffler::Format::Lzma) => Box::new(liblzma::read::XzDecoder::new_multi_decoder(bytes)),
        (bytes, _) => niffler::get_reader(bytes)?.0,
    })
}

impl DataFile {
    pub fn local(path: &Path, hash: String) -> Self {
        Self { name: path.to_string_lossy().into(), hash, id_type: None, origin: Origin::Local }
    }

    pub(super) fn at_url(store: &Store, url: &str, sha256: &str) -> Self {
        let origin = Origin::Url(url.into(), store.download_path(sha256));
        Self { name: redact::url(url), hash: sha256.into(), id_type: None, origin }
    }

    /// `name` is what follows `shipped://`.
    pub(super) fn shipped(name: &str) -> Result<Self> {
        let (contents, hash) = shipped::data(name)?;
        Ok(Self { name: format!("shipped://{name}"), hash, id_type: None, origin: Origin::Shipped(contents) })
    }

    pub(super) fn on_hub(url: String, file: HubFile) -> Self {
        Self { name: url, hash: file.oid().into(), id_type: None, origin: Origin::Hub(file) }
    }

    /// The file with this `name` in the same folder, on disk or on the hub, if it exists. It is not hashed.
    pub(super) fn beside(&self, store: &Store, name: &str) -> Option<Self> {
        match self.origin {
            Origin::Local => Path::new(name).is_file().then(|| Self::local(name.as_ref(), String::new())),
            Origin::Hub(_) => {
                let url = DatasetUrl::parse(name).ok()?;
                let mut repo = Repo::connect(RepoKind::Dataset, &url.id, url.revision.as_deref());
                repo.list(store, &Path::new(&url.path).parent()?.to_string_lossy(), false).ok()?;
                Some(Self::on_hub(name.into(), repo.file(&url.path).ok()?.clone()))
            }
            Origin::Url(..) | Origin::Shipped(_) => None,
        }
    }

    /// The extension that gives its format, and whether it is compressed.
    pub fn format(&self) -> (String, bool) {
        extension(&self.name)
    }

    /// The error for an empty file, such as a failed copy leaves. `contents` names what it should hold.
    pub fn empty(&self, contents: &str) -> Error {
        Error::input(format!("{} holds no {contents}", self.name))
            .hint("check that it was saved completely, or remove it")
    }

    /// What reading it depends on.
    pub fn identity(&self) -> serde_json::Value {
        serde_json::json!([self.contents(), self.format()])
    }

    /// Its hash, with the declared type of its ids unless that is the default, u16.
    pub fn contents(&self) -> serde_json::Value {
        match self.id_type {
            None | Some(IdType::U16) => self.hash.as_str().into(),
            Some(id_type) => serde_json::json!([self.hash, id_type]),
        }
    }

    pub fn is_local(&self) -> bool {
        matches!(self.origin, Origin::Local)
    }

    /// Its text as UTF-8, decompressed if necessary.
    pub(super) fn open_text(&self, store: &Store) -> Result<impl BufRead + use<>> {
        if let Some((_, command)) =
            UNSUPPORTED.iter().find(|(suffix, _)| self.name.to_lowercase().ends_with(&format!(".{suffix}")))
        {
            return Err(Error::input(format!("{} is compressed in an unsupported format", self.name))
                .hint(format!("unpack it with `{command}`")));
        }
        let mut bytes: Box<dyn Read> = Box::new(InputFile::open(&self.fetch(store)?)?);
        if self.format().1 {
            bytes = decompressed(bytes).reading(self.name.as_ref())?;
        }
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
