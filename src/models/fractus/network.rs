//! The stack of blocks. It runs one chunk of each sequence at a time, with the recurrent state of the previous chunk.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::block::{Block, Trace};
use super::config::{RouterInput, Shape};
use super::router;
use crate::error::Result;
use crate::models::build::BuildOptions;
use crate::models::head::Head;
use crate::models::traits::{Pass, Predictions, ROUTER_STATISTICS};
use crate::ops::{Backend, Levels, Linear, Param, ParamSpec, Role, Tape, Value, write_rows};

const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
/// The last final state of each sequence, which is added to the first token of its next chunk.
const THOUGHT: &str = "thought_state";

pub struct Network {
    pub shape: Shape,
    /// The chunk length. Decoding carries its state over at the same boundaries as training did.
    pub chunk: usize,
    pub params: Vec<Param>,
    pub head: Head,
    blocks: Vec<Block>,
    offsets: Arc<[f32]>,
    pub backend: Backend,
    recompute: bool,
}

fn attention_name(block: usize) -> String {
    format!("blocks.{block}.attn_state")
}

impl Network {
    /// `params` are in the order of `shape.tensors()`.
    pub fn new(shape: Shape, chunk: usize, params: Vec<Param>, build: &BuildOptions) -> Result<Self> {
        let width = shape.d_model;
        let device = build.backend.device()?;
        // With features of unit variance, the phases then have a standard deviation of half a turn, which reaches
        // every expert.
        let weights = (0..width).map(|feature| match shape.router_input {
            RouterInput::Mean => 1.0 / width as f32,
            RouterInput::Alternating => [0.5, -0.5][feature % 2] / (width as f32).sqrt(),
        });
        let probe = Param::frozen(
            ParamSpec::new("probe", &[1, width], Role::Table),
            Tensor::from_iter(weights, &Device::Cpu)?.unsqueeze(0)?,
            build.backend,
        )?;
        let probe = Linear::new(probe, None);
        let directions = router::directions(shape.n_experts, device)?;
        let blocks = (0..shape.n_layers).map(|index| {
            let own = params.iter().filter(|param| param.name().starts_with(&format!("blocks.{index}.")));
            Block {
                shape,
                params: own.cloned().collect(),
                probe: probe.clone(),
                directions: directions.clone(),
            }
        });
        Ok(Self {
            shape,
            chunk,
            head: Head::new(params[0].clone(), build.backend).over(build.vocabulary)?,
            blocks: blocks.collect(),
            params,
            offsets: (0..shape.n_levels as i32).map(|level| GOLDEN_RATIO.powi(-2 * level) as f32).collect(),
            backend: build.backend.clone(),
            recompute: build.recompute,
        })
    }

    pub fn zeros(&self, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::zeros(shape, DType::F32, self.backend.device()?)?)
    }

    /// Copies a recurrent state to every level, for the start of a chunk.
    pub fn to_levels(&self, carry: &Tensor) -> Result<Tensor> {
        Ok(Tensor::stack(&vec![carry; self.offsets.len()], 2)?.contiguous()?)
    }

    /// The state for the next chunk: the mean over the levels, times `carry_decay`.
    pub fn carry(&self, state: &Tensor) -> Result<Tensor> {
        let levels = (0..self.offsets.len()).map(|level| state.narrow(2, level, 1)?.squeeze(2)?.contiguous());
        let total = levels.reduce(|total, more| total? + more?).expect("there is a level")?;
        Ok((total * (self.shape.carry_decay / self.offsets.len() as f64))?)
    }

    /// The final states and the summed load-balance term. `thought` is added to each span's first row.
    pub fn run(
        &self,
        tape: &Tape,
        tokens: &[u32],
        spans: Arc<[Range<usize>]>,
        thought: &Tensor,
        state: impl Fn(usize) -> Result<Tensor>,
    ) -> Result<([Value; 2], Vec<Trace>)> {
        let added = self.backend.zeros((tokens.len(), self.shape.d_model))?;
        write_rows(
            &self.backend,
            &added,
            &Vec::from_iter(spans.iter().map(|span| span.start as u32)),
            thought,
        )?;
        let mut h = tape.add(&tape.embedding(&self.params[0], tokens)?, &Value::constant(added))?;
        let mut balance = Value::constant(self.backend.zeros((1, 1))?);
        let mut traces = Vec::new();
        for (index, block) in self.blocks.iter().enumerate() {
            let levels = Levels { offsets: self.offsets.clone(), spans: spans.clone(), state: state(index)? };
            // A recomputation starts from the same state, and its trace is not used.
            let own = block.clone();
            let trace_cell = Rc::new(Cell::new(None));
            let trace = trace_cell.clone();
            let forward = move |tape: &Tape, h: &[Value]| {
                let (outputs, trace) = own.forward(tape, &h[0], &levels)?;
                trace_cell.set(Some(trace));
                Ok(outputs.into())
            };
            let outputs =
                tape.recompute_if(self.recompute, &[&h], &Vec::from_iter(&block.params), forward)?;
            (h, balance) = (outputs[0].clone(), tape.add(&balance, &outputs[1])?);
            traces.extend(trace.take());
        }
        Ok(([h, balance], traces))
    }

    /// Sample i of a batch continues row i of the recurrent state. Missing rows start from zero.
    pub fn forward(&self, tape: &Tape, pass: &Pass) -> Result<Predictions> {
        let Shape { d_model: width, n_heads: heads, d_head: dim, .. } = self.shape;
        let (batch, wanted) = pass.with_guesses().through(&pass.rows.preceding());
        let spans: Arc<[Range<usize>]> =
            batch.samples().map(|span| span.start as usize..span.end as usize).collect();
        let count = spans.len();
        let last = Vec::from_iter(spans.iter().map(|span| span.end as u32 - 1));
        let state = |block| {
            self.to_levels(&pass.state.read(
                &attention_name(block),
                &[count, heads, dim, dim + 1],
                self.backend.device()?,
            )?)
        };
        let thought = pass.state.read(THOUGHT, &[count, width], self.backend.device()?)?;
        let ([h, balance], traces) = self.run(tape, &batch.tokens, spans, &thought, state)?;

        let mut carry = pass.state.clone();
        carry.write(
            THOUGHT,
            self.backend.widen(&tape.select_rows(&Value::constant(h.detach()), &last)?.detach())?,
        )?;
        for (block, trace) in traces.iter().enumerate() {
            carry.write(&attention_name(block), self.carry(&trace.state)?)?;
        }
        Ok(Predictions {
            hidden_states: tape.select_rows(&h, &wanted)?,
            outputs: [(ROUTER_STATISTICS.name, balance)].into(),
            expert_counts: traces.into_iter().map(|trace| trace.counts).collect(),
            state: carry,
        })
    }
}
