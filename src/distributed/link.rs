//! How ranks reach each other.

use candle_core::Tensor;

use crate::error::Result;

pub trait Link: Send + Sync {
    /// Every rank's bytes, in their order.
    fn all_gather(&self, own: &[u8]) -> Vec<Vec<u8>>;
    /// Replaces each f32 tensor by its sum over the ranks, the same bits on all of them.
    fn all_reduce(&self, tensors: &[Tensor]) -> Result<()>;
    /// Waits for the others to end too; or with an exit code, ends them all at once.
    fn close(&self, failure: Option<u8>);
}
