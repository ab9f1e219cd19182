//! The machine's GPUs, and which of them this process uses.

use std::sync::OnceLock;

use super::driver::DeviceInfo;
use crate::error::{self, Error};

fn absent(why: impl std::fmt::Display) -> Error {
    Error::input(format!("there is no GPU to use: {why}"))
        .hint("check `nvidia-smi` and CUDA_VISIBLE_DEVICES; or set `device = \"cpu\"`, or `\"auto\"`")
        .key("train.device")
}

pub(super) fn not_built() -> Error {
    Error::input("this build of runner has no CUDA support")
        .hint("install it with `cargo install --features cuda`; or set `device = \"cpu\"`, or `\"auto\"`")
        .key("train.device")
}

/// This machine's GPUs, of which there is at least one.
pub fn devices() -> error::Result<Vec<DeviceInfo>> {
    #[cfg(feature = "cuda")]
    return super::nvidia::devices().map_err(absent);
    #[cfg(not(feature = "cuda"))]
    Err(not_built())
}

/// The index of this process among those that share the machine's GPUs.
static LOCAL_RANK: OnceLock<usize> = OnceLock::new();

/// Makes `cuda` and `auto` mean the GPU `local_rank` modulo the number of GPUs.
pub fn set_local_rank(local_rank: usize) {
    _ = LOCAL_RANK.set(local_rank);
}

/// The GPU at `ordinal`, or else the local rank's. It fails unless the kernels can run on it.
pub(super) fn select(ordinal: Option<usize>) -> error::Result<DeviceInfo> {
    let devices = devices()?;
    let ordinal = ordinal.unwrap_or(LOCAL_RANK.get().unwrap_or(&0) % devices.len());
    match devices.get(ordinal) {
        Some(info) if info.architecture >= 80 => Ok(info.clone()),
        Some(DeviceInfo { name, architecture, .. }) => Err(absent(format!(
            "the {name} is sm_{architecture}, and the kernels need sm_80 (Ampere) or later"
        ))),
        None => Err(absent(format!("the last is cuda:{}", devices.len() - 1))),
    }
}
