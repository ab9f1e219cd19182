//! Quantized matrices: one byte per weight, and one scale per block.

use candle_core::{DType, Device, Result, Tensor};
use half::f16;
use rayon::prelude::*;

/// The value of an E4M3 byte. Shifted into an f16, its bits give 2⁻⁸ times that value, for subnormals too.
#[inline(always)]
pub fn e4m3(byte: u8) -> f32 {
    f16::from_bits(u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7).to_f32_const() * 256.0
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ByteFormat {
    /// E4M3
    Fp8,
    /// The byte minus 128.
    Int8,
}

/// A matrix, or a stack of them. A weight is its byte's value times its scale.
pub struct Quantized {
    /// In the weight's shape.
    pub bytes: Tensor,
    /// In f32, with a row for each row of each matrix, and a column for each `block` columns.
    pub scales: Tensor,
    pub block: usize,
    pub format: ByteFormat,
}

impl Quantized {
    /// In f32, on the host.
    pub fn dequantize(&self) -> Result<Tensor> {
        let (rows, blocks) = self.scales.dims2()?;
        let bytes: Vec<u8> = self.bytes.flatten_all()?.to_vec1()?;
        let scales: Vec<f32> = self.scales.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        let table: [f32; 256] = std::array::from_fn(|byte| match self.format {
            ByteFormat::Fp8 => e4m3(byte as u8),
            ByteFormat::Int8 => byte as f32 - 128.0,
        });
        let width = bytes.len() / rows;
        let mut values = vec![0.0; bytes.len()];
        let lines = values.par_chunks_mut(width).zip(bytes.par_chunks(width)).zip(scales.par_chunks(blocks));
        lines.for_each(|((values, bytes), scales)| {
            for ((values, bytes), scale) in
                values.chunks_mut(self.block).zip(bytes.chunks(self.block)).zip(scales)
            {
                values
                    .iter_mut()
                    .zip(bytes)
                    .for_each(|(value, &byte)| *value = table[usize::from(byte)] * scale);
            }
        });
        Tensor::from_vec(values, self.bytes.shape(), &Device::Cpu)
    }
}

#[cfg(test)]
#[test]
fn every_finite_byte_has_candles_value() {
    let bytes = Vec::from_iter((0..=255u8).filter(|byte| byte & 0x7f != 0x7f));
    let theirs = Tensor::from_raw_buffer(&bytes, DType::F8E4M3, &[bytes.len()], &Device::Cpu).unwrap();
    let theirs: Vec<f32> = theirs.to_dtype(DType::F32).unwrap().to_vec1().unwrap();
    assert_eq!(Vec::from_iter(bytes.into_iter().map(e4m3)), theirs);
}
