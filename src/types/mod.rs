//! What the parts hand to each other.

mod batch;
mod key;

use std::collections::BTreeMap;

pub use batch::{Batch, Overrides, Rows, Sample};
pub use key::Key;

/// Figures by their dotted names.
pub type Metrics = BTreeMap<String, f64>;

/// What flows from one part to another. The target is loaded only where something needs it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Flow {
    Tokenizer,
    /// A model's way of taking audio embeddings in its prompts.
    AudioInput,
    Prompts,
    Transcripts,
    Samples,
    HeldOutSamples,
    KeptLayers,
    /// The target's final states at the predicted positions, and its head.
    TargetStates,
    TargetDecoding,
    Predictions,
    Gradients,
}
