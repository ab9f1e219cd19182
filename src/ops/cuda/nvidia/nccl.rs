//! Sums over several GPUs, queued in the same stream as the kernels.

use std::ffi::c_void;
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::{Device, Error, Result, Tensor};
use cudarc::driver::CudaStream;
use cudarc::nccl::{result, sys};

use super::device::address;

/// It lasts as long as the process.
pub struct Communicator {
    handle: sys::ncclComm_t,
    stream: Arc<CudaStream>,
}

// SAFETY: NCCL asks only that calls on one communicator do not overlap, and only the main thread makes any.
unsafe impl Send for Communicator {}
unsafe impl Sync for Communicator {}

fn failed(result::NcclError(code): result::NcclError) -> Error {
    Error::msg(format!(
        "NCCL answers {code:?}; each rank needs a GPU of its own, and NCCL_DEBUG=WARN says more"
    ))
}

impl Communicator {
    /// One rank makes it, and all join with it.
    pub fn new_id() -> Result<Vec<u8>> {
        Ok(bytemuck::cast_slice(&result::get_uniqueid().map_err(failed)?.internal).into())
    }

    pub fn join(device: &Device, id: &[u8], rank: usize, count: usize) -> Result<Self> {
        let stream = device.as_cuda_device()?.cuda_stream();
        let mut handle = std::ptr::null_mut();
        let id = sys::ncclUniqueId { internal: bytemuck::cast_slice(id).try_into().map_err(Error::wrap)? };
        stream.context().bind_to_thread().w()?;
        // SAFETY: it writes one handle.
        unsafe { result::comm_init_rank(&mut handle, count as i32, id, rank as i32) }.map_err(failed)?;
        Ok(Self { handle, stream })
    }

    /// In place, of f32 tensors.
    pub fn sum(&self, tensors: &[Tensor]) -> Result<()> {
        result::group_start().map_err(failed)?;
        for tensor in tensors {
            let numbers = address(tensor)? as *mut c_void;
            let count = tensor.elem_count();
            let kind = sys::ncclDataType_t::ncclFloat32;
            let sum = sys::ncclRedOp_t::ncclSum;
            // SAFETY: the tensor is contiguous, and is freed only in this stream's order.
            unsafe {
                result::all_reduce(
                    numbers,
                    numbers,
                    count,
                    kind,
                    sum,
                    self.handle,
                    self.stream.cu_stream().cast(),
                )
            }
            .map_err(failed)?;
        }
        result::group_end().map(drop).map_err(failed)
    }
}
