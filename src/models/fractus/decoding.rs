//! Decoding from a recurrent state.

use std::ops::Range;

use candle_core::Tensor;

use super::config::{Routing, Shape};
use super::network::Network;
use crate::data::Sample;
use crate::error::{Error, Result};
use crate::models::decoding::{CausalLm, Decoding, Feed, HiddenLayer};
use crate::models::head::Head;
use crate::ops::Tape;

impl CausalLm for Network {
    fn head(&self) -> &Head {
        &self.head
    }

    fn vocab_size(&self) -> usize {
        self.shape.vocab_size
    }

    fn max_positions(&self) -> usize {
        usize::MAX
    }

    fn has_learned_positions(&self) -> bool {
        false
    }

    fn state_bytes(&self, _: usize) -> usize {
        let Shape { n_layers, n_levels, d_model, d_head, .. } = self.shape;
        n_layers * n_levels * d_model * (d_head + 1) * size_of::<f32>()
    }

    fn start_decoding<'a>(
        &'a self,
        prompts: &[Sample],
        _: &[usize],
        _: &'a [HiddenLayer],
    ) -> Result<Box<dyn Decoding + 'a>> {
        let Shape { d_model, n_heads, d_head, n_layers, routing, .. } = self.shape;
        if routing == Routing::Last {
            return Err(Error::input(
                "this Fractus routes a chunk by its last token, so it is not causal, and cannot decode",
            )
            .hint("train it with `routing = \"token\"`; `model.init` can start that run from these weights")
            .key("model.routing"));
        } else if prompts.iter().any(|prompt| prompt.audio().is_some()) {
            return Err(Error::input("Fractus does not take audio input"));
        }
        let state = self.to_levels(&self.zeros(&[1, n_heads, d_head, d_head + 1])?)?;
        let start = Memory { read: 0, last: self.zeros(&[1, d_model])?, states: vec![state; n_layers] };
        let start = Sequence { committed: start.clone(), latest: start, proposals: Vec::new() };
        Ok(Box::new(Recurrence { network: self, sequences: vec![Some(start.clone()); prompts.len()], start }))
    }
}

/// A sequence's state after `read` tokens. Inside a chunk, each level keeps its own state.
#[derive(Clone)]
struct Memory {
    read: usize,
    /// The final state of the last token.
    last: Tensor,
    states: Vec<Tensor>,
}

impl Memory {
    /// Runs more tokens, with the same chunk boundaries as in training.
    fn advance(&mut self, model: &Network, mut tokens: &[u32]) -> Result<()> {
        let chunk = model.chunk;
        let tape = Tape::new(&model.backend, false);
        while let Some(piece) =
            tokens.split_off(..tokens.len().min(chunk - self.read % chunk)).filter(|piece| !piece.is_empty())
        {
            let begins = self.read.is_multiple_of(chunk);
            let state = |block: usize| {
                if begins {
                    model.to_levels(&model.carry(&self.states[block])?)
                } else {
                    Ok(self.states[block].clone())
                }
            };
            let thought = if begins { self.last.clone() } else { self.last.zeros_like()? };
            let ([h, _], traces) =
                model.run(&tape, piece, std::iter::once(0..piece.len()).collect(), &thought, state)?;
            let last = h.detach().narrow(0, piece.len() - 1, 1)?;
            let states = traces.into_iter().map(|trace| trace.state).collect();
            *self = Self { read: self.read + piece.len(), last, states };
        }
        Ok(())
    }
}

/// A recurrent state cannot be truncated, so the state after the committed tokens is kept for rolling back.
#[derive(Clone)]
struct Sequence {
    committed: Memory,
    /// After the `proposals` too.
    latest: Memory,
    proposals: Vec<u32>,
}

struct Recurrence<'a> {
    network: &'a Network,
    /// `None` for a sequence that has ended.
    sequences: Vec<Option<Sequence>>,
    /// The state of an empty sequence.
    start: Sequence,
}

fn not_a_target() -> Error {
    Error::input("a recurrent model cannot verify a draft").hint("remove `--draft`")
}

impl Decoding for Recurrence<'_> {
    fn advance(&mut self, feeds: &[Feed]) -> Result<Tensor> {
        let mut states = Vec::new();
        for feed in feeds {
            if feed.outputs != 1 {
                return Err(not_a_target());
            }
            let sequence =
                self.sequences[feed.sequence].as_mut().expect("a sequence that has ended is not fed");
            let (committed, proposals) = feed.tokens.split_at(feed.committed);
            let newly_committed = &committed[sequence.committed.read..];
            if !newly_committed.is_empty() || !proposals.starts_with(&sequence.proposals) {
                sequence.committed.advance(self.network, newly_committed)?;
                sequence.latest = sequence.committed.clone();
                sequence.proposals.clear();
            }
            sequence.latest.advance(self.network, &proposals[sequence.proposals.len()..])?;
            sequence.proposals = proposals.into();
            states.push(sequence.latest.last.clone());
        }
        Ok(Tensor::cat(&states, 0)?)
    }

    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()> {
        prompts.iter().for_each(|(sequence, _)| self.sequences[*sequence] = Some(self.start.clone()));
        Ok(())
    }

    fn free(&mut self, sequence: usize) {
        self.sequences[sequence] = None;
    }

    fn features(&self, _: &[(usize, Range<usize>)]) -> Result<Tensor> {
        Err(not_a_target())
    }
}
