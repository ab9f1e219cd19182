//! Parameters: weights that own their gradients.

use std::sync::{Arc, Mutex, Weak};

use candle_core::{DType, Device, Result, Tensor, bail};

use super::Backend;
use super::cpu::matrix::{Matrix, Scales};
use super::cpu::simd::{Element, LANES};
use super::cpu::{Read, read};
use crate::io::weights::Fp8Matrices;

/// What a tensor does in its model, which decides its optimizer and its decay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// An embedding or a head.
    Table,
    /// A hidden matrix, or a stack of them.
    Matrix,
    /// A norm's weight or a bias.
    Vector,
    /// Stored with the weights, but never trained.
    Buffer,
}

/// A parameter before it has any numbers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ParamSpec {
    pub name: String,
    /// The other name of a tied weight.
    pub alias: Option<String>,
    pub shape: Vec<usize>,
    pub role: Role,
    /// Whether a matrix is stored as `[in, out]`, rather than `[out, in]`.
    pub inputs_first: bool,
}

impl ParamSpec {
    pub fn new(name: impl Into<String>, shape: &[usize], role: Role) -> Self {
        Self { name: name.into(), alias: None, shape: shape.to_vec(), role, inputs_first: false }
    }

    /// Of a matrix, or of each in a stack.
    pub fn outs_and_ins(&self) -> (usize, usize) {
        let rows = self.shape[self.shape.len() - 2];
        let cols = self.shape[self.shape.len() - 1];
        if self.inputs_first { (cols, rows) } else { (rows, cols) }
    }

    fn is_out_in(&self) -> bool {
        matches!(self.role, Role::Table | Role::Matrix) && self.shape.len() >= 2 && !self.inputs_first
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }
}

/// A shared handle: clones are the same weight, which is how weights are tied.
#[derive(Clone)]
pub struct Param {
    spec: Arc<ParamSpec>,
    inner: Arc<Inner>,
}

struct Inner {
    compute: Tensor,
    /// Whether `compute` holds each matrix transposed and in panels, as `[matrices, ⌈out / 16⌉, in, 16]`.
    panels: bool,
    /// If `compute` holds FP8 bytes: each row's scales, laid out as `compute` is, and the columns that share one.
    scales: Option<(Tensor, usize)>,
    /// The f32 weight that the optimizer updates. In f32 it shares its memory with `compute`.
    master: Option<Tensor>,
    /// The weight as it came, on the host, if a GPU reads it rounded.
    original: Option<Tensor>,
    gradient: Mutex<Option<Tensor>>,
}

impl Inner {
    fn of(compute: Tensor) -> Self {
        Self {
            compute,
            panels: false,
            scales: None,
            master: None,
            original: None,
            gradient: Mutex::default(),
        }
    }
}

/// A weight's memory on a CPU, locked for reading.
pub(super) struct Matrices<'a, E> {
    param: &'a Param,
    data: Read<'a, E>,
    scales: Option<(Read<'a, f32>, usize)>,
}

impl<'a, E: Element> Matrices<'a, E> {
    pub fn of(param: &'a Param) -> Result<Self> {
        let scales = param.scales().map(|(values, block)| read(values).map(|values| (values, block)));
        Ok(Self { param, data: read(param.stored())?, scales: scales.transpose()? })
    }

    /// The `[out, in]` matrix with this index in the stack.
    pub fn get(&self, index: usize) -> Matrix<'_, E> {
        let (outs, ins) = self.param.spec.outs_and_ins();
        if self.param.inner.panels {
            let start = |width: usize| index * outs.next_multiple_of(LANES) * width;
            let scales = self.scales.as_ref().map(|(values, block)| Scales {
                values: &values[start(ins.div_ceil(*block))..],
                block: *block,
            });
            return Matrix::panels(&self.data[start(ins)..], ins, outs).scaled(scales).t();
        }
        let data = &self.data[index * outs * ins..];
        if self.param.spec.inputs_first {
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
            DType::BF16 => $crate::ops::param::with_matrices!(@as half::bf16, param, $stack, $body),
            DType::F16 => $crate::ops::param::with_matrices!(@as half::f16, param, $stack, $body),
            DType::U8 => $crate::ops::param::with_matrices!(@as u8, param, $stack, $body),
            _ => $crate::ops::param::with_matrices!(@as f32, param, $stack, $body),
        }
    }};
    (@as $type:ty, $param:ident, $stack:ident, $body:expr) => {{
        let $stack = $crate::ops::param::Matrices::<$type>::of($param)?;
        $body
    }};
}

/// The same for a single matrix, with `$matrix` bound to it as `[out, in]`.
macro_rules! with_matrix {
    ($param:expr, |$matrix:ident| $body:expr) => {
        $crate::ops::param::with_matrices!($param, |stack| {
            let $matrix = stack.get(0);
            $body
        })
    };
}
pub(super) use {with_matrices, with_matrix};

impl Param {
    /// A weight that never changes. On a CPU `[out, in]` matrices keep their type, and are laid out once
    /// for fast matmuls.
    pub fn frozen(spec: ParamSpec, value: Tensor, backend: &Backend) -> Result<Self> {
        let value = value.contiguous()?;
        if let Some(gpu) = &backend.gpu {
            let compute = value.to_dtype(gpu.real)?.to_device(backend.device()?)?;
            let original = (value.dtype() != gpu.real && gpu.real != DType::F32).then_some(value);
            return Ok(Self::new(spec, Inner { original, ..Inner::of(compute) }));
        }
        let panels = backend.fast() && spec.is_out_in();
        let compute = match value.dtype() {
            _ if !panels => value.to_dtype(DType::F32)?,
            DType::BF16 => to_panels::<half::bf16>(&value, &spec)?,
            DType::F16 => to_panels::<half::f16>(&value, &spec)?,
            _ => to_panels::<f32>(&value, &spec)?,
        };
        Ok(Self::new(spec, Inner { panels, ..Inner::of(compute) }))
    }

    /// The same from FP8 matrices, which stay that small on every device.
    pub fn frozen_fp8(spec: ParamSpec, value: Fp8Matrices, backend: &Backend) -> Result<Self> {
        if backend.reference || !spec.is_out_in() {
            return Self::frozen(spec, value.dequantize()?, backend);
        }
        let Fp8Matrices { bytes, scales, block } = value;
        let panels = backend.fast();
        let (bytes, scales) = if panels {
            (to_panels::<u8>(&bytes, &spec)?, to_panels::<f32>(&scales.contiguous()?, &spec)?)
        } else {
            (bytes.to_device(backend.device()?)?, scales.contiguous()?.to_device(backend.device()?)?)
        };
        Ok(Self::new(spec, Inner { panels, scales: Some((scales, block)), ..Inner::of(bytes) }))
    }

    /// A weight that trains. It takes over `value`'s memory when that is f32.
    pub fn trained(spec: ParamSpec, value: Tensor, backend: &Backend) -> Result<Self> {
        let master = value.to_device(backend.device()?)?.to_dtype(DType::F32)?.contiguous()?;
        let compute = if backend.bf16 { master.to_dtype(DType::BF16)? } else { master.clone() };
        Ok(Self::new(spec, Inner { master: Some(master), ..Inner::of(compute) }))
    }

    fn new(spec: ParamSpec, inner: Inner) -> Self {
        Self { spec: spec.into(), inner: inner.into() }
    }

    /// The same weight under the name that another model has for it.
    pub fn renamed(self, spec: ParamSpec) -> Self {
        assert_eq!(spec.shape, self.spec.shape);
        Self { spec: spec.into(), ..self }
    }

    pub fn spec(&self) -> &ParamSpec {
        &self.spec
    }

    pub fn name(&self) -> &str {
        &self.spec.name
    }

    pub fn trains(&self) -> bool {
        self.inner.master.is_some()
    }

    /// The weight as ops see it, in its own shape.
    pub fn value(&self) -> Result<Tensor> {
        let by_rows = |stored: &Tensor| {
            if self.inner.panels { from_panels(stored, &self.spec) } else { Ok(stored.clone()) }
        };
        let value = by_rows(self.stored())?.reshape(self.spec.shape.as_slice())?;
        let Some((scales, block)) = self.scales() else { return Ok(value) };
        Fp8Matrices { bytes: value, scales: by_rows(scales)?, block }.dequantize()?.to_device(scales.device())
    }

    /// The weight before any rounding, on the host.
    pub fn unrounded(&self) -> Result<Tensor> {
        let Inner { master, original, .. } = &*self.inner;
        master.clone().or(original.clone()).map_or_else(|| self.value(), Ok)?.to_device(&Device::Cpu)
    }

    /// The bf16 copy that ops read of a trained weight, if they do not read the master.
    pub(super) fn rounded(&self) -> Option<&Tensor> {
        Some(&self.inner.compute).filter(|compute| compute.dtype() != DType::F32)
    }

    pub fn master(&self) -> Result<&Tensor> {
        match &self.inner.master {
            Some(master) => Ok(master),
            None => bail!("{} is frozen", self.name()),
        }
    }

    /// Replaces a trained weight.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        let master = self.master()?;
        master.slice_set(&value.to_device(master.device())?.to_dtype(DType::F32)?.contiguous()?, 0, 0)?;
        self.publish()
    }

    /// Makes a change of the master visible to ops.
    pub(super) fn publish(&self) -> Result<()> {
        self.rounded().map_or(Ok(()), |copy| copy.slice_set(&self.master()?.to_dtype(copy.dtype())?, 0, 0))
    }

    /// The f32 gradient, which starts as zeros and is added to in place.
    pub fn gradient(&self) -> Result<Tensor> {
        let mut stored = self.inner.gradient.lock().expect("no holder of this lock panics");
        if let Some(gradient) = &*stored {
            return Ok(gradient.clone());
        }
        Ok(stored.insert(self.master()?.zeros_like()?).clone())
    }

    pub(super) fn add_gradient(&self, more: &Tensor) -> Result<()> {
        let gradient = self.gradient()?;
        gradient.slice_set(&(&gradient + more)?, 0, 0)
    }

    /// Gives the gradient's memory back.
    pub fn drop_gradient(&self) {
        *self.inner.gradient.lock().expect("no holder of this lock panics") = None;
    }

    #[cfg(test)]
    pub fn stored_type(&self) -> DType {
        self.stored().dtype()
    }

    pub(super) fn stored(&self) -> &Tensor {
        &self.inner.compute
    }

    pub(super) fn scales(&self) -> Option<(&Tensor, usize)> {
        self.inner.scales.as_ref().map(|(values, block)| (values, *block))
    }

    /// A handle that does not keep the weight in memory.
    pub fn downgrade(&self) -> WeakParam {
        WeakParam { spec: self.spec.clone(), inner: Arc::downgrade(&self.inner) }
    }
}

pub struct WeakParam {
    spec: Arc<ParamSpec>,
    inner: Weak<Inner>,
}

impl WeakParam {
    pub fn upgrade(&self) -> Option<Param> {
        Some(Param { spec: self.spec.clone(), inner: self.inner.upgrade()? })
    }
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

/// The reverse, as one matrix of all the rows.
fn from_panels(panels: &Tensor, spec: &ParamSpec) -> Result<Tensor> {
    panels.transpose(2, 3)?.flatten(1, 2)?.narrow(1, 0, spec.outs_and_ins().0)?.flatten_to(1)
}
