//! A teacher that runs the frozen target on every batch.

use super::traits::Teacher;
use crate::data::Batch;
use crate::error::Result;
use crate::models::{Decoder, Head, HiddenStates, StatesRequest};

pub struct LiveTeacher(pub Decoder);

impl Teacher for LiveTeacher {
    fn head(&self) -> &Head {
        &self.0.head
    }

    fn hidden_states(&self, batch: &Batch, request: StatesRequest) -> Result<HiddenStates> {
        self.0.hidden_states(batch, request)
    }
}
