//! Where and how ops compute.

use candle_core::{DType, Device, Result, Shape, Tensor, WithDType};

use super::cpu::gemm::Gemm;
use super::cuda::{DeviceInfo, DeviceMemory, Gpu, Traffic};
use crate::error::{self, Error};
use crate::io::Store;

#[derive(Clone)]
pub struct Backend {
    /// Its kernels do the work, if there is one.
    pub(super) gpu: Option<Gpu>,
    /// Matmuls multiply bf16 numbers. A GPU also stores activations and their gradients so; a CPU keeps those in f32.
    pub bf16: bool,
    /// Results stay f32 in every precision.
    pub(super) exact: bool,
    /// Use the reference forms even where a fast path exists.
    pub(super) reference: bool,
}

impl Backend {
    pub const CPU: Self = Self { gpu: None, bf16: false, exact: false, reference: false };
    pub const REFERENCE: Self = Self { gpu: None, bf16: false, exact: false, reference: true };

    /// From `auto`, `cpu`, `cuda` or `cuda:N`. Unless `bf16` is given, a GPU uses it. Nothing is taken
    /// from a GPU before [`Self::open`].
    pub fn choose(device: &str, bf16: Option<bool>) -> error::Result<Self> {
        let ordinal = device.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
        let gpu = match device {
            "cpu" => None,
            "auto" => Gpu::new(None).ok().filter(|gpu| gpu.device_info().is_ok()),
            _ if device == "cuda" || ordinal.is_some() => Some(Gpu::new(ordinal)?),
            #[cfg(test)]
            _ if device.starts_with("host") => {
                let allocations = device.strip_prefix("host:").and_then(|count| count.parse().ok());
                Self::on_host(allocations.unwrap_or(usize::MAX)).gpu
            }
            _ => {
                return Err(Error::input(format!("`{device}` is not a device"))
                    .hint("choose from `auto`, `cpu`, `cuda`, `cuda:N`"));
            }
        };
        let bf16 = bf16.unwrap_or(gpu.is_some());
        Ok(Self { gpu, ..Self::CPU }.in_precision(bf16))
    }

    /// The GPU's kernels, run on the host, with memory for so many allocations.
    #[cfg(test)]
    pub fn on_host(allocations: usize) -> Self {
        Self { gpu: Some(super::cuda::host::gpu(allocations)), ..Self::CPU }
    }

    pub fn in_precision(&self, bf16: bool) -> Self {
        let real = if bf16 { DType::BF16 } else { DType::F32 };
        Self { gpu: self.gpu.as_ref().map(|gpu| gpu.of(real)), bf16, ..self.clone() }
    }

    /// [`Self::open`] without the check of the kernels. It describes the GPU, if this call opened it.
    pub fn open_unchecked(&self, store: &Store) -> error::Result<Option<String>> {
        self.gpu.as_ref().map_or(Ok(None), |gpu| gpu.open(store))
    }

    pub(super) fn fast(&self) -> bool {
        self.gpu.is_none() && !self.reference
    }

    /// How the CPU multiplies matrices.
    pub(super) fn gemm(&self) -> Gemm {
        Gemm::new(self.bf16)
    }

    pub fn is_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// The GPU that it will use. It fails if the machine lacks that one.
    pub fn device_info(&self) -> error::Result<Option<DeviceInfo>> {
        self.gpu.as_ref().map(Gpu::device_info).transpose()
    }

    /// Of its GPU, once that is open.
    pub fn device_memory(&self) -> Option<DeviceMemory> {
        self.gpu.as_ref()?.driver().and_then(|driver| driver.memory()).ok()
    }

    /// What has passed between the host and its GPU since this was last asked.
    pub fn take_traffic(&self) -> Option<Traffic> {
        self.gpu.as_ref().map(Gpu::take_traffic)
    }

    pub fn device(&self) -> Result<&Device> {
        self.gpu.as_ref().map_or(Ok(&Device::Cpu), |gpu| Ok(gpu.driver()?.device()))
    }

    pub fn device_kind(&self) -> &'static str {
        if self.is_gpu() { "cuda" } else { "cpu" }
    }

    /// Names the device's kind and the precision, which a computed result's last bits depend on.
    pub fn arithmetic(&self) -> String {
        format!("{}, {}", self.device_kind(), if self.bf16 { "bf16" } else { "f32" })
    }

    /// The same, without rounding results: for logits and statistics.
    pub fn exact(&self) -> Self {
        Self { exact: true, ..self.clone() }
    }

    /// The type that activations are stored in.
    pub fn dtype(&self) -> DType {
        self.gpu.as_ref().filter(|_| !self.exact).map_or(DType::F32, |gpu| gpu.real)
    }

    /// The memory of an int8 weight, with its share of its block's scale.
    pub fn int8_bytes(&self) -> f64 {
        1.0 + if self.is_gpu() { 4.0 } else { 2.0 } / super::cpu::int8::BLOCK as f64
    }

    /// An activation, or a cache of them.
    pub fn zeros(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        Tensor::zeros(shape, self.dtype(), self.device()?)
    }

    /// Puts a host tensor on the device, without waiting for the work that is queued there.
    pub fn send(&self, tensor: Tensor) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu { gpu.send(&tensor) } else { Ok(tensor) }
    }

    /// The same for f32 values, which are then stored in the activations' type.
    pub fn send_activation(&self, tensor: Tensor) -> Result<Tensor> {
        if let Some(gpu) = &self.gpu { gpu.cast(&gpu.send(&tensor)?, self.dtype()) } else { Ok(tensor) }
    }

    /// A tensor's numbers, on the host. It waits for all the work that is queued on the device.
    pub fn read<T: WithDType>(&self, tensor: &Tensor) -> Result<Vec<T>> {
        if let Some(gpu) = &self.gpu {
            gpu.meter.read(tensor);
        }
        tensor.flatten_all()?.to_vec1()
    }

    pub fn widen(&self, tensor: &Tensor) -> Result<Tensor> {
        self.gpu.as_ref().map_or_else(|| tensor.to_dtype(DType::F32), |gpu| gpu.cast(tensor, DType::F32))
    }

    /// Makes a result an activation.
    pub(super) fn round(&self, tensor: Tensor) -> Result<Tensor> {
        match &self.gpu {
            _ if self.exact => Ok(tensor),
            Some(gpu) => gpu.operand(&tensor),
            None if self.bf16 && self.reference => tensor.to_dtype(DType::BF16)?.to_dtype(DType::F32),
            None => Ok(tensor),
        }
    }
}
