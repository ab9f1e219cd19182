//! Compiling a module with NVRTC, for one architecture.

use std::ffi::{CStr, CString};
use std::fs;

use candle_core::{Error, Result, bail};
use cudarc::nvrtc::{result, sys};
use sha2::{Digest, Sha256};

use crate::io::{Store, atomic, hash};
use crate::ops::cuda::driver::{HEADERS, Module, Source};

pub fn version() -> Result<String> {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: it writes two integers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(Error::wrap)?;
    Ok(format!("{major}.{minor}"))
}

/// A cached file is the code's SHA-256, and then the code.
pub fn cached(module: Module, architecture: u32, store: &Store) -> Result<Vec<u8>> {
    let identity = serde_json::json!([module.file(), HEADERS, module.options(), architecture, version()?]);
    let path = store.kernels().join(format!("{}.cubin", &hash::of_json(&identity)[..24]));
    let stored = fs::read(&path).unwrap_or_default();
    if let Some((_, code)) =
        stored.split_at_checked(32).filter(|(hash, code)| Sha256::digest(code)[..] == **hash)
    {
        return Ok(code.into());
    }
    let code = compile(module, architecture)?;
    // Without the cache, the next run only starts later.
    _ = atomic::write(&path, [&Sha256::digest(&code)[..], &code].concat());
    Ok(code)
}

fn compile(module: Module, architecture: u32) -> Result<Vec<u8>> {
    let terminated =
        |(name, text): (&str, &str)| [name, text].map(|text| CString::new(text).expect("it has no zero"));
    let [name, text] = terminated(module.file());
    let headers = HEADERS.map(terminated);
    let [names, texts] = [0, 1].map(|part| headers.each_ref().map(|header| header[part].as_ptr()));
    let suffix =
        if matches!(module.source, Source::Attention(tiling) if tiling.warpgroups) { "a" } else { "" };
    let options = [module.options(), vec![format!("--gpu-architecture=sm_{architecture}{suffix}")]].concat();
    let mut program = std::ptr::null_mut();
    let mut size = 0;
    let count = headers.len() as i32;
    // SAFETY: the strings outlive the program, and the code's buffer has the size that NVRTC gave.
    unsafe {
        sys::nvrtcCreateProgram(
            &mut program,
            text.as_ptr(),
            name.as_ptr(),
            count,
            texts.as_ptr(),
            names.as_ptr(),
        )
        .result()
        .map_err(Error::wrap)?;
        if result::compile_program(program, &options).is_err() {
            let log = result::get_program_log(program).map_err(Error::wrap)?;
            let log = CStr::from_ptr(log.as_ptr()).to_string_lossy();
            bail!("NVRTC {} cannot compile {name:?} for sm_{architecture}: {log}", version()?);
        }
        sys::nvrtcGetCUBINSize(program, &mut size).result().map_err(Error::wrap)?;
        let mut code = vec![0u8; size];
        sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result().map_err(Error::wrap)?;
        result::destroy_program(program).map_err(Error::wrap)?;
        Ok(code)
    }
}

/// NVRTC needs no GPU.
#[cfg(test)]
#[test]
fn every_module_compiles_and_is_then_read_from_the_cache() {
    use candle_core::DType;

    use crate::ops::cuda::driver::Source::*;
    use crate::ops::cuda::driver::Tiling;

    let (store, _folder) = Store::temporary();
    for (real, architecture) in [(DType::BF16, 90), (DType::F32, 80)] {
        for source in [
            Activation,
            Conv,
            DeltaNet { held: 2 },
            Experts,
            LinearAttention { held: 2 },
            Norm,
            Objective,
            Oscillators { held: 2 },
            Sampling,
            Rope,
            Rows,
            Update,
            Attention(Tiling::new(128, real, architecture)),
            Attention(Tiling::new(6, real, architecture)),
            Attention(Tiling::new(512, real, architecture)),
        ] {
            let [first, second] =
                [(); 2].map(|()| cached(Module { source, real }, architecture, &store).unwrap());
            assert!(first.starts_with(b"\x7fELF") && first == second);
        }
    }
}
