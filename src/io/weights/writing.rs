//! Writing safetensors files, one tensor at a time.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde_json::json;

use crate::error::{FileContext, Result};
use crate::io::atomic;

pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// The weights of a model from before safetensors.
pub const PICKLED: &str = "pytorch_model.bin";
/// The files that hold or index a model's weights, in order of preference.
pub const WEIGHTS: [&str; 4] = [SINGLE, INDEX, PICKLED, "pytorch_model.bin.index.json"];
const MAX_SHARD_BYTES: usize = 5_000_000_000;

/// A tensor to write, whose data is produced only when it is written.
pub struct Pending<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    /// `U8` is written as bool, which candle lacks.
    pub dtype: DType,
    pub produce: Box<dyn Fn() -> Result<Tensor> + 'a>,
}

impl<'a> Pending<'a> {
    pub fn ready(name: impl Into<String>, tensor: Tensor) -> Self {
        let shape = tensor.dims().to_vec();
        let dtype = tensor.dtype();
        Self { name: name.into(), shape, dtype, produce: Box::new(move || Ok(tensor.clone())) }
    }

    /// Splits it into equal parts of this shape, one for each name. If the parts are written in order, the whole tensor
    /// is produced only once.
    pub fn split(self, names: Vec<String>, shape: Vec<usize>) -> Vec<Self> {
        let dtype = self.dtype;
        let count = names.len();
        let whole = Rc::new((self.produce, RefCell::new(None::<Tensor>)));
        let part = |(index, name): (usize, String)| {
            let whole = whole.clone();
            let part_shape = shape.clone();
            let produce = Box::new(move || {
                let (produce, cached) = &*whole;
                let all = match cached.take() {
                    Some(all) => all,
                    None => produce()?.reshape((count, ()))?,
                };
                let part = all.get(index)?.reshape(part_shape.as_slice())?;
                if index + 1 < count {
                    cached.replace(Some(all));
                }
                Ok(part)
            });
            Self { name, shape: shape.clone(), dtype, produce }
        };
        names.into_iter().enumerate().map(part).collect()
    }

    /// Concatenates matrices along `axis`.
    pub fn join(name: String, parts: Vec<Self>, axis: usize) -> Self {
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let dtype = parts[0].dtype;
        let produce = Box::new(move || {
            let each = parts.iter().map(|part| Ok((part.produce)()?.to_dtype(dtype)?));
            Ok(Tensor::cat(&each.collect::<Result<Vec<_>>>()?, axis)?)
        });
        Self { name, shape, dtype, produce }
    }

    fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size_in_bytes()
    }
}

/// The output is deterministic: equal tensors give equal bytes.
pub fn write(path: &Path, tensors: &[Pending]) -> Result<()> {
    atomic::write_with(path, |file| write_into(file, path, tensors))
}

fn write_into(file: &mut File, path: &Path, tensors: &[Pending]) -> Result<()> {
    let mut end = 0;
    let infos = tensors.iter().map(|tensor| {
        let data_offsets = (end, end + tensor.bytes());
        end = data_offsets.1;
        (
            tensor.name.clone(),
            TensorInfo {
                dtype: if tensor.dtype == DType::U8 { Dtype::BOOL } else { tensor.dtype.into() },
                shape: tensor.shape.clone(),
                data_offsets,
            },
        )
    });
    // One entry only, since the map's order is random. `transformers` looks for this one.
    let about = HashMap::from([("format".into(), "pt".into())]);
    let mut header =
        serde_json::to_vec(&Metadata::new(Some(about), infos.collect()).writing(path)?).writing(path)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = BufWriter::new(file);
    file.write_all(&(header.len() as u64).to_le_bytes())
        .and_then(|()| file.write_all(&header))
        .writing(path)?;
    for tensor in tensors {
        let flat =
            (tensor.produce)()?.to_device(&Device::Cpu)?.reshape(tensor.shape.as_slice())?.flatten_all()?;
        const PIECE: usize = 1 << 20;
        for start in (0..flat.elem_count()).step_by(PIECE) {
            let piece =
                flat.narrow(0, start, PIECE.min(flat.elem_count() - start))?.to_dtype(tensor.dtype)?;
            match tensor.dtype {
                DType::F16 => file.write_all(bytemuck::cast_slice(&piece.to_vec1::<f16>()?)),
                DType::BF16 => file.write_all(bytemuck::cast_slice(&piece.to_vec1::<bf16>()?)),
                DType::U8 => file.write_all(&piece.to_vec1::<u8>()?),
                DType::I64 => file.write_all(bytemuck::cast_slice(&piece.to_vec1::<i64>()?)),
                _ => file.write_all(bytemuck::cast_slice(&piece.to_vec1::<f32>()?)),
            }
            .writing(path)?;
        }
    }
    file.flush().writing(path)
}

/// Writes a model's weights as one file, or as shards with an index when they are large.
pub fn write_model(folder: &Path, tensors: &[Pending]) -> Result<()> {
    write_shards(folder, tensors, MAX_SHARD_BYTES)
}

fn write_shards(folder: &Path, tensors: &[Pending], max_bytes: usize) -> Result<()> {
    let mut shards = Vec::new();
    let mut start = 0;
    let mut bytes = 0;
    for (index, tensor) in tensors.iter().enumerate() {
        if index > start && bytes + tensor.bytes() > max_bytes {
            shards.push(&tensors[start..index]);
            (start, bytes) = (index, 0);
        }
        bytes += tensor.bytes();
    }
    if shards.is_empty() {
        return write(&folder.join(SINGLE), tensors);
    }
    shards.push(&tensors[start..]);
    let mut weight_map = BTreeMap::new();
    for (number, shard) in (1..).zip(&shards) {
        let name = PathBuf::from(format!("model-{number:05}-of-{:05}.safetensors", shards.len()));
        write(&folder.join(&name), shard)?;
        weight_map.extend(shard.iter().map(|tensor| (&tensor.name, name.clone())));
    }
    let total: usize = tensors.iter().map(Pending::bytes).sum();
    atomic::write_json(
        &folder.join(INDEX),
        &json!({ "metadata": { "total_size": total }, "weight_map": weight_map }),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::weights::list;
    use crate::ops::tests::{assert_close, random};

    #[test]
    fn shards_hold_every_tensor_and_the_index_finds_them() {
        let folder = tempfile::tempdir().unwrap();
        let tensors: Vec<_> =
            (0..5).map(|seed| Pending::ready(format!("t{seed}"), random(seed, &[10, 3]))).collect();
        write_shards(folder.path(), &tensors, 250).unwrap();
        let index: serde_json::Value = crate::io::text::read_json(&folder.path().join(INDEX)).unwrap();
        assert_eq!(index["weight_map"]["t4"], "model-00003-of-00003.safetensors");
        for seed in 0..5 {
            let name = format!("t{seed}");
            let path = folder.path().join(index["weight_map"][&name].as_str().unwrap());
            let independent = candle_core::safetensors::load(&path, &Device::Cpu).unwrap();
            assert_close(&independent[&name], &random(seed, &[10, 3]), 0.0, &name);
            assert_close(&list(&path).unwrap()[&name].read().unwrap(), &independent[&name], 0.0, &name);
        }
    }
}
