//! Parameters: weights that own their gradients.

use std::sync::{Arc, Mutex, Weak};

use candle_core::{DType, Device, Result, Tensor, bail};

use super::Backend;
use crate::error;
use crate::io::weights::ByteFormat;

/// What a tensor does in its model, which decides its optimizer and its weight decay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// An embedding or an LM head.
    Table,
    /// A hidden matrix, or a stack of them.
    Matrix,
    /// A norm's weight or a bias.
    Vector,
    /// Stored with the weights, but never trained.
    Buffer,
}

/// A parameter's name, shape and role, without its values.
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

    /// `(out_features, in_features)` of a matrix, or of each matrix in a stack.
    pub fn outs_and_ins(&self) -> (usize, usize) {
        let rows = self.shape[self.shape.len() - 2];
        let cols = self.shape[self.shape.len() - 1];
        if self.inputs_first { (cols, rows) } else { (rows, cols) }
    }

    pub fn is_out_in(&self) -> bool {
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
    pub(super) inner: Arc<Inner>,
}

/// Returns a weight as it was loaded, before any rounding or quantization.
pub type Original = Arc<dyn Fn() -> error::Result<Tensor> + Send + Sync>;

/// What is needed to dequantize a tensor's bytes.
pub(super) struct Quantization {
    /// Each row's scales, in the same layout as the bytes.
    pub scales: Tensor,
    /// The number of columns that share one scale.
    pub block: usize,
    pub format: ByteFormat,
}

pub(super) struct Inner {
    /// The weight that ops read.
    pub compute: Tensor,
    /// Whether `compute` holds each matrix transposed and in panels, as `[matrices, ⌈out / 16⌉, in, 16]`.
    pub panels: bool,
    pub quantization: Option<Quantization>,
    /// The f32 weight that the optimizer updates. Unless a GPU reads it rounded, it shares its memory with `compute`.
    master: Option<Tensor>,
    /// Set if a frozen weight lost precision when it was converted into `compute`.
    pub original: Option<Original>,
    gradient: Mutex<Option<Tensor>>,
}

impl Inner {
    pub fn of(compute: Tensor, panels: bool) -> Self {
        Self { compute, panels, quantization: None, master: None, original: None, gradient: Mutex::default() }
    }
}

impl Param {
    /// A weight that trains. It takes over `value`'s memory when that is f32.
    pub fn trained(spec: ParamSpec, value: Tensor, backend: &Backend) -> Result<Self> {
        let master = value.to_device(backend.device()?)?.to_dtype(DType::F32)?.contiguous()?;
        // A CPU's matmuls round the master as they pack it.
        let compute =
            if backend.bf16 && !backend.fast() { master.to_dtype(DType::BF16)? } else { master.clone() };
        Ok(Self::new(spec, Inner { master: Some(master), ..Inner::of(compute, false) }))
    }

    pub(super) fn new(spec: ParamSpec, inner: Inner) -> Self {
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

    /// The weight before any rounding, on the host.
    pub fn unrounded(&self) -> error::Result<Tensor> {
        let value = match &*self.inner {
            Inner { master: Some(master), .. } => master.clone(),
            Inner { original: Some(original), .. } => original()?,
            _ => self.value()?,
        };
        Ok(value.to_device(&Device::Cpu)?)
    }

    /// A frozen weight that was rounded keeps its original in memory. This frees it, and calls `read` when it is needed.
    pub fn rereading(mut self, read: Original) -> Self {
        if let Some(inner) = Arc::get_mut(&mut self.inner).filter(|inner| inner.original.is_some()) {
            inner.original = Some(read);
        }
        self
    }

    /// The bf16 copy of a trained weight, if ops read such a copy and not the master weight.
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

    /// Frees the gradient's memory.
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

    pub(super) fn quantization(&self) -> Option<&Quantization> {
        self.inner.quantization.as_ref()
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
