//! The interface of a model that has its weights.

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

/// The routers' load-balancing loss, as one number.
pub const ROUTER_STATISTICS: NamedOutput = NamedOutput {
    name: "router_statistics",
    description: "router statistics",
    hint: "only a [model] with experts has them; remove this table",
};

/// For each row, the logit of the probability that the target accepts the draft token.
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
    /// The number of draft positions that it trains.
    pub slots: usize,
    /// Whether those positions have different loss weights.
    pub weighs_slots: bool,
    /// The default number of draft tokens per round, and the maximum.
    pub usual: usize,
    pub most: usize,
    /// Whether each draft token is the input for the next one.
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
    /// The number of draft tokens to use, given the user's request. Warns if that exceeds the maximum.
    pub fn count(&self, asked: Option<usize>, monitor: &Monitor) -> usize {
        if let Some(asked) = asked.filter(|&asked| asked > self.most) {
            monitor.warn(format!("the draft can propose {} tokens at most, not {asked}", self.most));
        }
        asked.unwrap_or(self.usual).min(self.most)
    }
}

/// The inputs of a forward pass.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub batch: &'a Batch,
    pub rows: &'a Rows,
    /// For each token, the target's hidden states that the model reads, concatenated.
    pub features: Option<&'a Tensor>,
    /// For scheduled sampling: (row, token) pairs. The token replaces the row's label as a later input.
    pub guesses: &'a [(usize, u32)],
    pub state: &'a RecurrentState,
    /// The random keys for dropout. Set only in training.
    pub draws: Option<Draws>,
}

pub struct Predictions {
    /// One for each predicted row: the input of the LM head.
    pub hidden_states: Value,
    /// Extra outputs, by the names in [`ModelSpec::outputs`](super::ModelSpec::outputs).
    pub outputs: BTreeMap<&'static str, Value>,
    /// For each MoE layer, the number of tokens routed to each expert.
    pub expert_counts: Vec<Tensor>,
    /// The recurrent state for the next batch.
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
    /// The batch with the `guesses` written into its tokens, for a next-token model.
    pub(super) fn with_guesses(&self) -> Batch {
        let mut batch = self.batch.clone();
        self.guesses.iter().for_each(|&(row, token)| batch.tokens[self.rows.predicted[row] as usize] = token);
        batch
    }

    pub(super) fn features(&self) -> &Tensor {
        self.features.expect("the graph supplies what a model reads")
    }

    /// For each chain, its anchor token and the `length` tokens after it. Tokens past the end of its sample are
    /// meaningless.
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
    /// It has no side effects.
    fn forward(&self, tape: &Tape, pass: &Pass) -> Result<Predictions>;
    fn head(&self) -> &Head;
    fn drafting(&self) -> Drafting {
        Drafting::default()
    }
    /// Starts drafting for these prompts. `capacities` are the sequences' maximum lengths.
    fn drafter<'a>(&'a self, prompts: &[Sample], capacities: &[usize]) -> Result<Box<dyn Drafter + 'a>>;
    /// The model as a causal LM, if it can generate without a target.
    fn causal_lm(&self) -> Option<Rc<dyn CausalLm>> {
        None
    }
    /// The weights to export, in the source's dtype unless `dtype` is given.
    fn state_dict(&self, dtype: Option<DType>) -> Result<StateDict<'_>>;
    /// Its LoRA adapter, if it has one. `state_dict` has that merged in.
    fn adapter(&self) -> Result<Option<AdapterDict<'_>>> {
        Ok(None)
    }
}
