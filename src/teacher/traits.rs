//! The interface to a target's hidden states, live or stored.

use std::sync::Arc;

use crate::data::Batch;
use crate::error::{Error, Result};
use crate::models::{Head, HiddenStates, StatesRequest};

pub type ReadAhead = dyn Fn(&Batch) + Send + Sync;

/// A teacher cannot generate. That takes an `Engine`, which the graph checks for separately.
pub trait Teacher {
    fn head(&self) -> &Head;
    fn hidden_states(&self, batch: &Batch, request: StatesRequest) -> Result<HiddenStates>;
    /// A prefetch function, which another thread calls with each batch one step ahead.
    fn read_ahead(&self) -> Option<Arc<ReadAhead>> {
        None
    }
    /// The error for a batch whose hidden states are not finite.
    fn explain_overflow(&self, batch: &Batch) -> Error;
}
