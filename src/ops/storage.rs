//! How a frozen weight is stored: in f32, f16, bf16, FP8 or int8, and on a CPU in panels.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use rayon::prelude::*;

use super::cpu::matrix::{Matrix, Scales};
use super::cpu::simd::{Element, LANES, wide};
use super::cpu::{GRAIN, Read, bf16, int8, read};
use super::param::{Inner, Quantization};
use super::{Backend, Param, ParamSpec};
use crate::io::weights::{ByteFormat, Quantized};

/// Evaluates `$body` with `$element` as the type of a tensor's floats.
macro_rules! with_floats {
    ($tensor:expr, $element:ident, $body:expr) => {
        match $tensor.dtype() {
            DType::BF16 => {
                type $element = half::bf16;
                $body
            }
            DType::F16 => {
                type $element = half::f16;
                $body
            }
            _ => {
                type $element = f32;
                $body
            }
        }
    };
}

impl Param {
    /// A weight that never changes. On a CPU `[out, in]` matrices are laid out once for fast matmuls. They keep
    /// their type, unless the matmuls are in bf16.
    pub fn frozen(spec: ParamSpec, value: Tensor, backend: &Backend) -> Result<Self> {
        let value = value.contiguous()?;
        let panels = backend.fast() && spec.is_out_in();
        let (compute, is_exact) = if let Some(gpu) = &backend.gpu {
            let is_exact = value.dtype() == gpu.real || gpu.real == DType::F32;
            (value.to_dtype(gpu.real)?.to_device(backend.device()?)?, is_exact)
        } else if !panels {
            (value.to_dtype(DType::F32)?, true)
        } else if backend.bf16 && !is_rounded(&value)? {
            (to_panels::<half::bf16>(&with_floats!(value, E, rounded::<E>(&value))?, &spec)?, false)
        } else {
            (with_floats!(value, E, to_panels::<E>(&value, &spec))?, true)
        };
        let param = Self::new(spec, Inner::of(compute, panels));
        Ok(if is_exact { param } else { param.with_original(value) })
    }

    /// A frozen weight from FP8 or int8 matrices, which stay quantized on every device.
    pub fn frozen_quantized(spec: ParamSpec, value: Quantized, backend: &Backend) -> Result<Self> {
        if backend.reference || !spec.is_out_in() {
            return Self::frozen(spec, value.dequantize()?, backend);
        }
        let Quantized { bytes, scales, block, format } = value;
        let scales = scales.contiguous()?;
        let (outs, ins) = spec.outs_and_ins();
        let (bytes, scales) = match format {
            _ if !backend.fast() => {
                (bytes.to_device(backend.device()?)?, scales.to_device(backend.device()?)?)
            }
            ByteFormat::Fp8 => (to_panels::<u8>(&bytes, &spec)?, to_panels::<f32>(&scales, &spec)?),
            ByteFormat::Int8 => {
                let panels = int8::to_panels(&read(&bytes)?, outs, ins);
                let count = panels.len();
                (
                    Tensor::from_vec(panels, count, &Device::Cpu)?,
                    to_panels::<half::bf16>(&scales.to_dtype(DType::BF16)?, &spec)?,
                )
            }
        };
        let mut inner = Inner::of(bytes, backend.fast());
        inner.quantization = Some(Quantization { scales, block, format });
        Ok(Self::new(spec, inner))
    }

    /// A frozen weight whose `[out, in]` matrices are quantized to int8, in blocks of 32 inputs.
    pub fn frozen_int8(spec: ParamSpec, value: Tensor, backend: &Backend) -> Result<Self> {
        if !spec.is_out_in() {
            return Self::frozen(spec, value, backend);
        }
        let value = value.contiguous()?;
        let width = spec.outs_and_ins().1;
        let (bytes, scales) = with_floats!(value, E, int8::quantize::<E>(&read(&value)?, width));
        let quantized = Quantized {
            bytes: Tensor::from_vec(bytes, spec.shape.as_slice(), &Device::Cpu)?,
            scales: Tensor::from_vec(
                scales,
                (spec.count() / width, width.div_ceil(int8::BLOCK)),
                &Device::Cpu,
            )?,
            block: int8::BLOCK,
            format: ByteFormat::Int8,
        };
        Ok(Self::frozen_quantized(spec, quantized, backend)?.with_original(value))
    }

    /// Another frozen weight, in int8 if this one is.
    pub fn frozen_like(&self, spec: ParamSpec, value: Tensor, backend: &Backend) -> Result<Self> {
        let is_int8 = self.quantization().is_some_and(|own| own.format == ByteFormat::Int8);
        if is_int8 { Self::frozen_int8(spec, value, backend) } else { Self::frozen(spec, value, backend) }
    }

    fn with_original(mut self, original: Tensor) -> Self {
        let inner = Arc::get_mut(&mut self.inner).expect("a new weight has no other handle");
        inner.original = Some(Arc::new(move || Ok(original.clone())));
        self
    }

    /// The weight as ops see it, in its own shape.
    pub fn value(&self) -> Result<Tensor> {
        let spec = self.spec();
        let by_rows =
            |stored: &Tensor| if self.inner.panels { from_panels(stored, spec) } else { Ok(stored.clone()) };
        let Some(&Quantization { ref scales, block, format }) = self.quantization() else {
            return by_rows(self.stored())?.reshape(spec.shape.as_slice());
        };
        let bytes = if self.inner.panels && format == ByteFormat::Int8 {
            let (outs, ins) = spec.outs_and_ins();
            Tensor::new(int8::from_panels(&read(self.stored())?, outs, ins), &Device::Cpu)?
        } else {
            by_rows(self.stored())?
        };
        let bytes = bytes.reshape(spec.shape.as_slice())?;
        Quantized { bytes, scales: by_rows(scales)?, block, format }.dequantize()?.to_device(scales.device())
    }
}

/// Whether bf16 matmuls can read it as it is.
fn is_rounded(value: &Tensor) -> Result<bool> {
    if value.dtype() != DType::BF16 {
        return Ok(false);
    }
    Ok(read::<half::bf16>(value)?.par_chunks(GRAIN).all(|part| {
        let mut is_kept = true;
        wide!(for number in part {
            let wide = f32::from_bits(u32::from(number.to_bits()) << 16);
            is_kept &= bf16::round(wide) == wide;
        });
        is_kept
    }))
}

fn rounded<E: Element>(value: &Tensor) -> Result<Tensor> {
    let round = |number: &E| half::bf16::from_bits((bf16::round(number.widen()).to_bits() >> 16) as u16);
    let numbers: Vec<half::bf16> = read::<E>(value)?.par_iter().with_min_len(GRAIN).map(round).collect();
    Tensor::from_vec(numbers, value.shape(), value.device())
}

/// `rows` has a row for each output of each of the weight's matrices.
fn to_panels<E: Element>(rows: &Tensor, spec: &ParamSpec) -> Result<Tensor> {
    let (outs, ins) = spec.outs_and_ins();
    let count = spec.count() / (outs * ins);
    let width = rows.elem_count() / (count * outs);
    let size = outs.next_multiple_of(LANES) * width;
    let mut panels = vec![E::from_f64(0.0); count * size];
    for (panels, matrix) in panels.chunks_exact_mut(size).zip(read::<E>(rows)?.chunks_exact(outs * width)) {
        Matrix::new(matrix, outs, width).t().write_panels(panels);
    }
    Tensor::from_vec(panels, (count, outs.div_ceil(LANES), width, LANES), rows.device())
}

/// The inverse of `to_panels`. It returns the rows of all the matrices as one matrix.
fn from_panels(panels: &Tensor, spec: &ParamSpec) -> Result<Tensor> {
    panels.transpose(2, 3)?.flatten(1, 2)?.narrow(1, 0, spec.outs_and_ins().0)?.flatten_to(1)
}

enum ReadScales<'a> {
    None,
    Fp8(Read<'a, f32>, usize),
    Int8(Read<'a, u8>, Read<'a, half::bf16>),
}

/// A weight's memory on a CPU, locked for reading.
pub(super) struct Matrices<'a, E> {
    param: &'a Param,
    data: Read<'a, E>,
    scales: ReadScales<'a>,
}

impl<'a, E: Element> Matrices<'a, E> {
    pub fn of(param: &'a Param) -> Result<Self> {
        let scales = match param.quantization() {
            None => ReadScales::None,
            Some(Quantization { scales, block, format: ByteFormat::Fp8 }) => {
                ReadScales::Fp8(read(scales)?, *block)
            }
            Some(Quantization { scales, .. }) => ReadScales::Int8(read(param.stored())?, read(scales)?),
        };
        Ok(Self { param, data: read(param.stored())?, scales })
    }

    /// The `[out, in]` matrix with this index in the stack.
    pub fn get(&self, index: usize) -> Matrix<'_, E> {
        let (outs, ins) = self.param.spec().outs_and_ins();
        if self.param.inner.panels {
            let start = |width: usize| index * outs.next_multiple_of(LANES) * width;
            let scales = match &self.scales {
                ReadScales::None => None,
                ReadScales::Fp8(values, block) => {
                    Some(Scales::Fp8 { values: &values[start(ins.div_ceil(*block))..], block: *block })
                }
                ReadScales::Int8(bytes, scales) => {
                    Some(Scales::Int8(int8::Panels::new(bytes, scales, index, outs, ins)))
                }
            };
            return Matrix::panels(&self.data[start(ins)..], ins, outs).scaled(scales).t();
        }
        let data = &self.data[index * outs * ins..];
        if self.param.spec().inputs_first {
            Matrix::new(data, ins, outs).t()
        } else {
            Matrix::new(data, outs, ins)
        }
    }
}

/// Evaluates `$body` with `$stack` bound to the weight's [`Matrices`], whatever their type.
macro_rules! with_matrices {
    ($param:expr, |$stack:ident| $body:expr) => {{
        use candle_core::DType;
        let param: &$crate::ops::Param = $param;
        match param.stored().dtype() {
            DType::BF16 => $crate::ops::storage::with_matrices!(@as half::bf16, param, $stack, $body),
            DType::F16 => $crate::ops::storage::with_matrices!(@as half::f16, param, $stack, $body),
            DType::U8 => $crate::ops::storage::with_matrices!(@as u8, param, $stack, $body),
            _ => $crate::ops::storage::with_matrices!(@as f32, param, $stack, $body),
        }
    }};
    (@as $type:ty, $param:ident, $stack:ident, $body:expr) => {{
        let $stack = $crate::ops::storage::Matrices::<$type>::of($param)?;
        $body
    }};
}

/// The same for a single matrix, with `$matrix` bound to it as `[out, in]`.
macro_rules! with_matrix {
    ($param:expr, |$matrix:ident| $body:expr) => {
        $crate::ops::storage::with_matrices!($param, |stack| {
            let $matrix = stack.get(0);
            $body
        })
    };
}
pub(super) use {with_matrices, with_matrix};
