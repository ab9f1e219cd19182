//! The ops on a GPU: launches of the kernels in `kernels/`, and products by cuBLAS.
//!
//! Only the [`Driver`] needs CUDA. In tests another one runs the same kernels on the host, so all the
//! rest is compiled and tested in every build. No op here reads a result back.

mod attention;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code, reason = "this build has no driver"))]
mod driver;
mod experts;
#[cfg(test)]
pub mod host;
mod linear;
mod objective;
mod pointwise;
mod rows;
mod update;

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Result, Shape, Tensor, bail};

#[cfg(feature = "nccl")]
pub use cuda::nccl::Communicator;
use driver::{Argument, Driver, Grid, Module, Product, Source, arguments};
pub use experts::Tiles;

use crate::error::{self, Error};
use crate::store::Store;

#[derive(Debug, Clone, serde::Serialize)]
pub struct DeviceInfo {
    pub ordinal: usize,
    pub name: String,
    /// As in `sm_90`.
    pub architecture: u32,
    pub memory_bytes: u64,
}

fn absent(why: impl std::fmt::Display) -> Error {
    Error::input(format!("there is no GPU to use: {why}"))
        .hint("check `nvidia-smi` and CUDA_VISIBLE_DEVICES; or set `device = \"cpu\"`, or `\"auto\"`")
        .key("train.device")
}

fn not_built() -> Error {
    Error::input("this build of runner has no CUDA support")
        .hint("install it with `cargo install --features cuda`; or set `device = \"cpu\"`, or `\"auto\"`")
        .key("train.device")
}

/// This machine's GPUs, of which there is at least one.
pub fn devices() -> error::Result<Vec<DeviceInfo>> {
    #[cfg(feature = "cuda")]
    return cuda::devices().map_err(absent);
    #[cfg(not(feature = "cuda"))]
    Err(not_built())
}

/// The number of this process among those that share the machine's GPUs.
static SEAT: OnceLock<usize> = OnceLock::new();

/// Makes `cuda` and `auto` mean the GPU of this number, counted round the machine's.
pub fn set_local_rank(seat: usize) {
    _ = SEAT.set(seat);
}

#[derive(Clone)]
pub struct Gpu {
    ordinal: Option<usize>,
    driver: Arc<OnceLock<Box<dyn Driver>>>,
    /// The type of activations and of the weights that products read.
    pub real: DType,
}

impl Gpu {
    pub fn new(ordinal: Option<usize>) -> error::Result<Self> {
        cfg!(feature = "cuda")
            .then(|| Self { ordinal, driver: Arc::default(), real: DType::F32 })
            .ok_or_else(not_built)
    }

    pub fn of(&self, real: DType) -> Self {
        Self { real, ..self.clone() }
    }

    pub fn device_info(&self) -> error::Result<DeviceInfo> {
        let cards = devices()?;
        let ordinal = self.ordinal.unwrap_or(SEAT.get().unwrap_or(&0) % cards.len());
        match cards.get(ordinal) {
            Some(card) if card.architecture >= 80 => Ok(card.clone()),
            Some(DeviceInfo { name, architecture, .. }) => Err(absent(format!(
                "the {name} is sm_{architecture}, and the kernels need sm_80 (Ampere) or later"
            ))),
            None => Err(absent(format!("the last is cuda:{}", cards.len() - 1))),
        }
    }

    /// Describes the card and its software, unless it was open already.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn open(&self, store: &Store) -> error::Result<Option<String>> {
        #[cfg(feature = "cuda")]
        if self.driver.get().is_none() {
            let cuda = cuda::Cuda::open(self.device_info()?, store)?;
            let description = cuda.describe()?;
            _ = self.driver.set(Box::new(cuda));
            return Ok(Some(description));
        }
        Ok(None)
    }

    pub fn driver(&self) -> Result<&dyn Driver> {
        let Some(driver) = self.driver.get() else { bail!("the GPU has not been opened") };
        Ok(&**driver)
    }

    /// Its numbers are undefined until a kernel writes them.
    fn empty(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.driver()?.empty(shape.into(), dtype)
    }

    fn like(&self, tensor: &Tensor) -> Result<Tensor> {
        self.empty(tensor.shape(), tensor.dtype())
    }

    fn zeros(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        Tensor::zeros(shape, dtype, self.driver()?.device())
    }

    pub fn send(&self, tensor: &Tensor) -> Result<Tensor> {
        if tensor.device().is_cpu() { self.driver()?.send(&tensor.contiguous()?) } else { Ok(tensor.clone()) }
    }

    fn list<T: candle_core::WithDType>(&self, items: &[T]) -> Result<Tensor> {
        self.send(&Tensor::new(items, &candle_core::Device::Cpu)?)
    }

    /// Contiguous, and in f32 or bf16.
    pub fn cast(&self, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
        let (tensor, count) = (tensor.contiguous()?, tensor.elem_count());
        if tensor.dtype() == dtype {
            return Ok(tensor);
        }
        let (out, name) =
            (self.empty(tensor.shape(), dtype)?, if dtype == DType::F32 { "widen" } else { "narrow" });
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

    fn launch(&self, source: Source, name: &'static str, grid: Grid, arguments: &[Argument]) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        self.driver()?.launch(Module { source, real: self.real }, name, grid, arguments)
    }

    /// `out (+)= left · right`, for matrices or stacks of them. A factor may be a transposed view.
    pub fn multiply(&self, out: &Tensor, left: &Tensor, right: &Tensor, add: bool) -> Result<()> {
        Product::new(out, left, right, add)?.map_or(Ok(()), |product| self.driver()?.multiply(&product))
    }

    /// A new product in the factors' type.
    pub fn product(&self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let last = left.rank() - 1;
        let out = self.empty([&left.dims()[..last], &right.dims()[last..]].concat(), left.dtype())?;
        self.multiply(&out, left, right, false).map(|()| out)
    }
}
