//! What a source of a target's hidden states has to give.

use crate::data::Batch;
use crate::error::{Error, Result};
use crate::models::{Head, HiddenStates, StatesRequest};

/// It cannot generate: that is a capability of its own, which the graph checks for.
pub trait Teacher {
    fn head(&self) -> &Head;
    fn hidden_states(&self, batch: &Batch, request: StatesRequest) -> Result<HiddenStates>;
    /// The error for a batch on which those are not finite.
    fn explain_overflow(&self, batch: &Batch) -> Error;
}
