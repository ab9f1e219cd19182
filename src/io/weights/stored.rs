//! Locating the tensors in a file, and reading them one at a time.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytemuck::Pod;
use candle_core::{DType, Device, Tensor, WithDType};
use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::tensor::{Dtype, Metadata};

use super::quantized::{ByteFormat, Quantized};
use crate::error::{Error, FileContext, Result};
use crate::io::InputFile;

const MAX_HEADER_BYTES: u64 = 100 << 20;

/// A tensor in a file, whose data has not been read yet.
#[derive(Debug, Clone)]
pub struct Stored {
    pub name: String,
    pub file: Arc<Path>,
    pub shape: Vec<usize>,
    pub(in crate::io) dtype: Dtype,
    /// The byte offset of its first element.
    pub(in crate::io) offset: u64,
    /// In elements. `None` if it is contiguous and row-major.
    pub(in crate::io) strides: Option<Vec<usize>>,
    /// The byte range of a string that holds the data with one character per byte, as pickle protocol 2 does. `offset`
    /// then counts characters of that string.
    pub(in crate::io) as_text: Option<Range<u64>>,
    pub(in crate::io) layout: Layout,
}

#[derive(Debug, Clone)]
pub(in crate::io) enum Layout {
    Plain,
    /// FP8 values, with one of `scales` for each block of `[rows, columns]`.
    Scaled {
        scales: Arc<Stored>,
        block: [usize; 2],
    },
    /// The concatenated data of other tensors.
    Joined(Arc<[Stored]>),
    /// A matrix, and the A and B of a LoRA that is merged into it.
    Adapted {
        matrices: Arc<[Stored; 3]>,
        scale: f64,
    },
}

/// The tensors of a file, from its header.
pub fn list(path: &Path) -> Result<BTreeMap<String, Stored>> {
    let damaged = |why: String| {
        Error::input(format!("{} is not a valid safetensors file: {why}", path.display()))
            .hint("copy or download it again")
    };
    let mut file = InputFile::open(path)?;
    let size = file.stamp.size;
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(|_| damaged(format!("it has {size} bytes")))?;
    let header_size = u64::from_le_bytes(prefix);
    if header_size > MAX_HEADER_BYTES.min(size) {
        return Err(damaged(format!("it has {size} bytes, but claims a header of {header_size}")));
    }
    let header = std::io::BufReader::new(file.take(header_size));
    let metadata: Metadata = serde_json::from_reader(header).map_err(|error| damaged(error.to_string()))?;
    let start = 8 + header_size;
    let file = Arc::<Path>::from(path);
    let expected = start.saturating_add(metadata.data_len() as u64);
    if size != expected {
        return Err(damaged(format!("it has {size} bytes, but its header describes {expected}")));
    }
    let each = metadata.tensors().into_iter().map(|(name, info)| {
        let shape = info.shape.clone();
        let dtype = info.dtype;
        let offset = start + info.data_offsets.0 as u64;
        (
            name.clone(),
            Stored {
                name,
                file: file.clone(),
                shape,
                dtype,
                offset,
                strides: None,
                as_text: None,
                layout: Layout::Plain,
            },
        )
    });
    Ok(each.collect())
}

/// `weight + scale·B·A`, in f32.
pub fn merge_lora(weight: &Tensor, a: &Tensor, b: &Tensor, scale: f64) -> Result<Tensor> {
    let change = (b.to_dtype(DType::F32)? * scale)?.matmul(&a.to_dtype(DType::F32)?)?;
    Ok((weight.to_dtype(DType::F32)? + change)?)
}

impl Stored {
    /// The type that [`Self::read`] gives.
    pub fn dtype(&self) -> Result<DType> {
        match self.dtype {
            _ if self.is_fp8() => Ok(DType::F32),
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            other => {
                Err(Error::input(format!("{}: {} has the type {other}", self.file.display(), self.name))
                    .hint("use a checkpoint in f32, f16 or bf16, or one of Qwen's in FP8"))
            }
        }
    }

    pub fn is_fp8(&self) -> bool {
        match &self.layout {
            Layout::Plain | Layout::Adapted { .. } => false,
            Layout::Scaled { .. } => true,
            Layout::Joined(parts) => parts[0].is_fp8(),
        }
    }

    /// An FP8 matrix, or a stack of them, with the `scales` of its blocks.
    pub fn scaled_by(self, scales: Self, block: [usize; 2]) -> Result<Self> {
        let mut grid = self.shape.clone();
        grid.iter_mut().rev().zip(block.iter().rev()).for_each(|(size, block)| *size = size.div_ceil(*block));
        if self.dtype != Dtype::F8_E4M3 || grid.len() < 2 || scales.shape != grid {
            return Err(Error::input(format!(
                "{} is {:?} in {}, and {} is {:?}",
                self.name, self.shape, self.dtype, scales.name, scales.shape
            ))
            .hint(format!("FP8 weights must be F8_E4M3, with a scale for each block of {block:?}")));
        }
        scales.dtype()?;
        Ok(Self { layout: Layout::Scaled { scales: scales.into(), block }, ..self })
    }

    /// Merges a LoRA on reading, which then gives `self + scale·B·A` in f32.
    pub fn adapted_by(self, a: Self, b: Self, scale: f64) -> Self {
        let layout = Layout::Adapted { matrices: Arc::new([self.clone(), a, b]), scale };
        Self { dtype: Dtype::F32, layout, ..self }
    }

    pub fn unadapted(&self) -> &Self {
        if let Layout::Adapted { matrices, .. } = &self.layout { &matrices[0] } else { self }
    }

    /// One tensor of this shape, whose data is that of `parts` concatenated.
    pub fn joined(name: String, parts: Vec<Self>, shape: Vec<usize>) -> Result<Self> {
        let first = parts[0].clone();
        let form = |part: &Self| (part.shape.clone(), part.dtype, part.is_fp8());
        if let Some(other) = parts.iter().find(|part| form(part) != form(&first)) {
            return Err(Error::input(format!(
                "{} and {} differ in their shape or type",
                first.name, other.name
            )));
        }
        Ok(Self { name, shape, strides: None, layout: Layout::Joined(parts.into()), ..first })
    }

    /// Its bytes and scales, if it is stored in FP8.
    pub fn read_fp8(&self) -> Result<Option<Quantized>> {
        let Some((scales, block)) = self.row_scales()? else { return Ok(None) };
        let bytes = self.read_as(|byte: u8| byte & 0x7f != 0x7f)?;
        let rows = bytes.elem_count() / self.shape[self.shape.len() - 1];
        Ok(Some(Quantized { bytes, scales: scales.narrow(0, 0, rows)?, block, format: ByteFormat::Fp8 }))
    }

    /// The scales of each row's blocks, and the columns in a block.
    fn row_scales(&self) -> Result<Option<(Tensor, usize)>> {
        match &self.layout {
            Layout::Plain | Layout::Adapted { .. } => Ok(None),
            Layout::Scaled { .. } if self.strides.is_some() => Err(Error::input(format!(
                "{} is transposed or sliced when loaded, which is not supported in FP8",
                self.name
            ))
            .hint("use a checkpoint in bf16")),
            Layout::Scaled { scales, block } => {
                let (grid, axis) = (scales.read_finite()?.to_dtype(DType::F32)?, self.shape.len() - 2);
                let block_rows = Tensor::from_iter(
                    (0..self.shape[axis]).map(|row| (row / block[0]) as u32),
                    &Device::Cpu,
                )?;
                Ok(Some((grid.index_select(&block_rows, axis)?.flatten_to(axis)?, block[1])))
            }
            Layout::Joined(parts) => {
                let each: Option<Vec<_>> = parts.iter().map(Self::row_scales).collect::<Result<_>>()?;
                let Some((scales, blocks)) =
                    each.map(|each| each.into_iter().unzip::<_, _, Vec<_>, Vec<_>>())
                else {
                    return Ok(None);
                };
                Ok(Some((Tensor::cat(&scales, 0)?, blocks[0])))
            }
        }
    }

    /// Fails on a NaN or an infinity, which would make everything computed from the tensor meaningless.
    pub fn read_finite(&self) -> Result<Tensor> {
        self.read_checked(true)
    }

    pub fn read(&self) -> Result<Tensor> {
        self.read_checked(false)
    }

    fn read_checked(&self, require_finite: bool) -> Result<Tensor> {
        if let Layout::Adapted { matrices, scale } = &self.layout {
            let [weight, a, b] = matrices.each_ref().map(|matrix| matrix.read_checked(require_finite));
            return Ok(merge_lora(&weight?, &a?, &b?, *scale)?.narrow(0, 0, self.shape[0])?);
        } else if let Some(matrices) = self.read_fp8()? {
            return Ok(matrices.dequantize()?);
        }
        match self.dtype()? {
            DType::F16 => self.read_as(|value: f16| value.is_finite() | !require_finite),
            DType::BF16 => self.read_as(|value: bf16| value.is_finite() | !require_finite),
            _ => self.read_as(|value: f32| value.is_finite() | !require_finite),
        }
    }

    fn strides(&self) -> Vec<usize> {
        let row_major =
            || (0..self.shape.len()).map(|axis| self.shape[axis + 1..].iter().product()).collect();
        self.strides.clone().unwrap_or_else(row_major)
    }

    /// The same data, with the axes reversed.
    pub fn transposed(&self) -> Self {
        let reversed = |sizes: &[usize]| sizes.iter().rev().copied().collect();
        Self { shape: reversed(&self.shape), strides: Some(reversed(&self.strides())), ..self.clone() }
    }

    /// Equal chunks along the first axis, or the whole tensor if it does not divide evenly.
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

    /// Its integer values, flattened.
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
            other => Err(Error::input(format!("{} has the type {other}, but must hold integers", self.name))),
        }
    }

    fn read_as<T: WithDType + Pod>(&self, is_valid: impl Fn(T) -> bool + Sync) -> Result<Tensor> {
        let values = self.elements::<T>()?;
        // Without an early exit, the loop is vectorised.
        let all_valid = |values: &[T]| values.iter().fold(true, |all, &value| all & is_valid(value));
        if !values.par_chunks(1 << 18).all(all_valid) {
            return Err(Error::input(format!("{}: {} is not finite", self.file.display(), self.name))
                .hint("it holds a NaN or an infinity; use an undamaged copy of the weights"));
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
        if let Layout::Joined(parts) = &self.layout {
            let mut all = Vec::with_capacity(count);
            for part in &**parts {
                all.extend(part.elements::<T>()?.into_iter().take(count - all.len()));
            }
            return Ok(all);
        }
        let strides = self.strides.as_ref().filter(|_| count > 0);
        // A column slice of a wider matrix is read one row at a time.
        if let (Some(&[step, 1]), &[_, width], None) =
            (strides.map(Vec::as_slice), &self.shape[..], &self.as_text)
            && step > width
        {
            let (file, mut data) = (InputFile::open(&self.file)?, vec![T::zeroed(); count]);
            data.par_chunks_mut(width).enumerate().try_for_each(|(row, data)| {
                let offset = self.offset + (row * step * size_of::<T>()) as u64;
                file.read_exact_at(bytemuck::cast_slice_mut(data), offset)
            })?;
            return Ok(data);
        }
        let span = |strides: &Vec<usize>| {
            1 + self.shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>()
        };
        let mut data = vec![T::zeroed(); strides.map_or(count, span)];
        self.read_bytes(bytemuck::cast_slice_mut(&mut data))?;
        let Some(strides) = strides else { return Ok(data) };
        let position = |index: usize| {
            let mut rest = index;
            let mut position = 0;
            for (size, stride) in self.shape.iter().zip(strides).rev() {
                position += rest % size * stride;
                rest /= size;
            }
            position
        };
        Ok((0..count).into_par_iter().map(|index| data[position(index)]).collect())
    }
}
