//! Gated DeltaNet, the recurrent mixer of Qwen3.5.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::history::History;
use super::kv_cache::CacheLayout;
use super::modules::{LinearSpec, NormKind, NormSpec, Params};
use super::output::Output;
use super::sublayer::{DecodingBatch, DecodingState, LayerInput, Sublayer, Tensors};
use crate::ops::{
    Activation, DeltaHeads, DeltaRule, Linear, Norm, Param, ParamSpec, Role, Span, Tape, Value,
};

const MODULE: &str = "linear_attn";
/// The epsilon of the queries' and keys' L2 norm.
const L2_EPS: f32 = 1e-6;

#[derive(Debug, Clone)]
pub struct DeltaNetSpec {
    /// The norms of its input and of each head's output.
    norm: NormSpec,
    head_norm: NormSpec,
    pub heads: DeltaHeads,
    kernel_size: usize,
    /// The fused QKV projection, and the projections of the decay `a` and the update strength `b`.
    inputs: [LinearSpec; 3],
    gate: LinearSpec,
    output: LinearSpec,
}

/// The sizes of the queries, the keys and the values.
fn widths(heads: DeltaHeads) -> [usize; 3] {
    [heads.key * heads.key_dim, heads.key * heads.key_dim, heads.value * heads.value_dim]
}

impl DeltaNetSpec {
    pub fn new(norm: NormSpec, heads: DeltaHeads, kernel_size: usize) -> Self {
        let linear = |name, ins, outs| LinearSpec::new(format!("{MODULE}.{name}"), ins, outs, false);
        let channels = widths(heads).iter().sum();
        let values = widths(heads)[2];
        let inputs = [("in_proj_qkv", channels), ("in_proj_a", heads.value), ("in_proj_b", heads.value)];
        Self {
            head_norm: NormSpec::new(format!("{MODULE}.norm"), NormKind::RmsNorm, heads.value_dim, norm.eps),
            heads,
            kernel_size,
            inputs: inputs.map(|(name, outs)| linear(name, norm.size, outs)),
            gate: linear("in_proj_z", norm.size, values),
            output: linear("out_proj", values, norm.size),
            norm,
        }
    }

    fn vectors(&self) -> [ParamSpec; 3] {
        let vector = |name, shape: &[usize]| ParamSpec::new(format!("{MODULE}.{name}"), shape, Role::Vector);
        let conv = vector("conv1d.weight", &[self.inputs[0].out_features, 1, self.kernel_size]);
        [conv, vector("A_log", &[self.heads.value]), vector("dt_bias", &[self.heads.value])]
    }

    pub(super) fn tensors(&self) -> Tensors<'_> {
        Tensors {
            linears: self.inputs.iter().chain([&self.gate, &self.output]).collect(),
            norms: vec![&self.norm, &self.head_norm],
            others: self.vectors().into(),
        }
    }

    /// The floats of one sequence's recurrent state, and of the inputs that it keeps.
    pub(super) fn state_floats(&self) -> usize {
        self.heads.value * self.heads.key_dim * self.heads.value_dim
            + 2 * self.kernel_size * self.inputs[0].out_features
    }

    pub(super) fn build(&self, params: &Params) -> DeltaNet {
        let [conv, a_log, dt_bias] = self.vectors().map(|spec| params.get(&spec.name));
        DeltaNet {
            norm: self.norm.build(params),
            head_norm: self.head_norm.build(params),
            inputs: self.inputs.each_ref().map(|linear| linear.build(params)),
            conv,
            rule: DeltaRule { heads: self.heads, a_log, dt_bias },
            gate: self.gate.build(params),
            output: Output::new(&self.output, None, params),
        }
    }
}

pub(super) struct DeltaNet {
    norm: Norm,
    head_norm: Norm,
    inputs: [Linear; 3],
    conv: Param,
    rule: DeltaRule,
    gate: Linear,
    output: Output,
}

impl DeltaNet {
    /// The recurrence, from the convolved queries, keys and values, and a and b.
    fn scan(
        &self,
        tape: &Tape,
        [convolved, a, b]: &[Value; 3],
        spans: &Arc<[Span]>,
        states: Option<&Tensor>,
    ) -> Result<Value> {
        let heads = self.rule.heads;
        let [queries, keys, values] =
            tape.split(&tape.activate(convolved, Activation::Silu)?, widths(heads))?;
        // An L2 norm is an RMS norm over √dim. The queries are divided by that once more.
        let dim = heads.key_dim as f32;
        let queries = tape.norm(&queries, &Norm::fixed(heads.key_dim, 1.0 / dim, L2_EPS / dim))?;
        let keys = tape.norm(&keys, &Norm::fixed(heads.key_dim, dim.powf(-0.5), L2_EPS / dim))?;
        tape.delta_rule([&queries, &keys, &values, a, b], &self.rule, spans, states)
    }

    /// The whole sublayer, where `mix` turns the rows' projections into the recurrence's output.
    fn run(
        &self,
        tape: &Tape,
        x: &Value,
        input: &LayerInput,
        mix: impl FnOnce([Value; 3]) -> Result<Value>,
    ) -> Result<Value> {
        let normed = tape.norm(x, &self.norm)?;
        let mixed = input.select(tape, &mix(tape.linears(&normed, self.inputs.each_ref())?)?)?;
        let x = input.select(tape, x)?;
        if input.outputs().ids.is_empty() {
            return Ok(x);
        }
        let gate = tape.linear(&input.select(tape, &normed)?, &self.gate)?;
        let hidden = tape.glu(&gate, &tape.norm(&mixed, &self.head_norm)?, Activation::Silu)?;
        self.output.add_to(tape, &x, &hidden, None)
    }
}

impl Sublayer for DeltaNet {
    fn params(&self) -> Vec<&Param> {
        let linears =
            self.inputs.iter().chain([&self.gate]).flat_map(Linear::params).chain(self.output.params());
        let vectors = [&self.conv, &self.rule.a_log, &self.rule.dt_bias];
        linears.chain(self.norm.params()).chain(self.head_norm.params()).chain(vectors).collect()
    }

    fn forward(&self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        self.run(tape, x, input, |[channels, a, b]| {
            let spans = input.positions.sequences().map(|(_, rows)| Span { rows, state: 0, kept: 0 });
            let convolved = tape.causal_conv(&channels, &self.conv, &input.positions.ids)?;
            self.scan(tape, &[convolved, a, b], &spans.collect(), None)
        })
    }

    fn start_decoding(self: Rc<Self>, batch: &DecodingBatch) -> Result<Option<Box<dyn DecodingState>>> {
        let DeltaHeads { value, key_dim, value_dim, .. } = self.rule.heads;
        let states = Tensor::zeros(
            (batch.layout.sequences(), value, key_dim, value_dim),
            DType::F32,
            batch.backend.device()?,
        )?;
        let history = History::new(states, self.conv.spec().shape[2] - 1);
        Ok(Some(Box::new(Recurrent { net: self, layout: batch.layout.clone(), history, log: None })))
    }
}

struct Recurrent {
    net: Rc<DeltaNet>,
    layout: CacheLayout,
    history: History,
    /// The projections of the tokens that `history` names.
    log: Option<[Value; 3]>,
}

fn map_each(values: &[Value; 3], work: impl Fn(usize, &Value) -> Result<Value>) -> Result<[Value; 3]> {
    Ok([work(0, &values[0])?, work(1, &values[1])?, work(2, &values[2])?])
}

impl Recurrent {
    fn mix(&mut self, tape: &Tape, input: &LayerInput, new: [Value; 3]) -> Result<Value> {
        let (logged, log) = match &self.log {
            Some(log) => {
                (log[0].detach().dim(0)?, map_each(log, |index, own| tape.join(&[own, &new[index]], 0))?)
            }
            None => (0, new),
        };
        // The rows that are convolved, those of them that are scanned, and those of these that are new.
        let mut convolved = Vec::new();
        let mut scanned = Vec::new();
        let mut wanted = Vec::new();
        let mut before = Vec::new();
        let mut spans = Vec::new();
        for (start, rows) in input.positions.sequences() {
            let sequence = self.layout.sequence_at(start);
            let replay =
                self.history.extend(sequence, (logged + rows.start) as u32..(logged + rows.end) as u32);
            let first = scanned.len();
            scanned.extend((replay.context..replay.rows.len()).map(|row| (convolved.len() + row) as u32));
            wanted.extend((scanned.len() - rows.len()) as u32..scanned.len() as u32);
            spans.push(Span { rows: first..scanned.len(), state: sequence, kept: replay.kept });
            before.extend(0..replay.rows.len() as u32);
            convolved.extend(replay.rows);
        }
        let channels =
            tape.causal_conv(&tape.select_rows(&log[0], &convolved)?, &self.net.conv, &before.into())?;
        let in_log = Vec::from_iter(scanned.iter().map(|&row| convolved[row as usize]));
        let inputs = [
            tape.select_rows(&channels, &scanned)?,
            tape.select_rows(&log[1], &in_log)?,
            tape.select_rows(&log[2], &in_log)?,
        ];
        let mixed = self.net.scan(tape, &inputs, &spans.into(), Some(&self.history.states))?;
        let needed = self.history.compact();
        self.log = (!needed.is_empty())
            .then(|| map_each(&log, |_, own| tape.select_rows(own, &needed)))
            .transpose()?;
        tape.select_rows(&mixed, &wanted)
    }
}

impl DecodingState for Recurrent {
    fn extend(&mut self, tape: &Tape, x: &Value, input: &LayerInput) -> Result<Value> {
        self.net.clone().run(tape, x, input, |new| self.mix(tape, input, new))
    }

    fn reusable_length(&self, sequence: usize, length: usize) -> usize {
        self.history.reusable_length(sequence, length)
    }

    fn commit(&mut self, sequence: usize, length: usize, committed: usize) -> Result<()> {
        self.history.commit(sequence, length, committed)
    }

    fn fork(&mut self, from: usize, to: usize, length: usize) -> Result<()> {
        self.history.fork(from, to, length)
    }
}
