//! The collective operations that a communication backend provides.

use candle_core::Tensor;

use crate::error::Result;

pub trait ProcessGroup: Send + Sync {
    /// Every rank's bytes, in their order.
    fn all_gather(&self, own: &[u8]) -> Vec<Vec<u8>>;
    /// Replaces each f32 tensor by its sum over the ranks, the same bits on all of them.
    fn all_reduce(&self, tensors: &[Tensor]) -> Result<()>;
    /// Waits for the other ranks to finish; or, given an exit code, aborts them all.
    fn close(&self, failure: Option<u8>);
}
