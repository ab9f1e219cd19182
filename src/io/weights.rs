//! Safetensors files, read and written one tensor at a time.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::Pod;
use candle_core::{DType, Device, Tensor, WithDType};
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde_json::json;

use super::{InputFile, atomic};
use crate::error::{Error, FileContext, Result};

pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
const MAX_HEADER_BYTES: u64 = 100 << 20;
const MAX_SHARD_BYTES: usize = 5_000_000_000;

/// Where a tensor lies in a file.
#[derive(Debug, Clone)]
pub struct Stored {
    pub name: String,
    pub file: Arc<Path>,
    pub shape: Vec<usize>,
    pub(super) dtype: Dtype,
    /// Of its first element, in bytes.
    pub(super) offset: u64,
    /// In elements, if it is not stored row by row.
    pub(super) strides: Option<Vec<usize>>,
    /// The part of the file that holds its bytes as text, with a character for each, as old pickles store bytes.
    /// `offset` then counts characters of that text.
    pub(super) as_text: Option<Range<u64>>,
}

/// The tensors of a file, from its header.
pub fn list(path: &Path) -> Result<BTreeMap<String, Stored>> {
    let damaged = |why: String| {
        Error::input(format!("{} is not a whole safetensors file: {why}", path.display()))
            .hint("copy or download it again")
    };
    let mut file = InputFile::open(path)?;
    let size = file.stamp.size;
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(|_| damaged(format!("it has {size} bytes")))?;
    let header_size = u64::from_le_bytes(prefix);
    if header_size > MAX_HEADER_BYTES.min(size) {
        return Err(damaged(format!("it has {size} bytes, and claims a header of {header_size}")));
    }
    let header = std::io::BufReader::new(file.take(header_size));
    let metadata: Metadata = serde_json::from_reader(header).map_err(|error| damaged(error.to_string()))?;
    let start = 8 + header_size;
    let file = Arc::<Path>::from(path);
    let expected = start.saturating_add(metadata.data_len() as u64);
    if size != expected {
        return Err(damaged(format!("it has {size} bytes, and its header describes {expected}")));
    }
    let each = metadata.tensors().into_iter().map(|(name, info)| {
        let shape = info.shape.clone();
        let dtype = info.dtype;
        let offset = start + info.data_offsets.0 as u64;
        (
            name.clone(),
            Stored { name, file: file.clone(), shape, dtype, offset, strides: None, as_text: None },
        )
    });
    Ok(each.collect())
}

impl Stored {
    pub fn dtype(&self) -> Result<DType> {
        match self.dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            other => {
                Err(Error::input(format!("{}: {} has the type {other}", self.file.display(), self.name))
                    .hint("use a checkpoint in f32, f16 or bf16"))
            }
        }
    }

    /// A NaN or an infinity is an error, since nothing that is computed from it means anything.
    pub fn read_finite(&self) -> Result<Tensor> {
        self.read_checked(true)
    }

    pub fn read(&self) -> Result<Tensor> {
        self.read_checked(false)
    }

    fn read_checked(&self, finite: bool) -> Result<Tensor> {
        match self.dtype()? {
            DType::F16 => self.read_as(|value: f16| value.is_finite() | !finite),
            DType::BF16 => self.read_as(|value: bf16| value.is_finite() | !finite),
            _ => self.read_as(|value: f32| value.is_finite() | !finite),
        }
    }

    fn strides(&self) -> Vec<usize> {
        let row_major =
            || (0..self.shape.len()).map(|axis| self.shape[axis + 1..].iter().product()).collect();
        self.strides.clone().unwrap_or_else(row_major)
    }

    /// The same numbers, with the axes in reverse.
    pub fn transposed(&self) -> Self {
        let reversed = |sizes: &[usize]| sizes.iter().rev().copied().collect();
        Self { shape: reversed(&self.shape), strides: Some(reversed(&self.strides())), ..self.clone() }
    }

    /// Equal parts along the first axis; or the whole, if it does not divide.
    pub fn split(&self, parts: usize) -> Vec<Self> {
        let Some(size) = self
            .shape
            .first()
            .filter(|size| parts > 1 && size.is_multiple_of(parts))
            .map(|size| size / parts)
        else {
            return vec![self.clone()];
        };
        let strides = self.strides();
        let shape = [&[size], &self.shape[1..]].concat();
        let bytes = (size * strides[0] * self.dtype.bitsize() / 8) as u64;
        let part = |index| Self {
            shape: shape.clone(),
            offset: self.offset + index * bytes,
            strides: Some(strides.clone()),
            ..self.clone()
        };
        (0..parts as u64).map(part).collect()
    }

    /// Only its first `count` entries along the first axis.
    pub fn cropped(&self, count: usize) -> Self {
        Self { shape: [&[count], &self.shape[1..]].concat(), ..self.clone() }
    }

    /// Whole numbers, flattened.
    pub fn read_integers(&self) -> Result<Vec<i64>> {
        fn wide<T: Into<i64>>(values: Vec<T>) -> Vec<i64> {
            values.into_iter().map(Into::into).collect()
        }
        match self.dtype {
            Dtype::I64 => self.elements(),
            Dtype::I32 => self.elements::<i32>().map(wide),
            Dtype::U32 => self.elements::<u32>().map(wide),
            Dtype::I16 => self.elements::<i16>().map(wide),
            Dtype::U16 => self.elements::<u16>().map(wide),
            Dtype::U64 => {
                let signed = |value| {
                    i64::try_from(value)
                        .map_err(|_| Error::input(format!("{} holds {value}, which is too large", self.name)))
                };
                self.elements::<u64>()?.into_iter().map(signed).collect()
            }
            other => {
                Err(Error::input(format!("{} has the type {other}, and must hold whole numbers", self.name)))
            }
        }
    }

    fn read_as<T: WithDType + Pod>(&self, is_sound: impl Fn(T) -> bool + Sync) -> Result<Tensor> {
        let values = self.elements::<T>()?;
        // Without an early exit, the loop is vectorised.
        let all_sound = |values: &[T]| values.iter().fold(true, |all, &value| all & is_sound(value));
        if !values.par_chunks(1 << 18).all(all_sound) {
            return Err(Error::input(format!("{}: {} is not finite", self.file.display(), self.name))
                .hint("it holds a NaN or an infinity; use a sound copy of the weights"));
        }
        Ok(Tensor::from_vec(values, self.shape.as_slice(), &Device::Cpu)?)
    }

    fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        let file = InputFile::open(&self.file)?;
        let Some(span) = &self.as_text else { return file.read_exact_at(bytes, self.offset) };
        let mut text = vec![0; (span.end - span.start) as usize];
        file.read_exact_at(&mut text, span.start)?;
        let text = String::from_utf8_lossy(&text);
        let mut characters = text.chars().skip(self.offset as usize);
        for byte in bytes {
            let character = characters.next().and_then(|character| u8::try_from(character).ok());
            *byte = character.ok_or_else(|| format!("{} is damaged", self.name)).reading(&self.file)?;
        }
        Ok(())
    }

    fn elements<T: Pod + Send + Sync>(&self) -> Result<Vec<T>> {
        let count: usize = self.shape.iter().product();
        let strides = self.strides.as_ref().filter(|_| count > 0);
        let span = |strides: &Vec<usize>| {
            1 + self.shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>()
        };
        let mut data = vec![T::zeroed(); strides.map_or(count, span)];
        self.read_bytes(bytemuck::cast_slice_mut(&mut data))?;
        let Some(strides) = strides else { return Ok(data) };
        let place = |index: usize| {
            let axes = self.shape.iter().zip(strides).rev();
            axes.fold((index, 0), |(rest, place), (size, stride)| (rest / size, place + rest % size * stride))
                .1
        };
        Ok((0..count).into_par_iter().map(|index| data[place(index)]).collect())
    }
}

/// A tensor to write, whose numbers are produced only when its turn comes.
pub struct Pending<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    /// `U8` is written as bool, which candle lacks.
    pub dtype: DType,
    pub produce: Box<dyn Fn() -> Result<Tensor> + 'a>,
}

impl Pending<'_> {
    pub fn ready(name: impl Into<String>, tensor: Tensor) -> Self {
        let shape = tensor.dims().to_vec();
        let dtype = tensor.dtype();
        Self { name: name.into(), shape, dtype, produce: Box::new(move || Ok(tensor.clone())) }
    }

    fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size_in_bytes()
    }
}

/// Equal tensors give equal bytes.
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
