//! Copies to the device through pinned memory. From ordinary memory, a large copy would wait for the stream.

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream, DriverError, PinnedHostSlice, result};

const BUFFER_BYTES: usize = 32 << 20;

/// Two buffers that fill in turn. Each event follows the last copy out of its buffer.
pub struct Staging {
    stream: Arc<CudaStream>,
    buffers: [(PinnedHostSlice<u8>, CudaEvent); 2],
    /// Of the first buffer.
    used: usize,
}

impl Staging {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self, DriverError> {
        let context = stream.context();
        let buffer = || -> Result<(PinnedHostSlice<u8>, CudaEvent), DriverError> {
            // SAFETY: the memory is zeroed before any slice of it is made.
            let mut memory = unsafe { context.alloc_pinned::<u8>(BUFFER_BYTES) }?;
            let start = memory.as_mut_ptr()?;
            // SAFETY: the allocation has this size.
            unsafe { start.write_bytes(0, BUFFER_BYTES) };
            Ok((memory, context.new_event(None)?))
        };
        Ok(Self { stream: stream.clone(), buffers: [buffer()?, buffer()?], used: 0 })
    }

    /// `to` has room for `bytes`.
    pub fn copy(&mut self, to: u64, bytes: &[u8]) -> Result<(), DriverError> {
        self.stream.context().bind_to_thread()?;
        for (to, piece) in (to..).step_by(BUFFER_BYTES).zip(bytes.chunks(BUFFER_BYTES)) {
            if self.used + piece.len() > BUFFER_BYTES {
                self.buffers[0].1.record(&self.stream)?;
                self.buffers.swap(0, 1);
                self.buffers[0].1.synchronize()?;
                self.used = 0;
            }
            let staged = &mut self.buffers[0].0.as_mut_slice()?[self.used..][..piece.len()];
            staged.copy_from_slice(piece);
            // SAFETY: these bytes stay as they are until the event after this copy has passed.
            unsafe { result::memcpy_htod_async(to, staged, self.stream.cu_stream()) }?;
            self.used += piece.len().next_multiple_of(256);
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // A stream that has failed copies nothing more.
        _ = self.stream.synchronize();
    }
}
