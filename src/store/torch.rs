//! The dicts that `torch.save` writes: a zip archive of a pickle and of the tensors' storages.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{self, Id, Object};
use super::weights::Stored;
use crate::error::{Error, FileContext, Result, suggest};

const MAX_PICKLE_BYTES: u64 = 32 << 20;
/// Where trainers keep the weights in a checkpoint.
const USUAL_KEYS: [&str; 3] = ["model_state", "model", "state_dict"];

/// A value of the dict.
pub enum Entry {
    Tensor(Stored),
    Integers(Vec<i64>),
    Other,
}

struct Archive<'a> {
    path: &'a Path,
    zip: ZipArchive<File>,
    /// The folder inside the archive.
    root: String,
    objects: &'a [Object],
}

/// The dict's text keys. Only the values of those in `wanted` are looked at, and no tensor is read.
pub fn list(path: &Path, wanted: &[&str]) -> Result<BTreeMap<String, Entry>> {
    open(path, |archive, dict| {
        let each = dict.into_iter().map(|(name, value)| {
            let entry = match archive.integers(value) {
                _ if !wanted.contains(&name) => None,
                Some(integers) => Some(Entry::Integers(integers)),
                None => archive.tensor(name, value).map(Entry::Tensor),
            };
            (name.into(), entry.unwrap_or(Entry::Other))
        });
        Ok(each.collect())
    })
}

/// The tensors of the dict under the dotted `key`; without it, of the one under a usual key, or
/// else of the outermost.
pub fn state(path: &Path, key: Option<&str>) -> Result<Vec<Stored>> {
    open(path, |archive, mut dict| {
        let holds_dict = |name: &&str| dict.get(name).and_then(|&id| archive.dict(id)).is_some();
        let usual = Vec::from_iter(USUAL_KEYS.into_iter().filter(holds_dict));
        if key.is_none() && usual.len() > 1 {
            return Err(Error::input(format!(
                "{} has dicts under `{}`",
                path.display(),
                usual.join("` and `")
            ))
            .hint("choose one with `init_key`"));
        }
        for name in key.map_or(usual, |key| key.split('.').collect()) {
            dict = dict.get(name).and_then(|&id| archive.dict(id)).ok_or_else(|| {
                Error::input(format!("{} has no dict under `{name}`", path.display()))
                    .hint(suggest(name, dict.keys().filter(|other| **other != name)))
            })?;
        }
        let tensors = Vec::from_iter(dict.iter().filter_map(|(name, &value)| archive.tensor(name, value)));
        if tensors.is_empty() {
            let keys = Vec::from_iter(dict.into_keys().take(24)).join("`, `");
            return Err(Error::input(format!("{} has no tensor where it has `{keys}`", path.display()))
                .hint("name the dict of weights in `init_key`"));
        }
        Ok(tensors)
    })
}

/// The whole number under these nested keys, if there is one.
pub fn integer(path: &Path, keys: &[&str]) -> Result<Option<i64>> {
    open(path, |archive, dict| {
        let found =
            || keys[1..].iter().try_fold(*dict.get(keys[0])?, |id, key| archive.dict(id)?.remove(key));
        Ok(found().and_then(|id| archive.integer(id)))
    })
}

type Dict<'a> = BTreeMap<&'a str, Id>;

fn open<T>(path: &Path, then: impl for<'a> FnOnce(&mut Archive<'a>, Dict<'a>) -> Result<T>) -> Result<T> {
    let unreadable = |why: String| {
        Error::input(format!("{} is not a dict from `torch.save`: {why}", path.display()))
            .hint("it may be cut short; a file from PyTorch before 1.6 must be loaded and saved again")
    };
    let mut zip =
        ZipArchive::new(File::open(path).reading(path)?).map_err(|error| unreadable(error.to_string()))?;
    let root = zip.file_names().flatten().find_map(|name| name.strip_suffix("data.pkl").map(String::from));
    let (root, mut bytes) = (root.ok_or_else(|| unreadable("it has no data.pkl".into()))?, Vec::new());
    let entry = zip.by_name(&format!("{root}data.pkl")).map_err(|error| unreadable(error.to_string()))?;
    if entry.take(MAX_PICKLE_BYTES).read_to_end(&mut bytes).reading(path)? as u64 == MAX_PICKLE_BYTES {
        return Err(Error::input(format!(
            "the pickle in {} is larger than the limit of 32 MiB",
            path.display()
        )));
    }
    let (objects, outermost) =
        pickle::parse(&bytes).map_err(|at| unreadable(format!("its pickle breaks at byte {at}")))?;
    let mut archive = Archive { path, zip, root, objects: &objects };
    let dict = archive.dict(outermost).ok_or_else(|| unreadable("it holds something else".into()))?;
    then(&mut archive, dict)
}

impl<'a> Archive<'a> {
    /// The entries that have text keys.
    fn dict(&self, id: Id) -> Option<Dict<'a>> {
        let Object::Built { pairs, .. } = &self.objects[id] else { return None };
        let each = pairs.as_chunks().0.iter().filter_map(|&[key, value]| Some((self.text(key)?, value)));
        Some(each.filter(|(name, _)| name.len() < 1024).collect())
    }

    fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text) | Object::Global(text) = &self.objects[id] { Some(text) } else { None }
    }

    fn items(&self, id: Id) -> Option<&'a [Id]> {
        if let Object::Items(items) = &self.objects[id] { Some(items) } else { None }
    }

    fn integer<T: TryFrom<i64>>(&self, id: Id) -> Option<T> {
        if let Object::Integer(number) = self.objects[id] { number.try_into().ok() } else { None }
    }

    fn integers<T: TryFrom<i64>>(&self, id: Id) -> Option<Vec<T>> {
        self.items(id)?.iter().map(|&item| self.integer(item)).collect()
    }

    /// The arguments, if the object is the result of `function`.
    fn call(&self, id: Id, function: &str) -> Option<&'a [Id]> {
        let Object::Built { call: Some((called, arguments)), .. } = self.objects[id] else { return None };
        self.items(arguments).filter(|_| self.text(called) == Some(function))
    }

    /// Where the tensor lies, if the object is one, and its storage holds all of it.
    fn tensor(&mut self, name: &str, id: Id) -> Option<Stored> {
        let id =
            self.call(id, "torch._utils._rebuild_parameter").and_then(<[Id]>::first).copied().unwrap_or(id);
        let &[storage, offset, shape, strides, ..] = self.call(id, "torch._utils._rebuild_tensor_v2")? else {
            return None;
        };
        let Object::Persistent(storage) = self.objects[storage] else { return None };
        let &[_, class, key, ..] = self.items(storage)? else { return None };
        let dtype = match self.text(class)? {
            "torch.FloatStorage" => Dtype::F32,
            "torch.HalfStorage" => Dtype::F16,
            "torch.BFloat16Storage" => Dtype::BF16,
            "torch.DoubleStorage" => Dtype::F64,
            "torch.LongStorage" => Dtype::I64,
            "torch.IntStorage" => Dtype::I32,
            "torch.ShortStorage" => Dtype::I16,
            _ => return None,
        };
        let (offset, shape, strides) = (
            self.integer::<usize>(offset)?,
            self.integers::<usize>(shape)?,
            self.integers::<usize>(strides)?,
        );
        let (name_in_zip, file_size) =
            (format!("{}data/{}", self.root, self.text(key)?), self.path.metadata().ok()?.len());
        let entry = self
            .zip
            .by_name(&name_in_zip)
            .ok()
            .filter(|entry| entry.compression() == CompressionMethod::Stored)?;
        let (start, size) = (entry.data_start()?, dtype.bitsize() / 8);
        let held = entry.size().min(file_size) as usize / size;
        let count = shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size))?;
        let mut axes = shape.iter().zip(&strides);
        let last = axes.try_fold(offset, |last, (size, &stride)| {
            last.checked_add(size.saturating_sub(1).checked_mul(stride)?)
        })?;
        if shape.len() != strides.len() || count > held || count > 0 && last >= held {
            return None;
        }
        let row_major = (0..shape.len()).all(|axis| {
            strides[axis] == shape[axis + 1..].iter().fold(1, |n: usize, &size| n.saturating_mul(size))
        });
        let offset = start + (offset.min(held) * size) as u64;
        Some(Stored {
            name: name.into(),
            file: self.path.into(),
            shape,
            dtype,
            offset,
            strides: (!row_major).then_some(strides),
        })
    }
}
