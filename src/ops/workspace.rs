//! The temporary memory that ops need on a GPU, beside weights and activations. On a CPU it is negligible.

use super::{Backend, ParamSpec, Role, cuda};

impl Backend {
    /// The workspace of a weight's matmul. A quantized weight is dequantized into a copy. In a stack of experts, each
    /// matrix is copied once for each tile of its tokens, at most twice on average, and in training so is its gradient.
    pub fn copy_bytes(&self, spec: &ParamSpec, is_quantized: bool, trains: bool) -> f64 {
        let Some(gpu) = &self.gpu else { return 0.0 };
        let size = gpu.real.size_in_bytes();
        let each = match spec.shape.len() {
            3 if spec.role == Role::Matrix => 2 * (size + if trains { size_of::<f32>() } else { 0 }),
            2 if is_quantized => size,
            _ => 0,
        };
        (each * spec.count()) as f64
    }

    pub fn muon_bytes(&self, specs: &[ParamSpec]) -> f64 {
        self.gpu.as_ref().map_or(0.0, |gpu| cuda::muon_workspace_bytes(specs, gpu.real))
    }
}
