//! A handle to one GPU: its memory, its launches and its matmuls.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, OnceLock};

use candle_core::{DType, Result, Shape, Tensor, bail};

use super::devices::{not_built, select};
use super::driver::{Argument, DeviceInfo, Driver, Gemm, Grid, Module, Op, PACK, Source, arguments};
use super::traffic::{Meter, Traffic};
use crate::error;
use crate::io::Store;

/// Enough for the masks and cache rows of two kinds of layer.
const KEPT_LISTS: usize = 8;

/// Fails if an op disagrees with its reference on this GPU.
type Check = dyn Fn(&Gpu, Op) -> Result<()> + Send + Sync;

/// A list, and its copy on the device.
type SentList = (Vec<u32>, Tensor);

#[derive(Default)]
struct Checks {
    check: OnceLock<Box<Check>>,
    passed: Mutex<HashSet<(Op, DType)>>,
}

#[derive(Clone)]
pub struct Gpu {
    ordinal: Option<usize>,
    driver: Arc<OnceLock<Box<dyn Driver>>>,
    checks: Arc<Checks>,
    /// The cache of [`Self::repeated_list`], newest first.
    lists: Arc<Mutex<VecDeque<SentList>>>,
    pub meter: Meter,
    /// The type of activations and of the weights that matmuls read.
    pub real: DType,
}

impl Gpu {
    pub fn new(ordinal: Option<usize>) -> error::Result<Self> {
        cfg!(feature = "cuda").then(|| Self::unchecked(ordinal, Arc::default())).ok_or_else(not_built)
    }

    fn unchecked(ordinal: Option<usize>, driver: Arc<OnceLock<Box<dyn Driver>>>) -> Self {
        Self {
            ordinal,
            driver,
            checks: Arc::default(),
            lists: Arc::default(),
            meter: Meter::default(),
            real: DType::F32,
        }
    }

    #[cfg(test)]
    pub(super) fn with_driver(driver: Box<dyn Driver>) -> Self {
        Self::unchecked(None, Arc::new(driver.into()))
    }

    /// From now on, each op must pass `check` before its first use in each precision. An op that a run does not use is
    /// never launched, so it cannot stop that run.
    pub fn check_ops_with(&self, check: Box<Check>) {
        _ = self.checks.check.set(check);
    }

    pub(super) fn require(&self, op: Op) -> Result<()> {
        let Some(check) = self.checks.check.get() else { return Ok(()) };
        let mut passed = self.checks.passed.lock().expect("no holder of this lock panics");
        if !passed.contains(&(op, self.real)) {
            check(&Self::unchecked(self.ordinal, self.driver.clone()).of(self.real), op)?;
            passed.insert((op, self.real));
        }
        Ok(())
    }

    pub fn of(&self, real: DType) -> Self {
        Self { real, ..self.clone() }
    }

    pub fn device_info(&self) -> error::Result<DeviceInfo> {
        select(self.ordinal)
    }

    /// Describes the GPU and its software, unless it was open already.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn open(&self, store: &Store) -> error::Result<Option<String>> {
        #[cfg(feature = "cuda")]
        if self.driver.get().is_none() {
            let driver = super::nvidia::NvidiaDriver::open(self.device_info()?, store)?;
            let description = driver.describe()?;
            _ = self.driver.set(Box::new(driver));
            return Ok(Some(description));
        }
        Ok(None)
    }

    pub fn driver(&self) -> Result<&dyn Driver> {
        let Some(driver) = self.driver.get() else { bail!("the GPU has not been opened") };
        Ok(&**driver)
    }

    /// Its numbers are undefined until a kernel writes them.
    pub(super) fn empty(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.driver()?.empty(shape.into(), dtype)
    }

    /// A matrix whose rows are padded to whole packs. cuBLAS's fast kernels need that, and vocabularies are of any size.
    pub(super) fn padded(&self, rows: usize, width: usize, dtype: DType) -> Result<Tensor> {
        self.empty((rows, width.next_multiple_of(PACK)), dtype)?.narrow(1, 0, width)
    }

    pub(super) fn like(&self, tensor: &Tensor) -> Result<Tensor> {
        self.empty(tensor.shape(), tensor.dtype())
    }

    pub(super) fn zeros(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.meter.launch();
        Tensor::zeros(shape, dtype, self.driver()?.device())
    }

    pub fn send(&self, tensor: &Tensor) -> Result<Tensor> {
        if !tensor.device().is_cpu() {
            return Ok(tensor.clone());
        }
        self.meter.send(tensor);
        self.driver()?.send(&tensor.contiguous()?)
    }

    pub fn list<T: candle_core::WithDType>(&self, items: &[T]) -> Result<Tensor> {
        self.send(&Tensor::new(items, &candle_core::Device::Cpu)?)
    }

    /// For a list that every layer asks for, such as an attention mask. It is sent once, and kernels must only read it.
    pub(super) fn repeated_list(&self, items: &[u32]) -> Result<Tensor> {
        let mut lists = self.lists.lock().expect("no holder of this lock panics");
        if let Some((_, sent)) = lists.iter().find(|(known, _)| known == items) {
            return Ok(sent.clone());
        }
        lists.truncate(KEPT_LISTS - 1);
        let sent = self.list(items)?;
        lists.push_front((items.into(), sent.clone()));
        Ok(sent)
    }

    /// The counts since they were last taken. It forgets the repeated lists, so that counts do not depend on earlier work.
    pub fn take_traffic(&self) -> Traffic {
        self.lists.lock().expect("no holder of this lock panics").clear();
        self.meter.take()
    }

    /// Contiguous, and in f32 or bf16.
    pub fn cast(&self, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
        let tensor = tensor.contiguous()?;
        let count = tensor.elem_count();
        if tensor.dtype() == dtype {
            return Ok(tensor);
        }
        let out = self.empty(tensor.shape(), dtype)?;
        let name = if dtype == DType::F32 { "widen" } else { "narrow" };
        self.of(DType::BF16).launch(
            Source::Rows,
            name,
            Grid::packs(1, count),
            arguments![&tensor, &out, count],
        )?;
        Ok(out)
    }

    pub fn operand(&self, tensor: &Tensor) -> Result<Tensor> {
        self.cast(tensor, self.real)
    }

    pub(super) fn launch(
        &self,
        source: Source,
        name: &'static str,
        grid: Grid,
        arguments: &[Argument],
    ) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        self.require(source.op())?;
        self.meter.launch();
        self.driver()?.launch(Module { source, real: self.real }, name, grid, arguments)
    }

    pub fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let a = a.contiguous()?;
        let b = self.cast(b, a.dtype())?;
        let out = self.like(&a)?;
        self.add_rows(&out, [Some(&a), Some(&b)], None, None).map(|()| out)
    }

    pub(super) fn add_rows(
        &self,
        out: &Tensor,
        [a, b]: [Option<&Tensor>; 2],
        bias: Option<&Tensor>,
        owners: Option<&Tensor>,
    ) -> Result<()> {
        let (rows, width) = if bias.is_some() { out.dims2()? } else { (1, out.elem_count()) };
        let arguments = arguments![a, b, bias, owners, out, rows, width];
        self.of(out.dtype()).launch(Source::Rows, "add_rows", Grid::packs(rows, width), arguments)
    }

    /// `out (+)= left · right`, for matrices or stacks of them. An operand may be a transposed view, and any of the three padded.
    pub fn matmul_into(&self, out: &Tensor, left: &Tensor, right: &Tensor, add: bool) -> Result<()> {
        let Some(gemm) = Gemm::new(out, left, right, add)? else { return Ok(()) };
        self.require(Op::Linear)?;
        self.meter.launch();
        self.driver()?.gemm(&gemm)
    }

    /// `left · right` as a new tensor, in the operands' type.
    pub fn matmul(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let last = left.rank() - 1;
        let out = self.empty([&left.dims()[..last], &right.dims()[last..]].concat(), left.dtype())?;
        self.matmul_into(&out, left, right, false).map(|()| out)
    }
}
