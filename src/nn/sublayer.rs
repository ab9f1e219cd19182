//! The traits of a sublayer. A mixer, such as attention, moves information between tokens; an MLP does not.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::dropout::Dropout;
use super::kv_cache::CacheLayout;
use super::modules::{LinearSpec, NormSpec};
use super::positions::Positions;
use crate::ops::{Backend, Param, ParamSpec, Tape, Value};

/// The tensors that a sublayer's spec declares.
#[derive(Default)]
pub(super) struct Tensors<'a> {
    pub linears: Vec<&'a LinearSpec>,
    pub norms: Vec<&'a NormSpec>,
    pub others: Vec<ParamSpec>,
}

/// An encoder's output for each sequence of a pass.
#[derive(Clone, Default)]
pub struct EncoderStates {
    /// Each sequence's first row among the keys, in increasing order.
    pub sequence_starts: Vec<u32>,
    /// Each is `[frames, width]`, on the host.
    pub states: Vec<Tensor>,
}

/// What a layer reads in one pass, besides the residual stream.
#[derive(Clone)]
pub struct LayerInput {
    pub positions: Positions,
    /// The only rows whose output is needed, and their positions. The rest still give keys and values.
    pub only: Option<(Arc<[u32]>, Positions)>,
    /// Each row's token id, if the rows are tokens.
    pub tokens: Arc<[u32]>,
    pub encoder: Rc<EncoderStates>,
    /// The keys and values that layers of this pass share with later ones, by their `kv_group`.
    pub shared_kv: Rc<RefCell<BTreeMap<usize, [Value; 2]>>>,
    /// Only in training, and then all rows are needed.
    pub dropout: Option<Dropout>,
}

impl LayerInput {
    pub fn new(positions: Positions) -> Self {
        Self {
            positions,
            only: None,
            tokens: Arc::default(),
            encoder: Rc::default(),
            shared_kv: Rc::default(),
            dropout: None,
        }
    }

    pub fn narrowed_to(&self, rows: &[u32]) -> Self {
        Self { only: Some((rows.into(), self.positions.select(rows))), ..self.clone() }
    }

    /// The same input, with independent dropout masks for one part of the model.
    pub fn for_part(&self, part: usize) -> Self {
        Self { dropout: self.dropout.as_ref().map(|own| own.for_part(part)), ..self.clone() }
    }

    /// The positions of the rows whose output is needed.
    pub(super) fn outputs(&self) -> &Positions {
        self.only.as_ref().map_or(&self.positions, |(_, positions)| positions)
    }

    /// Selects the rows of `x` whose output is needed.
    pub(super) fn select(&self, tape: &Tape, x: &Value) -> Result<Value> {
        self.only.as_ref().map_or_else(|| Ok(x.clone()), |(rows, _)| tape.select_rows(x, rows))
    }

    /// The input of the next sublayer, which gets only the needed rows.
    pub(super) fn next(&self) -> Self {
        let tokens = match &self.only {
            Some((rows, _)) => {
                rows.iter().filter_map(|&row| self.tokens.get(row as usize).copied()).collect()
            }
            None => self.tokens.clone(),
        };
        Self { positions: self.outputs().clone(), only: None, tokens, ..self.for_part(0) }
    }
}

/// The sequences that are decoded together.
pub struct DecodingBatch<'a> {
    pub layout: &'a CacheLayout,
    pub encoder: &'a EncoderStates,
    pub backend: &'a Backend,
}

pub trait Sublayer {
    fn params(&self) -> Vec<&Param>;

    /// Adds its output to the residual stream `x`, and gives the rows that `input` asks for.
    fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value>;

    /// Creates its decoding state, such as a KV cache, if it needs one.
    fn start_decoding(self: Rc<Self>, _batch: &DecodingBatch) -> Result<Option<Box<dyn DecodingState>>> {
        Ok(None)
    }
}

/// A mixer's state during decoding: a KV cache or a recurrent state.
pub trait DecodingState {
    /// As [`Sublayer::forward`], for tokens that continue their sequences.
    fn extend(&mut self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value>;

    /// The longest prefix, up to `length`, that a sequence can continue from.
    fn reusable_length(&self, _sequence: usize, length: usize) -> usize {
        length
    }

    /// Rolls a sequence back to a reusable `length`. Its first `committed` tokens will rarely be rolled back later. A
    /// KV cache needs to do nothing, since the next pass overwrites the later rows.
    fn commit(&mut self, _sequence: usize, _length: usize, _settles: usize) -> Result<()> {
        Ok(())
    }

    /// Copies the state after the first `length` tokens of `from` to the sequence `to`. That length is reusable, and
    /// both sequences have the same inputs up to it.
    fn fork(&mut self, from: usize, to: usize, length: usize) -> Result<()>;

    /// Restarts a sequence with this encoder output.
    fn set_encoder_states(&mut self, _tape: &Tape, _sequence: usize, _states: &Tensor) -> Result<()> {
        Ok(())
    }

    /// The sequence has ended. Memory that is allocated for the whole batch is freed only with the batch.
    fn free(&mut self, _sequence: usize) {}
}
