//! A teacher that runs the frozen target on every batch.

use super::traits::Teacher;
use crate::data::Batch;
use crate::error::{Error, Result};
use crate::models::{CausalLm, Decoder, Head, HiddenStates, StatesRequest};

pub struct LiveTeacher(pub Decoder);

impl Teacher for LiveTeacher {
    fn head(&self) -> &Head {
        &self.0.head
    }

    fn hidden_states(&self, batch: &Batch, request: StatesRequest) -> Result<HiddenStates> {
        self.0.hidden_states(batch, request)
    }

    fn explain_overflow(&self, batch: &Batch) -> Error {
        self.0.explain_overflow(batch).within("the target")
    }
}
