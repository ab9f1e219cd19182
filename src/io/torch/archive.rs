//! Opening the archive, and reading the objects of its pickle.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use zip::{CompressionMethod, ZipArchive, ZipReadOptions};

use crate::error::{Error, FileContext, Result};
use crate::io::InputFile;
use crate::io::pickle::{self, Id, Object};

const MAX_PICKLE_BYTES: u64 = 32 << 20;

pub struct Archive<'a> {
    pub path: &'a Path,
    zip: ZipArchive<File>,
    /// The folder inside the archive.
    root: String,
    pub objects: &'a [Object],
}

pub type Dict<'a> = BTreeMap<&'a str, Id>;

pub fn open<T>(path: &Path, then: impl for<'a> FnOnce(&mut Archive<'a>, Dict<'a>) -> Result<T>) -> Result<T> {
    let unreadable = |why: String| {
        Error::input(format!("{} is not a dict from `torch.save`: {why}", path.display()))
            .hint("it may be truncated; a file from PyTorch before 1.6 must be loaded and saved again")
    };
    let mut zip =
        ZipArchive::new(InputFile::open(path)?.raw()?).map_err(|error| unreadable(error.to_string()))?;
    let root = zip.file_names().flatten().find_map(|name| name.strip_suffix("data.pkl").map(String::from));
    let root = root.ok_or_else(|| unreadable("it has no data.pkl".into()))?;
    let name = format!("{root}data.pkl");
    // After `torch.serialization.set_crc32_options(False)`, every checksum is written as 0.
    let unchecked = zip.by_name(&name).is_ok_and(|entry| entry.crc32() == 0);
    let options = ZipReadOptions::new().ignore_crc32(unchecked);
    let entry = zip.by_name_with_options(&name, options).map_err(|error| unreadable(error.to_string()))?;
    let mut bytes = Vec::new();
    if entry.take(MAX_PICKLE_BYTES).read_to_end(&mut bytes).reading(path)? as u64 == MAX_PICKLE_BYTES {
        return Err(Error::input(format!(
            "the pickle in {} is larger than the limit of 32 MiB",
            path.display()
        )));
    }
    let (objects, outermost) =
        pickle::parse(&bytes).map_err(|at| unreadable(format!("its pickle is invalid at byte {at}")))?;
    let mut archive = Archive { path, zip, root, objects: &objects };
    let dict =
        archive.dict(outermost).ok_or_else(|| unreadable("its top-level object has another type".into()))?;
    then(&mut archive, dict)
}

impl<'a> Archive<'a> {
    /// The entries that have string keys.
    pub fn dict(&self, id: Id) -> Option<Dict<'a>> {
        let Object::Built { pairs, .. } = &self.objects[id] else { return None };
        let each = pairs.as_chunks().0.iter().filter_map(|&[key, value]| Some((self.text(key)?, value)));
        Some(each.filter(|(name, _)| name.len() < 1024).collect())
    }

    pub fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text, _) | Object::Global(text) = &self.objects[id] { Some(text) } else { None }
    }

    pub fn items(&self, id: Id) -> Option<&'a [Id]> {
        if let Object::Items(items) = &self.objects[id] { Some(items) } else { None }
    }

    pub fn integer<T: TryFrom<i64>>(&self, id: Id) -> Option<T> {
        if let Object::Integer(number) = self.objects[id] { number.try_into().ok() } else { None }
    }

    pub fn integers<T: TryFrom<i64>>(&self, id: Id) -> Option<Vec<T>> {
        self.items(id)?.iter().map(|&item| self.integer(item)).collect()
    }

    /// The function's name and the arguments, if the object is the result of a call.
    pub fn call(&self, id: Id) -> Option<(&'a str, &'a [Id])> {
        let Object::Built { call: Some((function, arguments)), .. } = self.objects[id] else { return None };
        Some((self.text(function)?, self.items(arguments)?))
    }

    /// The tuple that the object's `__setstate__` would be given.
    pub fn state(&self, id: Id) -> Option<&'a [Id]> {
        let Object::Built { state, .. } = self.objects[id] else { return None };
        self.items(state?)
    }

    /// Where a member of the archive starts in the file, and its size, unless it is compressed.
    pub fn member(&mut self, name: &str) -> Option<(u64, usize)> {
        let file_size = self.path.metadata().ok()?.len();
        let entry = self.zip.by_name(&format!("{}{name}", self.root)).ok()?;
        let start = entry.data_start().filter(|_| entry.compression() == CompressionMethod::Stored)?;
        Some((start, entry.size().min(file_size) as usize))
    }
}
