//! The trait that each optimizer implements.

use candle_core::Tensor;

use crate::error::Result;
use crate::ops::{Backend, Clipping, Param, ParamSpec, Role};

/// What one update shares among its tensors.
pub struct Update<'a> {
    pub backend: &'a Backend,
    /// The schedule's multiplier of every learning rate.
    pub lr_multiplier: f64,
    /// Which update this is, from 1.
    pub count: u64,
    /// Only a fused optimizer reads it.
    pub clipping: &'a Clipping,
}

/// A weight, and the optimizer's state for it in the order of [`Optimizer::state`].
pub type ParamState<'a> = (&'a Param, &'a [Tensor]);

pub trait Optimizer {
    fn lr(&self) -> f64;

    /// The globs that choose its tensors, if the recipe gives any.
    fn patterns(&self) -> Option<&[String]>;

    /// The only kind of tensor that it can update, if it is limited to one.
    fn only(&self) -> Option<Role> {
        None
    }

    /// The name and shape of each f32 tensor that it keeps for a weight. They start as zeros, are
    /// changed in place, and are saved and restored with every checkpoint.
    fn state(&self, _spec: &ParamSpec) -> Vec<(&'static str, Vec<usize>)> {
        Vec::new()
    }

    /// Updates the weights and their state. Each gradient has been summed over the ranks and clipped, and
    /// is set to zero afterwards.
    fn step(&self, update: &Update, params: &[ParamState]) -> Result<()>;

    /// Whether its kernels clip and zero the gradients themselves, which saves two passes over them.
    fn is_fused(&self) -> bool {
        false
    }

    /// Raise it when the same settings give other results.
    fn revision(&self) -> u32 {
        1
    }

    /// The floats of state that it keeps for a weight.
    fn state_size(&self, spec: &ParamSpec) -> usize {
        self.state(spec).iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }

    /// The memory that an update of these weights takes beside their state.
    fn workspace_bytes(&self, _backend: &Backend, _specs: &[ParamSpec]) -> f64 {
        0.0
    }

    /// The time of one weight's update, as the FLOPs of a matmul that takes as long.
    fn flops(&self, spec: &ParamSpec) -> f64 {
        // It is memory-bound: it reads the weight, the gradient twice, and the state.
        30.0 * (3 * spec.count() + self.state_size(spec)) as f64
    }
}
