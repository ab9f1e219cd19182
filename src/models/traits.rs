//! What every kind of model offers once it has weights.

use std::collections::BTreeMap;
use std::rc::Rc;

use candle_core::{DType, Tensor};

use super::decoding::{CausalLm, Drafter, HiddenLayer};
use super::head::Head;
use super::state_dict::{AdapterDict, StateDict};
use crate::data::{Batch, Draws, Rows, Sample};
use crate::error::Result;
use crate::flow::NamedOutput;
use crate::monitor::Monitor;
use crate::nn::RecurrentState;
use crate::ops::{Param, Tape, Value};

/// How unevenly a model's routers spread their gates, as one number.
pub const ROUTER_STATISTICS: NamedOutput = NamedOutput {
    name: "router_statistics",
    description: "router statistics",
    hint: "only a [model] with experts has them; remove this table",
};

/// For each row, the logit of the chance that the target accepts its proposal.
pub const CONFIDENCE: NamedOutput = NamedOutput {
    name: "confidence",
    description: "a confidence head",
    hint: "only a [model] of `kind = \"dspark\"` has one; remove this setting",
};

/// How a model predicts and proposes. The default is an ordinary decoder's.
#[derive(Debug, Clone)]
pub struct Drafting {
    /// The target's hidden states that it reads.
    pub target_layers: Vec<HiddenLayer>,
    /// How many tokens ahead it trains.
    pub slots: usize,
    /// Whether their losses weigh differently in training.
    pub weighs_slots: bool,
    /// How many it proposes in a round, unless it is told; and at most.
    pub usual: usize,
    pub most: usize,
    /// Whether a prediction is the input of the next one.
    pub reads_predictions: bool,
}

impl Default for Drafting {
    fn default() -> Self {
        Self {
            target_layers: Vec::new(),
            slots: 1,
            weighs_slots: false,
            usual: 4,
            most: usize::MAX,
            reads_predictions: true,
        }
    }
}

impl Drafting {
    /// How many tokens it proposes when so many are `asked` for.
    pub fn count(&self, asked: Option<usize>, monitor: &Monitor) -> usize {
        if let Some(asked) = asked.filter(|&asked| asked > self.most) {
            monitor.warn(format!("the draft can propose {} tokens at most, not {asked}", self.most));
        }
        asked.unwrap_or(self.usual).min(self.most)
    }
}

/// What a forward pass reads.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub batch: &'a Batch,
    pub rows: &'a Rows,
    /// For each token, the target's hidden states that the model reads, side by side.
    pub features: Option<&'a Tensor>,
    /// Rows, and the tokens to read in place of the ones that those predict.
    pub guesses: &'a [(usize, u32)],
    pub state: &'a RecurrentState,
    /// Set in a pass that trains, for dropout.
    pub draws: Option<Draws>,
}

pub struct Predictions {
    /// One for each row, to be read by the head.
    pub hidden_states: Value,
    /// By the names of its spec's outputs.
    pub outputs: BTreeMap<&'static str, Value>,
    /// For each layer with experts, the tokens that each of them got.
    pub expert_counts: Vec<Tensor>,
    /// For the next batch.
    pub state: RecurrentState,
}

impl From<Value> for Predictions {
    fn from(hidden_states: Value) -> Self {
        Self {
            hidden_states,
            outputs: BTreeMap::new(),
            expert_counts: Vec::new(),
            state: RecurrentState::default(),
        }
    }
}

impl Pass<'_> {
    /// The batch as a model that predicts only the next token reads it.
    pub(super) fn with_guesses(&self) -> Batch {
        let mut batch = self.batch.clone();
        self.guesses.iter().for_each(|&(row, token)| batch.tokens[self.rows.predicted[row] as usize] = token);
        batch
    }

    pub(super) fn features(&self) -> &Tensor {
        self.features.expect("the graph supplies what a model reads")
    }

    /// For each chain, the tokens that its first `length` slots read. Those past its sample mean nothing.
    pub(super) fn chain_tokens(&self, length: usize) -> Vec<Vec<u32>> {
        let read = |&anchor: &u32| {
            self.batch.tokens[anchor as usize..].iter().copied().chain([0].into_iter().cycle())
        };
        let mut chains: Vec<Vec<u32>> =
            self.rows.anchors.iter().map(|anchor| read(anchor).take(length + 1).collect()).collect();
        for &(row, token) in self.guesses {
            chains[self.rows.chains[row] as usize][self.rows.slots[row] as usize + 1] = token;
        }
        chains
    }
}

pub trait Model {
    fn params(&self) -> Vec<Param>;
    /// What [`Model::forward`] will predict, without running it.
    fn rows(&self, batch: &Batch, _draws: Draws) -> Rows {
        Rows::next_token(batch)
    }
    /// It changes nothing.
    fn forward(&self, tape: &Tape, pass: &Pass) -> Result<Predictions>;
    fn head(&self) -> &Head;
    fn drafting(&self) -> Drafting {
        Drafting::default()
    }
    /// Starts proposing continuations of these prompts, each with room for so many tokens in all.
    fn drafter<'a>(&'a self, prompts: &[Sample], capacities: &[usize]) -> Result<Box<dyn Drafter + 'a>>;
    /// Itself, if it can generate without a target.
    fn causal_lm(&self) -> Option<Rc<dyn CausalLm>> {
        None
    }
    /// In the source's type, unless `dtype` says otherwise.
    fn state_dict(&self, dtype: Option<DType>) -> Result<StateDict<'_>>;
    /// Its LoRA adapter, if it has one. `state_dict` has that merged in.
    fn adapter(&self) -> Result<Option<AdapterDict<'_>>> {
        Ok(None)
    }
}
