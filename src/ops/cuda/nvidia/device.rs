//! Opening a GPU, and the work that is queued on it.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, DType, Device, Result, Shape, Storage, Tensor, bail};
use cudarc::cublas::{self, sys as blas};
use cudarc::driver::result::{device, mem_pool};
use cudarc::driver::sys::{CUdevice_attribute, CUfunction_attribute, CUmemPool_attribute};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaStream, DevicePtr, DriverError, LaunchConfig, PushKernelArg,
    sys,
};
use cudarc::nvrtc::Ptx;

use super::compile;
use super::staging::Staging;
use crate::error::Error;
use crate::io::Store;
use crate::ops::cuda::driver::{Argument, DeviceInfo, DeviceMemory, Driver, Gemm, Grid, Module, Operand};

/// It creates no context, and so takes no memory from any GPU.
pub fn devices() -> std::result::Result<Vec<DeviceInfo>, String> {
    let describe = |ordinal: i32| {
        let own = device::get(ordinal)?;
        // SAFETY: `own` is the driver's handle.
        let (major, minor, memory) = unsafe {
            (
                device::get_attribute(own, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                device::get_attribute(own, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                device::total_mem(own)?,
            )
        };
        let name = device::get_name(own)?;
        let architecture = (10 * major + minor) as u32;
        Ok(DeviceInfo { ordinal: ordinal as usize, name, architecture, memory_bytes: memory as u64 })
    };
    match CudaContext::device_count()
        .and_then(|count| (0..count).map(describe).collect::<std::result::Result<Vec<_>, _>>())
    {
        Ok(devices) if devices.is_empty() => Err("the driver lists none".into()),
        listed => listed.map_err(|DriverError(code)| format!("the driver answers {code:?}")),
    }
}

#[derive(Default)]
struct Loaded {
    modules: HashMap<Module, Arc<CudaModule>>,
    /// Each with the most shared memory that it may ask for.
    functions: HashMap<(Module, &'static str), (CudaFunction, usize)>,
}

pub struct NvidiaDriver {
    info: DeviceInfo,
    device: Device,
    cuda: CudaDevice,
    stream: Arc<CudaStream>,
    store: Store,
    loaded: Mutex<Loaded>,
    staging: Mutex<Staging>,
}

impl NvidiaDriver {
    pub fn open(info: DeviceInfo, store: &Store) -> crate::error::Result<Self> {
        let device = Device::new_cuda_with_stream(info.ordinal)?;
        // candle's own kernels were compiled with the binary, and not for every GPU.
        Tensor::zeros(1, DType::F32, &device)?.to_dtype(DType::BF16).map_err(|error| {
            Error::input(format!("this build cannot run on the {}: {error}", info.name)).hint(
                "build it again with CUDA_COMPUTE_CAP=80, and a toolkit that is no newer than the driver",
            )
        })?;
        let cuda = device.as_cuda_device()?.clone();
        let stream = cuda.cuda_stream();
        let mut everything = u64::MAX;
        // SAFETY: all work goes through one stream, which orders it; the handles are alive; the attribute is a u64.
        unsafe {
            cuda.disable_event_tracking();
            // Otherwise each step's end would give the freed memory back to the system.
            let keep = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            if stream.context().has_async_alloc() {
                mem_pool::set_attribute(pool(&stream)?, keep, (&raw mut everything).cast()).w()?;
            }
            let sums_in_f32 = blas::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            blas::cublasSetMathMode(*cuda.cublas_handle().handle(), sums_in_f32).result().w()?;
        }
        let staging = Mutex::new(Staging::new(&stream).w()?);
        Ok(Self { info, device, cuda, stream, store: store.clone(), loaded: Mutex::default(), staging })
    }

    pub fn describe(&self) -> Result<String> {
        let mut driver = 0;
        // SAFETY: it writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut driver) }.result().w()?;
        Ok(format!("{}, driver {driver}, NVRTC {}", self.info.name, compile::version()?))
    }

    fn function(&self, module: Module, name: &'static str, shared_bytes: usize) -> Result<CudaFunction> {
        let Loaded { modules, functions } = &mut *self.loaded.lock().expect("no holder of this lock panics");
        if let Some((function, _)) = functions.get(&(module, name)).filter(|(_, most)| *most >= shared_bytes)
        {
            return Ok(function.clone());
        }
        let loaded = match modules.get(&module) {
            Some(loaded) => loaded.clone(),
            None => {
                let binary = compile::cached(module, self.info.architecture, &self.store)?;
                self.stream.context().load_module(Ptx::from_binary(binary)).w()?
            }
        };
        let function = loaded.load_function(name).w()?;
        let most = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        function.set_attribute(most, shared_bytes as i32).w()?;
        modules.insert(module, loaded);
        functions.insert((module, name), (function.clone(), shared_bytes));
        Ok(function)
    }
}

fn pool(stream: &CudaStream) -> Result<sys::CUmemoryPool> {
    // SAFETY: the handle is the context's.
    unsafe { device::get_mem_pool(stream.context().cu_device()) }.w()
}

/// Of a contiguous tensor's first number. Memory is freed in the stream's order, so the address serves
/// for all work that is queued while the tensor lives.
pub(super) fn address(tensor: &Tensor) -> Result<u64> {
    if !tensor.is_contiguous() {
        bail!("expected a contiguous tensor, found {tensor:?}");
    }
    view_address(tensor)
}

/// The same, for whoever is told the strides.
fn view_address(tensor: &Tensor) -> Result<u64> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("expected a tensor on the GPU, found {tensor:?}") };
    let start = match &storage.slice {
        CudaStorageSlice::U8(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::U32(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::BF16(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::F32(slice) => slice.device_ptr(slice.stream()).0,
        CudaStorageSlice::F64(slice) => slice.device_ptr(slice.stream()).0,
        _ => bail!("no kernel takes {tensor:?}"),
    };
    Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

impl Driver for NvidiaDriver {
    fn device(&self) -> &Device {
        &self.device
    }

    fn architecture(&self) -> u32 {
        self.info.architecture
    }

    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        // SAFETY: the memory is on the device, and every caller has a kernel or a copy fill it.
        let memory = unsafe { Tensor::empty(shape.elem_count().max(1), dtype, &self.device) }?;
        memory.narrow(0, 0, shape.elem_count())?.reshape(shape)
    }

    fn send(&self, tensor: &Tensor) -> Result<Tensor> {
        let out = self.empty(tensor.shape().clone(), tensor.dtype())?;
        let mut staging = self.staging.lock().expect("no holder of this lock panics");
        match tensor.dtype() {
            DType::U32 => {
                staging.copy(address(&out)?, bytemuck::cast_slice(&crate::ops::cpu::read::<u32>(tensor)?))
            }
            DType::BF16 => staging
                .copy(address(&out)?, bytemuck::cast_slice(&crate::ops::cpu::read::<half::bf16>(tensor)?)),
            _ => staging.copy(address(&out)?, bytemuck::cast_slice(&crate::ops::cpu::read::<f32>(tensor)?)),
        }
        .w()?;
        Ok(out)
    }

    fn launch(&self, module: Module, name: &'static str, grid: Grid, arguments: &[Argument]) -> Result<()> {
        // The driver reads as many of each word's low bytes as the parameter has.
        let words = arguments.iter().map(|argument| match *argument {
            Argument::Tensor(tensor) => tensor.map_or(Ok(0), address),
            Argument::Padded(tensor) => tensor.map_or(Ok(0), view_address),
            Argument::Integer(value) => Ok(value as u64),
            Argument::Float(value) => Ok(value.to_bits().into()),
        });
        let words = words.collect::<Result<Vec<u64>>>()?;
        let function = self.function(module, name, grid.shared_bytes)?;
        let mut launch = self.stream.launch_builder(&function);
        words.iter().for_each(|word| _ = launch.arg(word));
        let config = LaunchConfig {
            grid_dim: (grid.blocks.try_into()?, 1, 1),
            block_dim: (grid.threads as u32, 1, 1),
            shared_mem_bytes: grid.shared_bytes as u32,
        };
        // SAFETY: ops check their shapes, and the tests check each launch's arguments and accesses on the host.
        unsafe { launch.launch(config) }.w().map(drop).map_err(|error| error.context(name))
    }

    fn gemm(&self, Gemm { a, b, c, sizes, batch, add }: &Gemm) -> Result<()> {
        let kind = |tensor: &Tensor| match tensor.dtype() {
            DType::BF16 => blas::cudaDataType::CUDA_R_16BF,
            _ => blas::cudaDataType::CUDA_R_32F,
        };
        let operation = |operand: &Operand| match operand.transposed {
            true => blas::cublasOperation_t::CUBLAS_OP_T,
            false => blas::cublasOperation_t::CUBLAS_OP_N,
        };
        let [m, n, k] = *sizes;
        let one = 1f32;
        let kept = f32::from(*add);
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: `Gemm::new` checked the shapes and the layouts.
        unsafe {
            cublas::result::gemm_strided_batched_ex(
                *self.cuda.cublas_handle().handle(),
                operation(a),
                operation(b),
                m.try_into()?,
                n.try_into()?,
                k.try_into()?,
                (&raw const one).cast(),
                view_address(&a.memory)? as *const c_void,
                kind(&a.memory),
                a.leading.try_into()?,
                a.stride.try_into()?,
                view_address(&b.memory)? as *const c_void,
                kind(&b.memory),
                b.leading.try_into()?,
                b.stride.try_into()?,
                (&raw const kept).cast(),
                view_address(&c.memory)? as *mut c_void,
                kind(&c.memory),
                c.leading.try_into()?,
                c.stride.try_into()?,
                (*batch).try_into()?,
                blas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }

    fn memory(&self) -> Result<DeviceMemory> {
        let of_pool = |attribute| {
            let mut bytes = 0u64;
            if self.stream.context().has_async_alloc() {
                // SAFETY: each of these attributes is a u64.
                unsafe { mem_pool::get_attribute(pool(&self.stream)?, attribute, (&raw mut bytes).cast()) }
                    .w()?;
            }
            Result::Ok(bytes)
        };
        self.stream.synchronize().w()?;
        let (free, total) = cudarc::driver::result::mem_get_info().w()?;
        let held = of_pool(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        let used = of_pool(CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        Ok(DeviceMemory {
            total_bytes: total as u64,
            free_bytes: free as u64 + held.saturating_sub(used),
            peak_bytes: of_pool(CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
        })
    }
}
