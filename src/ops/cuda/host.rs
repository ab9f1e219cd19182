//! A driver for tests: it compiles the real kernels as C++ under `tests/shim`, and runs them on tensors
//! in host memory.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock};

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use half::bf16;
use libloading::Library;

use super::driver::{Argument, Driver, Gemm, Grid, HEADERS, Module, Operand};
use super::gpu::Gpu;
use crate::io::hash;
use crate::ops::cpu::read;

pub fn gpu(allocations: usize) -> Gpu {
    Gpu::with_driver(Box::new(HostDriver { allocations: allocations.into() }))
}

struct HostDriver {
    allocations: AtomicUsize,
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

fn word(tensor: &Tensor) -> Result<Word> {
    let (start, kind) = match tensor.dtype() {
        DType::U8 => (read::<u8>(tensor)?.as_ptr() as u64, 'c'),
        DType::U32 => (read::<u32>(tensor)?.as_ptr() as u64, 'u'),
        DType::BF16 => (read::<bf16>(tensor)?.as_ptr() as u64, 'b'),
        DType::F64 => (read::<f64>(tensor)?.as_ptr() as u64, 'd'),
        _ => (read::<f32>(tensor)?.as_ptr() as u64, 's'),
    };
    Ok(Word(start, (tensor.elem_count() * tensor.dtype().size_in_bytes()) as u64, kind as u64))
}

impl Driver for HostDriver {
    fn device(&self) -> &Device {
        &Device::Cpu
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

    /// By BLAS's definition: element (row, column) of a stored matrix lies at `row + column · leading`.
    fn gemm(&self, &Gemm { ref a, ref b, ref c, sizes: [m, n, k], batch, add }: &Gemm) -> Result<()> {
        assert!(c.dtype() == DType::F32 || c.dtype() == a.memory.dtype(), "cuBLAS has no such matmul");
        let operand = |Operand { memory, transposed, leading }: &Operand, rows: usize, columns: usize| {
            assert!(memory.is_contiguous() && *leading >= if *transposed { columns } else { rows });
            let by_column = memory.to_dtype(DType::F32)?.reshape((batch, (), *leading))?;
            (if *transposed { by_column } else { by_column.t()? }).narrow(1, 0, rows)?.narrow(2, 0, columns)
        };
        let result = operand(a, m, k)?
            .contiguous()?
            .matmul(&operand(b, k, n)?.contiguous()?)?
            .t()?
            .reshape(c.shape())?;
        let total = if add { (result + c.to_dtype(DType::F32)?)? } else { result };
        c.slice_set(&total.to_dtype(c.dtype())?.contiguous()?, 0, 0)
    }

    fn peak_bytes(&self) -> Result<u64> {
        bail!("the host keeps no count")
    }
}
