//! Cross-attention: each token attends to all of an encoder's output for its own sequence.

use std::rc::Rc;

use candle_core::{DType, Result, Tensor, bail};

use super::attention::Projections;
use super::modules::{NormSpec, Params};
use super::sublayer::{DecodingBatch, DecodingState, LayerInput, Sublayer, Tensors};
use crate::ops::{Backend, Heads, Linear, Norm, Param, Segment, Tape, Value};

#[derive(Debug, Clone)]
pub struct CrossAttentionSpec {
    /// The norm of its input. The encoder's output is not normed.
    pub norm: NormSpec,
    pub projections: Projections,
    /// The rows of the encoder's output for one sequence.
    pub frames: usize,
}

impl CrossAttentionSpec {
    pub(super) fn tensors(&self) -> Tensors<'_> {
        Tensors { linears: self.projections.all().into(), norms: vec![&self.norm], others: Vec::new() }
    }

    pub(super) fn build(&self, params: &Params) -> CrossAttention {
        let [query, key, value, output] = self.projections.all().map(|linear| linear.build(params));
        let norm = self.norm.build(params);
        CrossAttention { heads: self.projections.heads, frames: self.frames, norm, query, key, value, output }
    }
}

pub(super) struct CrossAttention {
    heads: Heads,
    frames: usize,
    norm: Norm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
}

/// Some sequences' encoder states as one activation on the device.
fn on_device(backend: &Backend, states: &[Tensor]) -> Result<Value> {
    if states.is_empty() {
        bail!("this model needs audio for its cross-attention, but got none");
    }
    let joined = Tensor::cat(states, 0)?.to_dtype(DType::F32)?;
    Ok(Value::constant(backend.send_activation(joined)?))
}

impl CrossAttention {
    /// `memory` holds the keys and values of all sequences, concatenated by rows.
    fn attend(&self, tape: &Tape, x: &Value, input: &LayerInput, memory: [Value; 2]) -> Result<Value> {
        let x = input.select(tape, x)?;
        let bounds = input.outputs().sequence_starts().map(|start| {
            let sequence = input.encoder.sequence_starts.partition_point(|&other| other < start);
            (sequence * self.frames) as u32..((sequence + 1) * self.frames) as u32
        });
        let [keys, values] = memory;
        let queries = tape.linear(&tape.norm(&x, &self.norm)?, &self.query)?;
        let mixed =
            tape.attention(&queries, &[Segment { keys, values, bounds: bounds.collect() }], self.heads)?;
        tape.linear_onto(&x, &mixed, &self.output)
    }
}

impl Sublayer for CrossAttention {
    fn params(&self) -> Vec<&Param> {
        let linears =
            [&self.query, &self.key, &self.value, &self.output].into_iter().flat_map(Linear::params);
        linears.chain(self.norm.params()).collect()
    }

    fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        let states = on_device(tape.backend(), &input.encoder.states)?;
        self.attend(tape, x, input, tape.linears(&states, [&self.key, &self.value])?)
    }

    fn start_decoding(self: Rc<Self>, batch: &DecodingBatch) -> Result<Option<Box<dyn DecodingState>>> {
        let tape = Tape::new(batch.backend, false);
        let states = on_device(batch.backend, &batch.encoder.states)?;
        let memory = tape.linears(&states, [&self.key, &self.value])?;
        Ok(Some(Box::new(Memory { attention: self, memory })))
    }
}

/// The keys and values are computed once, and no token changes them.
struct Memory {
    attention: Rc<CrossAttention>,
    memory: [Value; 2],
}

impl DecodingState for Memory {
    fn extend(&mut self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        self.attention.attend(tape, x, input, self.memory.clone())
    }

    fn set_encoder_states(&mut self, tape: &Tape, sequence: usize, states: &Tensor) -> Result<()> {
        let CrossAttention { key, value, frames, .. } = &*self.attention;
        let new = tape.linears(&on_device(tape.backend(), std::slice::from_ref(states))?, [key, value])?;
        let mut pairs = self.memory.iter().zip(new);
        pairs.try_for_each(|(all, new)| all.detach().slice_set(&new.detach(), 0, sequence * frames))
    }

    fn fork(&mut self, _: usize, _: usize, _: usize) -> Result<()> {
        Ok(())
    }
}
