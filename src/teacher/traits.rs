//! What a source of a target's hidden states has to give.

use std::sync::Arc;

use crate::data::Batch;
use crate::error::{Error, Result};
use crate::models::{Head, HiddenStates, StatesRequest};

pub type ReadAhead = dyn Fn(&Batch) + Send + Sync;

/// It cannot generate: that is a capability of its own, which the graph checks for.
pub trait Teacher {
    fn head(&self) -> &Head;
    fn hidden_states(&self, batch: &Batch, request: StatesRequest) -> Result<HiddenStates>;
    /// For another thread to call with each batch, a step before that is needed.
    fn read_ahead(&self) -> Option<Arc<ReadAhead>> {
        None
    }
    /// The error for a batch on which those are not finite.
    fn explain_overflow(&self, batch: &Batch) -> Error;
}
