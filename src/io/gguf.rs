//! Writing llama.cpp's GGUF files, version 3, a tensor at a time. candle's writer would need all of them in memory.

use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Tensor};
use half::{bf16, f16};

use super::atomic;
use super::weights::Pending;
use crate::error::{Error, FileContext, Result};

const ALIGNMENT: u64 = 32;
/// The values in one Q8_0 block, which has a byte for each and one f16 scale.
pub const Q8_BLOCK: usize = 32;
/// How many values are converted at a time.
const PIECE: usize = 1 << 20;

#[derive(Debug, Clone)]
pub enum Value {
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(String),
    /// Not empty, and all of one type.
    List(Vec<Value>),
}

impl From<usize> for Value {
    fn from(number: usize) -> Self {
        Self::U32(number.try_into().unwrap_or(u32::MAX))
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

fn put_text(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u64).to_le_bytes());
    bytes.extend(text.as_bytes());
}

impl Value {
    fn code(&self) -> u32 {
        match self {
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Bool(_) => 7,
            Self::Text(_) => 8,
            Self::List(_) => 9,
        }
    }

    fn put(&self, bytes: &mut Vec<u8>) {
        match self {
            Self::U32(number) => bytes.extend(number.to_le_bytes()),
            Self::I32(number) => bytes.extend(number.to_le_bytes()),
            Self::F32(number) => bytes.extend(number.to_le_bytes()),
            Self::Bool(flag) => bytes.push(u8::from(*flag)),
            Self::Text(text) => put_text(bytes, text),
            Self::List(items) => {
                bytes.extend(items.first().map_or(8, Self::code).to_le_bytes());
                bytes.extend((items.len() as u64).to_le_bytes());
                items.iter().for_each(|item| item.put(bytes));
            }
        }
    }
}

pub type Metadata = Vec<(String, Value)>;

/// The discriminants are ggml's type ids.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TensorType {
    F32 = 0,
    F16 = 1,
    Q8_0 = 8,
    I64 = 27,
    Bf16 = 30,
}

impl TensorType {
    fn bytes(self, count: usize) -> usize {
        match self {
            Self::F32 => 4 * count,
            Self::F16 | Self::Bf16 => 2 * count,
            Self::Q8_0 => count / Q8_BLOCK * (Q8_BLOCK + 2),
            Self::I64 => 8 * count,
        }
    }

    fn encode(self, piece: &Tensor, name: &str) -> Result<Vec<u8>> {
        Ok(match self {
            Self::F32 => bytemuck::cast_slice(&piece.to_dtype(DType::F32)?.to_vec1::<f32>()?).into(),
            Self::Bf16 => bytemuck::cast_slice(&piece.to_dtype(DType::BF16)?.to_vec1::<bf16>()?).into(),
            Self::I64 => bytemuck::cast_slice(&piece.to_vec1::<i64>()?).into(),
            Self::Q8_0 => QTensor::quantize(piece, GgmlDType::Q8_0)?.data()?.into_owned(),
            Self::F16 => {
                let numbers: Vec<f16> = piece.to_dtype(DType::F16)?.to_vec1()?;
                if !numbers.iter().all(|number| number.is_finite()) {
                    return Err(Error::input(format!("{name} holds values that are non-finite in f16"))
                        .hint("use --dtype bf16"));
                }
                bytemuck::cast_slice(&numbers).into()
            }
        })
    }
}

fn header(metadata: &Metadata, tensors: &[(Pending, TensorType)]) -> Vec<u8> {
    let mut bytes = b"GGUF".to_vec();
    bytes.extend(3u32.to_le_bytes());
    bytes.extend([tensors.len(), metadata.len()].map(|count| (count as u64).to_le_bytes()).as_flattened());
    for (key, value) in metadata {
        put_text(&mut bytes, key);
        bytes.extend(value.code().to_le_bytes());
        value.put(&mut bytes);
    }
    let mut offset = 0u64;
    for (Pending { name, shape, .. }, kind) in tensors {
        put_text(&mut bytes, name);
        bytes.extend((shape.len() as u32).to_le_bytes());
        bytes.extend(shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        bytes.extend((*kind as u32).to_le_bytes());
        bytes.extend(offset.to_le_bytes());
        offset += (kind.bytes(shape.iter().product()) as u64).next_multiple_of(ALIGNMENT);
    }
    bytes
}

fn pad(file: &mut (impl Write + Seek)) -> std::io::Result<()> {
    let end = file.stream_position()?;
    file.write_all(&vec![0; (end.next_multiple_of(ALIGNMENT) - end) as usize])
}

pub fn write(path: &Path, metadata: &Metadata, tensors: &[(Pending, TensorType)]) -> Result<()> {
    atomic::write_with(path, |file| {
        let mut file = BufWriter::new(file);
        file.write_all(&header(metadata, tensors)).and_then(|()| pad(&mut file)).writing(path)?;
        for (tensor, kind) in tensors {
            let flat = (tensor.produce)()?.reshape(tensor.shape.as_slice())?.flatten_all()?;
            for start in (0..flat.elem_count()).step_by(PIECE) {
                let piece = flat.narrow(0, start, PIECE.min(flat.elem_count() - start))?;
                file.write_all(&kind.encode(&piece, &tensor.name)?).writing(path)?;
            }
            pad(&mut file).writing(path)?;
        }
        file.flush().writing(path)
    })
}
