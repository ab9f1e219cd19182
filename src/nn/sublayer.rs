//! What every sublayer offers. A mixer moves information between tokens, and an MLP does not.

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
    /// Where each sequence begins among the keys, rising.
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
    /// Each row's, if the rows are tokens.
    pub tokens: Arc<[u32]>,
    pub encoder: Rc<EncoderStates>,
    /// The keys and values that layers of this pass have left for later ones, by their group.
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

    /// With draws of its own for one part of the model.
    pub fn for_part(&self, part: usize) -> Self {
        Self { dropout: self.dropout.as_ref().map(|own| own.for_part(part)), ..self.clone() }
    }

    /// The positions of the rows whose output is needed.
    pub(super) fn outputs(&self) -> &Positions {
        self.only.as_ref().map_or(&self.positions, |(_, positions)| positions)
    }

    /// Those rows of `x`.
    pub(super) fn select(&self, tape: &Tape, x: &Value) -> Result<Value> {
        self.only.as_ref().map_or_else(|| Ok(x.clone()), |(rows, _)| tape.select_rows(x, rows))
    }

    /// For the next sublayer, which gets only those rows.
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

    /// What it remembers of earlier passes while it decodes, if anything.
    fn start_decoding(self: Rc<Self>, _batch: &DecodingBatch) -> Result<Option<Box<dyn DecodingState>>> {
        Ok(None)
    }
}

/// A mixer's memory of the sequences that it decodes.
pub trait DecodingState {
    /// As [`Sublayer::forward`], for tokens that continue their sequences.
    fn extend(&mut self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value>;

    /// The most of a sequence's first `length` tokens that it can go on from.
    fn reach(&self, _sequence: usize, length: usize) -> usize {
        length
    }

    /// Goes back to a `length` that it can reach. After the next tokens, it will seldom have to go back behind
    /// `settles`. State that is stored by position needs nothing, since the next pass overwrites the rest.
    fn commit(&mut self, _sequence: usize, _length: usize, _settles: usize) -> Result<()> {
        Ok(())
    }

    /// Gives the sequence `to` the first `length` tokens of `from`, which can reach those. All that those were computed from is
    /// the same in both.
    fn fork(&mut self, from: usize, to: usize, length: usize) -> Result<()>;

    /// The sequence starts again, from a prompt with this output of an encoder.
    fn set_encoder_states(&mut self, _tape: &Tape, _sequence: usize, _states: &Tensor) -> Result<()> {
        Ok(())
    }

    /// The sequence has ended. State that is allocated for the whole batch goes with the batch.
    fn free(&mut self, _sequence: usize) {}
}
