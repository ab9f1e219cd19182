//! A teacher that runs the frozen target on every batch.

use candle_core::{DType, Tensor};

use super::traits::Teacher;
use crate::data::Batch;
use crate::error::{Error, Result};
use crate::models::{CausalLm, Decoder, Head, HiddenStates, StatesRequest};

pub struct LiveTeacher {
    pub target: Decoder,
    /// Whether its states are rounded to bf16, as stored ones would be.
    pub rounds: bool,
}

impl Teacher for LiveTeacher {
    fn head(&self) -> &Head {
        &self.target.head
    }

    fn hidden_states(&self, batch: &Batch, request: StatesRequest) -> Result<HiddenStates> {
        let HiddenStates { last, features } = self.target.hidden_states(batch, request)?;
        let round = |states: Tensor| match self.rounds {
            true => states.to_dtype(DType::BF16)?.to_dtype(states.dtype()),
            false => Ok(states),
        };
        Ok(HiddenStates { last: last.map(round).transpose()?, features: features.map(round).transpose()? })
    }

    fn explain_overflow(&self, batch: &Batch) -> Error {
        self.target.explain_overflow(batch).within("the target")
    }
}
