//! Locating a tensor's data from the pickled call that would rebuild it. The call is only inspected, never run.

use std::ops::Range;

use safetensors::Dtype;

use super::archive::Archive;
use crate::io::pickle::{Id, Object};
use crate::io::weights::{Layout, Stored};

/// Deeper than PyTorch ever nests. The limit is needed because a damaged pickle can make a call its own argument.
const MAX_WRAPPERS: usize = 8;

/// A view of a storage, in elements.
struct View {
    dtype: Dtype,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
    storage: Storage,
}

struct Storage {
    /// Its offset in the file.
    start: u64,
    bytes: usize,
    /// See [`Stored::as_text`].
    as_text: Option<Range<u64>>,
}

/// Where the tensor's data is, if the object is a tensor that fits inside its storage.
pub fn locate(archive: &mut Archive, name: &str, id: Id) -> Option<Stored> {
    let View { dtype, offset, shape, strides, storage } = view(archive, id)?;
    let size = dtype.bitsize() / 8;
    let capacity = storage.bytes / size;
    let count = shape.iter().try_fold(1, |count: usize, &size| count.checked_mul(size))?;
    let last = shape.iter().zip(&strides).try_fold(offset, |last, (size, &stride)| {
        last.checked_add(size.saturating_sub(1).checked_mul(stride)?)
    })?;
    if shape.len() != strides.len() || count > capacity || count > 0 && last >= capacity {
        return None;
    }
    let start = if storage.as_text.is_some() { 0 } else { storage.start };
    Some(Stored {
        name: name.into(),
        file: archive.path.into(),
        dtype,
        offset: start + (offset.min(capacity) * size) as u64,
        strides: (strides != dense_strides(&shape, false)).then_some(strides),
        shape,
        as_text: storage.as_text,
        layout: Layout::Plain,
    })
}

fn view(archive: &mut Archive, id: Id) -> Option<View> {
    let mut call = archive.call(id)?;
    for _ in 0..MAX_WRAPPERS {
        call = match call {
            // A tensor subclass, or a tensor with attributes, which are ignored.
            (
                "torch._tensor._rebuild_from_type" | "torch._tensor._rebuild_from_type_v2",
                &[function, _, arguments, ..],
            ) => (archive.text(function)?, archive.items(arguments)?),
            // The last of these is a tensor of a device without storages, such as XLA.
            (
                "torch._utils._rebuild_parameter"
                | "torch._utils._rebuild_parameter_with_state"
                | "torch._utils._rebuild_device_tensor_from_cpu_tensor",
                &[tensor, ..],
            ) => archive.call(tensor)?,
            (
                "torch._utils._rebuild_device_tensor_from_numpy" | "torch._utils._rebuild_xla_tensor",
                &[array, ..],
            ) => {
                return numpy_view(archive, array);
            }
            ("torch._utils._rebuild_tensor_v2", arguments) => return storage_view(archive, arguments, None),
            ("torch._utils._rebuild_tensor_v3", arguments) => {
                return storage_view(archive, arguments, Some(*arguments.get(6)?));
            }
            _ => return None,
        };
    }
    None
}

/// Newer dtypes have no storage class of their own, and are passed as `dtype`.
fn storage_view(archive: &mut Archive, arguments: &[Id], dtype: Option<Id>) -> Option<View> {
    let &[storage, offset, shape, strides, ..] = arguments else { return None };
    let Object::Persistent(storage) = archive.objects[storage] else { return None };
    let &[_, class, key, ..] = archive.items(storage)? else { return None };
    let dtype = match archive.text(dtype.unwrap_or(class))? {
        "torch.FloatStorage" => Dtype::F32,
        "torch.HalfStorage" => Dtype::F16,
        "torch.BFloat16Storage" => Dtype::BF16,
        "torch.DoubleStorage" => Dtype::F64,
        "torch.LongStorage" => Dtype::I64,
        "torch.IntStorage" => Dtype::I32,
        "torch.ShortStorage" => Dtype::I16,
        "torch.uint64" => Dtype::U64,
        "torch.uint32" => Dtype::U32,
        "torch.uint16" => Dtype::U16,
        "torch.float8_e4m3fn" => Dtype::F8_E4M3,
        "torch.float8_e5m2" => Dtype::F8_E5M2,
        _ => return None,
    };
    let (start, bytes) = archive.member(&format!("data/{}", archive.text(key)?))?;
    Some(View {
        dtype,
        offset: archive.integer(offset)?,
        shape: archive.integers(shape)?,
        strides: archive.integers(strides)?,
        storage: Storage { start, bytes, as_text: None },
    })
}

/// A NumPy array, whose data is inside the pickle. One that stands for a bf16 tensor has its values in f32.
fn numpy_view(archive: &mut Archive, array: Id) -> Option<View> {
    let (function, arguments) = archive.call(array)?;
    let (shape, dtype, column_major, data) = match function {
        "numpy.core.multiarray._reconstruct" | "numpy._core.multiarray._reconstruct" => {
            let &[_, shape, dtype, fortran, data] = archive.state(array)? else { return None };
            let Object::Boolean(column_major) = archive.objects[fortran] else { return None };
            (shape, dtype, column_major, data)
        }
        // From protocol 5.
        "numpy.core.numeric._frombuffer" | "numpy._core.numeric._frombuffer" => {
            let &[data, dtype, shape, order] = arguments else { return None };
            (shape, dtype, archive.text(order)? == "F", data)
        }
        _ => return None,
    };
    let shape = archive.integers(shape)?;
    Some(View {
        dtype: numpy_dtype(archive, dtype)?,
        offset: 0,
        strides: dense_strides(&shape, column_major),
        shape,
        storage: pickled_bytes(archive, data)?,
    })
}

fn numpy_dtype(archive: &Archive, dtype: Id) -> Option<Dtype> {
    let ("numpy.dtype", &[code, ..]) = archive.call(dtype)? else { return None };
    let byte_order = archive.text(*archive.state(dtype)?.get(1)?)?;
    Some(match (byte_order, archive.text(code)?) {
        ("<", "f2") => Dtype::F16,
        ("<", "f4") => Dtype::F32,
        ("<", "f8") => Dtype::F64,
        ("<", "i2") => Dtype::I16,
        ("<", "i4") => Dtype::I32,
        ("<", "i8") => Dtype::I64,
        ("<", "u2") => Dtype::U16,
        ("<", "u4") => Dtype::U32,
        ("<", "u8") => Dtype::U64,
        _ => return None,
    })
}

fn pickled_bytes(archive: &mut Archive, data: Id) -> Option<Storage> {
    let (pickle, _) = archive.member("data.pkl")?;
    if let Object::Bytes(span) = &archive.objects[data] {
        return Some(Storage { start: pickle + span.start as u64, bytes: span.len(), as_text: None });
    }
    match archive.call(data)? {
        // Protocol 2, PyTorch's default, has no bytes type. It stores a string to be encoded as Latin-1 instead.
        ("_codecs.encode", &[text, encoding]) if archive.text(encoding)? == "latin1" => {
            let Object::Text(text, span) = &archive.objects[text] else { return None };
            let span = pickle + span.start as u64..pickle + span.end as u64;
            Some(Storage { start: span.start, bytes: text.chars().count(), as_text: Some(span) })
        }
        ("__builtin__.bytes", []) => Some(Storage { start: pickle, bytes: 0, as_text: None }),
        _ => None,
    }
}

/// The strides of a contiguous array.
fn dense_strides(shape: &[usize], column_major: bool) -> Vec<usize> {
    let mut axes = Vec::from_iter(0..shape.len());
    if !column_major {
        axes.reverse();
    }
    let mut strides = vec![0; shape.len()];
    let mut stride = 1usize;
    for axis in axes {
        strides[axis] = stride;
        stride = stride.saturating_mul(shape[axis]);
    }
    strides
}
