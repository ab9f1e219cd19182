//! A driver for tests: it compiles the real kernels as C++ under `tests/shim`, and runs them on tensors
//! in host memory.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock};

use candle_core::{DType, Device, Result, Shape, Storage, Tensor, WithDType, bail};
use half::bf16;
use libloading::Library;

use super::driver::{Argument, DeviceMemory, Driver, Gemm, Grid, HEADERS, Module, Operand};
use super::gpu::Gpu;
use super::host_memory;
use crate::io::hash;

/// Of the card that it stands in for.
const MEMORY_BYTES: u64 = 64 << 20;

/// It runs out of memory after so many `allocations`.
pub fn gpu(allocations: usize) -> Gpu {
    gpu_with_architecture(allocations, 90)
}

pub fn gpu_with_architecture(allocations: usize, architecture: u32) -> Gpu {
    host_memory::watch();
    Gpu::with_driver(Box::new(HostDriver { allocations: allocations.into(), architecture }))
}

struct HostDriver {
    allocations: AtomicUsize,
    architecture: u32,
}

/// The bits, the bytes and the kind, as in `shim.h`.
#[repr(C)]
struct Word(u64, u64, u64);

#[repr(C)]
struct Launch(*const Word, [u64; 4]);

fn library(module: Module) -> &'static Library {
    static LOADED: LazyLock<Mutex<HashMap<Module, &'static OnceLock<Library>>>> =
        LazyLock::new(Mutex::default);
    let loaded = *LOADED.lock().unwrap().entry(module).or_insert_with(|| Box::leak(Box::default()));
    loaded.get_or_init(|| {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let (name, text) = module.file();
        let shim = ["shim.h", "threads.h"]
            .map(|name| std::fs::read_to_string(root.join("tests/shim").join(name)).unwrap());
        let identity = hash::of_json(&serde_json::json!([text, HEADERS, shim, module.options()]));
        let path = std::env::current_exe().unwrap().with_file_name(format!("kernels-{}.so", &identity[..16]));
        if !path.exists() {
            let kernels =
                regex::Regex::new(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)").unwrap();
            let exports = String::from_iter(
                kernels.captures_iter(text).map(|found| format!("EXPORT({})\n", &found[1])),
            );
            let folder = tempfile::tempdir_in(path.parent().unwrap()).unwrap();
            let source = folder.path().join("module.cpp");
            let built = folder.path().join("module.so");
            std::fs::write(
                &source,
                format!("#include \"tests/shim/shim.h\"\n#include \"kernels/{name}\"\n{exports}"),
            )
            .unwrap();
            let mut compiler = Command::new(std::env::var_os("CXX").unwrap_or("c++".into()));
            compiler
                .args(["-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-I"])
                .arg(root);
            let status = compiler.args(module.options()).arg(source).arg("-o").arg(&built).status();
            assert!(
                status.expect("the kernels' tests need a C++ compiler").success(),
                "{name} does not compile"
            );
            std::fs::rename(built, &path).unwrap();
        }
        // SAFETY: it was built from this project's sources, and runs nothing when it loads.
        unsafe { Library::new(path) }.unwrap()
    })
}

/// From a view's first number to its last. Its memory counts as the device's from now on.
fn view(tensor: &Tensor) -> Result<Word> {
    fn extent<T: WithDType>(storage: &Storage, kind: char) -> Result<(usize, usize, char)> {
        let Storage::Cpu(storage) = storage else { unreachable!("it has no other device") };
        T::cpu_storage_as_slice(storage).map(|all| (all.as_ptr() as usize, size_of_val(all), kind))
    }
    let (storage, layout) = tensor.storage_and_layout();
    let (start, bytes, kind) = match tensor.dtype() {
        DType::U8 => extent::<u8>(&storage, 'c'),
        DType::U32 => extent::<u32>(&storage, 'u'),
        DType::BF16 => extent::<bf16>(&storage, 'b'),
        DType::F64 => extent::<f64>(&storage, 'd'),
        _ => extent::<f32>(&storage, 's'),
    }?;
    host_memory::hold(start, bytes);
    let last =
        || tensor.dims().iter().zip(tensor.stride()).map(|(size, stride)| (size - 1) * stride).sum::<usize>();
    let count = if tensor.elem_count() == 0 { 0 } else { last() + 1 };
    let size = tensor.dtype().size_in_bytes();
    Ok(Word((start + layout.start_offset() * size) as u64, (count * size) as u64, kind as u64))
}

fn word(tensor: &Tensor) -> Result<Word> {
    if !tensor.is_contiguous() {
        bail!("expected a contiguous tensor, found {tensor:?}");
    }
    view(tensor)
}

/// An operand by BLAS's definition: element (row, column) of a stored matrix lies at `row + column · leading`.
struct Blas<'a> {
    operand: &'a Operand,
    memory: Word,
    /// Of the batch, and of each matrix as the matmul reads it.
    shape: [usize; 3],
}

impl<'a> Blas<'a> {
    fn new(operand: &'a Operand, shape: [usize; 3]) -> Result<Self> {
        assert!(operand.leading >= shape[if operand.transposed { 2 } else { 1 }]);
        Ok(Self { operand, memory: view(&operand.memory)?, shape })
    }

    fn addresses(&self) -> impl Iterator<Item = u64> {
        let &Operand { ref memory, transposed, leading, stride } = self.operand;
        let [down, across] = if transposed { [leading, 1] } else { [1, leading] };
        let size = memory.dtype().size_in_bytes();
        let [batch, rows, columns] = self.shape;
        itertools::iproduct!(0..batch, 0..rows, 0..columns).map(move |(matrix, row, column)| {
            let offset = ((matrix * stride + row * down + column * across) * size) as u64;
            assert!(offset < self.memory.1, "a matmul leaves its tensor");
            self.memory.0 + offset
        })
    }

    fn read(&self) -> Result<Tensor> {
        // SAFETY: each address lies inside the tensor, which has this type.
        let number = |address: u64| unsafe {
            match self.operand.memory.dtype() {
                DType::BF16 => (*(address as *const bf16)).to_f32(),
                _ => *(address as *const f32),
            }
        };
        Tensor::from_vec(self.addresses().map(number).collect(), &self.shape[..], &Device::Cpu)
    }

    fn write(&self, numbers: &Tensor) -> Result<()> {
        for (address, number) in self.addresses().zip(numbers.flatten_all()?.to_vec1::<f32>()?) {
            // SAFETY: as in `read`; and nothing else runs meanwhile, as on a stream.
            unsafe {
                match self.operand.memory.dtype() {
                    DType::BF16 => *(address as *mut bf16) = bf16::from_f32(number),
                    _ => *(address as *mut f32) = number,
                }
            }
        }
        Ok(())
    }
}

impl Driver for HostDriver {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn architecture(&self) -> u32 {
        self.architecture
    }

    /// Filled with what spoils any result that reads it.
    fn empty(&self, shape: Shape, dtype: DType) -> Result<Tensor> {
        if self.allocations.fetch_sub(1, Ordering::Relaxed) == 0 {
            bail!("DriverError(CUDA_ERROR_OUT_OF_MEMORY, \"out of memory\")");
        }
        let spoilt = if dtype.is_float() { f64::NAN } else { 3e9 };
        Tensor::new(vec![spoilt; shape.elem_count()], &Device::Cpu)?.to_dtype(dtype)?.reshape(shape)
    }

    fn send(&self, tensor: &Tensor) -> Result<Tensor> {
        assert!([DType::F32, DType::BF16, DType::U32].contains(&tensor.dtype()));
        tensor.copy()
    }

    fn launch(&self, module: Module, name: &'static str, grid: Grid, arguments: &[Argument]) -> Result<()> {
        let words = arguments.iter().map(|argument| match *argument {
            Argument::Tensor(tensor) => tensor.map_or(Ok(Word(0, 0, '0' as u64)), word),
            Argument::Padded(tensor) => tensor.map_or(Ok(Word(0, 0, '0' as u64)), view),
            Argument::Integer(value) => Ok(Word(value as u64, 0, 'i' as u64)),
            Argument::Float(value) => Ok(Word(value.to_bits().into(), 0, 'f' as u64)),
        });
        let words: Vec<Word> = words.collect::<Result<_>>()?;
        let launch = Launch(
            words.as_ptr(),
            [words.len(), grid.blocks, grid.threads, grid.shared_bytes].map(|size| size as u64),
        );
        // SAFETY: the shim checks the arguments against the kernel's, and each access against the tensors.
        unsafe {
            let run = library(module)
                .get::<unsafe extern "C" fn(&Launch) -> *const c_char>(format!("launch_{name}"));
            let fault = run.unwrap()(&launch);
            if !fault.is_null() {
                bail!("{name} in {module:?} with {grid:?}: {}", CStr::from_ptr(fault).to_string_lossy());
            }
        }
        Ok(())
    }

    fn gemm(&self, &Gemm { ref a, ref b, ref c, sizes: [m, n, k], batch, add }: &Gemm) -> Result<()> {
        assert!([DType::F32, a.memory.dtype()].contains(&c.memory.dtype()), "cuBLAS has no such matmul");
        let product = Blas::new(a, [batch, m, k])?.read()?.matmul(&Blas::new(b, [batch, k, n])?.read()?)?;
        let out = Blas::new(c, [batch, m, n])?;
        out.write(&if add { (product + out.read()?)? } else { product })
    }

    fn memory(&self) -> Result<DeviceMemory> {
        let [live, peak] = host_memory::live_and_peak().map(|bytes| bytes as u64);
        Ok(DeviceMemory {
            total_bytes: MEMORY_BYTES,
            free_bytes: MEMORY_BYTES.saturating_sub(live),
            peak_bytes: peak,
        })
    }
}
