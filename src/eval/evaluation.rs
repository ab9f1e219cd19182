//! The trait that each evaluation implements, and the context that it gets.

use std::path::Path;
use std::sync::Arc;

use super::config::EvalConfig;
use super::tasks::Task;
use crate::cost::{Cost, ModelCost, SampleShape};
use crate::data::Dataset;
use crate::data::tokenizer::Tokenizer;
use crate::distributed::Ranks;
use crate::error::Result;
use crate::flow::Flow;
use crate::generate::Engine;
use crate::metric::{Metric, Metrics};
use crate::models::{BaseModel, Drafting, LogitsSettings, Model};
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
    /// The number of tokens that the model proposes per round.
    pub draft_tokens: usize,
    pub max_new_tokens: usize,
    pub has_held_out: bool,
    /// Whether the held-out answers are the target's own greedy ones, so that proposals can be checked against them.
    pub knows_answers: bool,
    /// The names of a mixture's sources that hold out samples of their own.
    pub sources: Vec<String>,
    pub has_target: bool,
    pub has_tokenizer: bool,
    pub has_experts: bool,
    pub has_draft_vocabulary: bool,
    /// Whether each batch needs the state that the one before left.
    pub is_recurrent: bool,
}

/// Which weights are evaluated.
#[derive(Clone, Copy, PartialEq)]
pub enum EvalPoint {
    /// The weights at a sweep's pause, or the EMA weights. The evaluation writes no files.
    Unlogged,
    Step(u64),
    /// The exported model, which has the weights of this step.
    Final(u64),
}

#[derive(Clone, Copy)]
pub struct EvalContext<'a> {
    pub setup: &'a EvalSetup,
    pub data: &'a Dataset,
    /// Present if some evaluation needs the target's hidden states.
    pub teacher: Option<&'a dyn Teacher>,
    /// Present if some evaluation needs the target to generate.
    pub engine: Option<&'a Engine>,
    /// Present if the data has a tokenizer.
    pub tokenizer: Option<&'a dyn Tokenizer>,
    pub tasks: &'a [Arc<Task>],
    /// The tokens that end the model's own answers.
    pub stop_tokens: &'a [u32],
    pub logits: &'a LogitsSettings,
    pub moment: EvalPoint,
    /// The run's folder, on the main rank only.
    pub folder: Option<&'a Path>,
    /// Set in the last evaluation, which also measures timings.
    pub timed_target: Option<&'a BaseModel>,
    pub backend: &'a Backend,
    pub ranks: &'a Ranks,
    pub key: Key,
    pub monitor: &'a Monitor,
}

impl EvalContext<'_> {
    /// An engine that generates with the evaluated model itself.
    pub(super) fn engine_of(&self, model: &dyn Model) -> Engine {
        let model = model.causal_lm().expect("the graph refuses a model that cannot generate on its own");
        Engine::new(model, self.stop_tokens, self.logits.clone())
    }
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

impl Workload<'_> {
    /// The FLOPs of a forward pass of the model over this many tokens.
    pub(super) fn flops_of(&self, tokens: usize) -> f64 {
        tokens as f64 * self.model.flops / self.shape.tokens.max(1.0)
    }
}

pub trait Evaluation: Sync {
    /// Its name in the graph: its recipe table, optionally followed by a space and a word.
    fn name(&self) -> &'static str;

    /// Every metric that it can produce.
    fn metrics(&self) -> Vec<Metric>;

    /// All ranks call it together.
    fn run(&self, context: &EvalContext, model: &dyn Model) -> Result<Metrics>;

    /// Whether it runs in this setup.
    fn is_wanted(&self, setup: &EvalSetup) -> bool {
        setup.has_held_out
    }

    /// Whether it reads the held-out samples, and so also runs on each source's and on the test data.
    fn reads_samples(&self) -> bool {
        true
    }

    /// What `plan` says of it.
    fn detail(&self, setup: &EvalSetup) -> String {
        self.names(setup).join(", ")
    }

    /// The names of the metrics that it produces in this run.
    fn names(&self, _setup: &EvalSetup) -> Vec<String> {
        self.metrics().iter().map(|metric| metric.name.into()).collect()
    }

    /// What it reads besides the held-out samples and the model.
    fn needs(&self, _setup: &EvalSetup) -> Vec<Flow> {
        Vec::new()
    }

    /// Whether it also runs on the EMA weights, as `eval.ema.*`.
    fn runs_on_ema(&self) -> bool {
        false
    }

    /// The cost of one evaluation, without the weights. By default, one forward pass over the samples.
    fn cost(&self, _setup: &EvalSetup, work: &Workload) -> Cost {
        Cost { flops: work.samples * work.model.flops, ..Cost::default() }
    }

    /// Raise it when the same weights give other results.
    fn revision(&self, _setup: &EvalSetup) -> u32 {
        1
    }
}
