//! What the parts hand to each other.

mod batch;
mod key;

use std::collections::BTreeMap;

pub use batch::{Batch, Rows, Sample};
pub use key::Key;

/// Figures by their dotted names.
pub type Metrics = BTreeMap<String, f64>;

/// What a part needs from the target, which is loaded only where something needs it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Its final states at the predicted positions, and its head.
    TargetStates,
    /// Decoding with it.
    TargetDecoding,
}
