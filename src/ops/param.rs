//! Parameters: weights that own their gradients.

use std::sync::{Arc, Mutex, Weak};

use candle_core::{DType, Device, Result, Tensor, bail};

use super::Backend;
use super::cpu::matrix::Matrix;
use super::cpu::read;
use super::cpu::simd::{Element, LANES};

/// What a tensor does in its model, which decides its optimizer and its decay.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// An embedding or a head.
    Table,
    /// A hidden matrix, or a stack of them.
    Matrix,
    /// A norm's weight or a bias.
    Vector,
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
    /// Whether `compute` holds the transposed weight in panels, `[⌈out / 16⌉, in, 16]`.
    panels: bool,
    /// The f32 weight that the optimizer updates. In f32 it shares its memory with `compute`.
    master: Option<Tensor>,
    /// The weight as it came, on the host, if a GPU reads it rounded.
    original: Option<Tensor>,
    gradient: Mutex<Option<Tensor>>,
}

impl Inner {
    fn of(compute: Tensor) -> Self {
        Self { compute, panels: false, master: None, original: None, gradient: Mutex::default() }
    }
}

/// Evaluates `$body` with `$data` bound to the weight's numbers, whatever their type.
macro_rules! with_stored {
    ($param:expr, |$data:ident| $body:expr) => {{
        use candle_core::DType;
        let param: &$crate::ops::Param = $param;
        match param.stored().dtype() {
            DType::BF16 => $crate::ops::param::with_stored!(@as half::bf16, param, $data, $body),
            DType::F16 => $crate::ops::param::with_stored!(@as half::f16, param, $data, $body),
            _ => $crate::ops::param::with_stored!(@as f32, param, $data, $body),
        }
    }};
    (@as $type:ty, $param:ident, $data:ident, $body:expr) => {{
        let held = $crate::ops::cpu::read::<$type>($param.stored())?;
        let $data = &*held;
        $body
    }};
}

/// The same, with `$matrix` bound to the `[out, in]` weight, whatever its layout.
macro_rules! with_matrix {
    ($param:expr, |$matrix:ident| $body:expr) => {{
        let owner: &$crate::ops::Param = $param;
        $crate::ops::param::with_stored!(owner, |data| {
            let $matrix = owner.view(data);
            $body
        })
    }};
}
pub(super) use {with_matrix, with_stored};

impl Param {
    /// A weight that never changes. On a CPU an `[out, in]` matrix keeps its type, and is laid out once
    /// for fast matmuls.
    pub fn frozen(spec: ParamSpec, value: Tensor, backend: &Backend) -> Result<Self> {
        let value = value.contiguous()?;
        if let Some(gpu) = &backend.gpu {
            let compute = value.to_dtype(gpu.real)?.to_device(backend.device()?)?;
            let original = (value.dtype() != gpu.real && gpu.real != DType::F32).then_some(value);
            return Ok(Self::new(spec, Inner { original, ..Inner::of(compute) }));
        }
        let panels =
            backend.fast() && spec.role != Role::Vector && spec.shape.len() == 2 && !spec.inputs_first;
        let compute = match value.dtype() {
            _ if !panels => value.to_dtype(DType::F32)?,
            DType::BF16 => to_panels::<half::bf16>(&value)?,
            DType::F16 => to_panels::<half::f16>(&value)?,
            _ => to_panels::<f32>(&value)?,
        };
        Ok(Self::new(spec, Inner { panels, ..Inner::of(compute) }))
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
        let Inner { compute, panels, .. } = &*self.inner;
        if *panels {
            compute.transpose(1, 2)?.flatten_to(1)?.narrow(0, 0, self.spec.shape[0])
        } else {
            Ok(compute.clone())
        }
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

    pub(super) fn stored(&self) -> &Tensor {
        &self.inner.compute
    }

    pub(super) fn view<'a, E: Element>(&self, data: &'a [E]) -> Matrix<'a, E> {
        let rows = self.spec.shape[0];
        let cols = self.spec.shape[1];
        if self.inner.panels { Matrix::panels(data, cols, rows).t() } else { Matrix::new(data, rows, cols) }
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

fn to_panels<E: Element>(weight: &Tensor) -> Result<Tensor> {
    let (rows, cols) = weight.dims2()?;
    let panels = Matrix::new(&read::<E>(weight)?, rows, cols).t().to_panels();
    Tensor::from_vec(panels, (rows.div_ceil(LANES), cols, LANES), weight.device())
}
