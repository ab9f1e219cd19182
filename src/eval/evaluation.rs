//! What an evaluation has to say, and what it is given.

use super::config::EvalConfig;
use crate::cost::{Cost, ModelCost, SampleShape};
use crate::data::Dataset;
use crate::data::tokenizer::Tokenizer;
use crate::distributed::Ranks;
use crate::error::Result;
use crate::flow::Flow;
use crate::generate::Engine;
use crate::metric::{Metric, Metrics};
use crate::models::{BaseModel, Drafting, Model};
use crate::monitor::Monitor;
use crate::ops::Backend;
use crate::random::Key;
use crate::teacher::Teacher;

/// What is known of a run's evaluations before it starts.
#[derive(Clone)]
pub struct EvalSetup {
    pub config: EvalConfig,
    pub batch_size: usize,
    pub drafting: Drafting,
    /// How many tokens the model proposes in a round, and how many an answer has at most.
    pub draft_tokens: usize,
    pub max_new_tokens: usize,
    pub has_held_out: bool,
    /// The names of a mixture's sources that hold out samples of their own.
    pub sources: Vec<String>,
    pub has_target: bool,
    pub has_tokenizer: bool,
    pub has_experts: bool,
    pub has_draft_vocabulary: bool,
    /// Whether each batch needs the state that the one before left.
    pub is_recurrent: bool,
}

#[derive(Clone, Copy)]
pub struct EvalContext<'a> {
    pub setup: &'a EvalSetup,
    pub data: &'a Dataset,
    /// There if some evaluation needs the target's states, and its decoding.
    pub teacher: Option<&'a dyn Teacher>,
    pub engine: Option<&'a Engine>,
    /// There if the samples have one.
    pub tokenizer: Option<&'a dyn Tokenizer>,
    /// Set in the last evaluation, which also measures timings.
    pub timed_target: Option<&'a BaseModel>,
    pub backend: &'a Backend,
    pub ranks: &'a Ranks,
    pub key: Key,
    pub monitor: &'a Monitor,
}

/// What an evaluation's estimate is made from.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub samples: f64,
    pub shape: SampleShape,
    pub model: ModelCost,
    /// The bytes of one sample's activations in a pass without gradients.
    pub activation_bytes: f64,
    pub target: ModelCost,
    pub timed_target: Option<&'a BaseModel>,
    pub backend: &'a Backend,
}

pub trait Evaluation: Sync {
    /// Its name in the graph: its table, and after a space what it does there.
    fn name(&self) -> &'static str;

    /// All that it can measure.
    fn metrics(&self) -> Vec<Metric>;

    /// All ranks call it together.
    fn run(&self, context: &EvalContext, model: &dyn Model) -> Result<Metrics>;

    fn is_wanted(&self, setup: &EvalSetup) -> bool {
        setup.has_held_out
    }

    /// What `plan` says of it.
    fn detail(&self, setup: &EvalSetup) -> String {
        self.names(setup).join(", ")
    }

    /// The metrics that it gives in this run.
    fn names(&self, _setup: &EvalSetup) -> Vec<String> {
        self.metrics().iter().map(|metric| metric.name.into()).collect()
    }

    /// What it reads besides the held-out samples and the model.
    fn needs(&self, _setup: &EvalSetup) -> Vec<Flow> {
        Vec::new()
    }

    /// Whether it also runs on the averaged weights, as `eval.ema.*`.
    fn covers_averages(&self) -> bool {
        false
    }

    /// Of one evaluation, without the weights. By default, one pass of the model.
    fn cost(&self, _setup: &EvalSetup, work: &Workload) -> Cost {
        Cost { flops: work.samples * work.model.flops, ..Cost::default() }
    }

    /// Raise it when the same weights give other results.
    fn revision(&self, _setup: &EvalSetup) -> u32 {
        1
    }
}
