//! `[eval]`

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::tasks::TaskConfig;
use crate::data::{DataPath, Order, Overlap, Sha256s};
use crate::error::{Error, Result};
use crate::metric::{Better, Metrics};

/// Evaluation on held-out data, which always runs before the first step and after the last. The data is `path` or
/// `data.holdout`, read with the other keys of `[data]`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EvalConfig {
    /// Held-out data, in the forms that `data.path` takes.
    pub path: Option<DataPath>,
    /// The SHA-256 of the file, or one for each file.
    pub sha256: Option<Sha256s>,
    /// `exclude`, the default, drops training files, rows and clips that duplicate held-out ones or their prompts.
    /// `allow` trains on them anyway.
    pub overlap: Option<Overlap>,
    /// Also evaluates every this many steps.
    #[schemars(range(min = 1))]
    pub every: Option<u64>,
    /// Reads only this many held-out rows, from the start.
    #[schemars(range(min = 1))]
    pub limit: Option<usize>,
    /// The order in which `eval.loss` reads the samples. Every evaluation in a run reads the same ones.
    pub order: Order,
    /// The number of batches that `eval.loss` is computed on. By default one pass, or 8 windows of `random` data.
    #[schemars(range(min = 1))]
    pub batches: Option<usize>,
    /// The samples in a batch, by default `train.batch_size`.
    #[schemars(range(min = 1, max = 1_000_000), extend("x-outside-id" = true))]
    pub batch_size: Option<usize>,
    pub best: Option<BestConfig>,
    pub speculative: Option<SpeculativeConfig>,
    /// Benchmark tasks, each under a name of your choice, as `[eval.tasks.NAME]`. A task's metrics are
    /// `eval.NAME.*`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tasks: BTreeMap<String, TaskConfig>,
    pub test: Option<TestConfig>,
    pub samples: Option<SamplesConfig>,
}

impl Default for EvalConfig {
    fn default() -> Self {
        Self {
            path: None,
            sha256: None,
            overlap: None,
            every: None,
            limit: None,
            order: Order::Sequential,
            batches: None,
            batch_size: None,
            best: None,
            speculative: None,
            tasks: BTreeMap::new(),
            test: None,
            samples: None,
        }
    }
}

impl EvalConfig {
    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut DataPath> {
        let own = self.path.iter_mut().chain(self.test.as_mut().map(|test| &mut test.path));
        own.chain(self.tasks.values_mut().flat_map(TaskConfig::paths_mut))
    }
}

/// Test data, evaluated once on the final model and never used for selection. It is read like `eval.path`, and its
/// metrics are `test.*`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TestConfig {
    /// The test data, in the forms that `data.path` takes.
    pub path: DataPath,
    /// The SHA-256 of the file, or one for each file.
    pub sha256: Option<Sha256s>,
    /// Reads only this many rows, from the start.
    #[schemars(range(min = 1))]
    pub limit: Option<usize>,
}

/// Text that the model generates at each evaluation, shown in the report and in TensorBoard.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SamplesConfig {
    /// Each is a user message if the model has a chat template, and otherwise a text to continue.
    #[schemars(length(min = 1, max = 256))]
    pub prompts: Vec<String>,
    /// The most tokens to generate for each prompt.
    #[serde(default = "sample_tokens")]
    #[schemars(range(min = 1, max = 65_536))]
    pub max_new_tokens: usize,
    /// The sampling temperature. 0 is greedy.
    #[serde(default)]
    #[schemars(range(min = 0))]
    pub temperature: f64,
}

fn sample_tokens() -> usize {
    64
}

/// Keeps the checkpoint of the best evaluation, and exports that one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BestConfig {
    /// A metric that is better when lower, such as `eval.loss`.
    #[schemars(extend("x-displaces" = ["maximize"]))]
    pub minimize: Option<String>,
    /// A metric that is better when higher, such as `eval.acceptance_length`.
    #[schemars(extend("x-displaces" = ["minimize"]))]
    pub maximize: Option<String>,
    /// Early stopping: ends training after this many evaluations in a row without improvement. It needs
    /// `eval.every`.
    #[schemars(range(min = 1))]
    pub patience: Option<u64>,
}

impl BestConfig {
    /// The metric, which way is best, and the key that says so.
    pub fn goal(&self) -> Result<(&str, Better, &'static str)> {
        match (&self.minimize, &self.maximize) {
            (Some(metric), _) => Ok((metric, Better::Lower, "eval.best.minimize")),
            (_, Some(metric)) => Ok((metric, Better::Higher, "eval.best.maximize")),
            _ => Err(Error::input("[eval.best] names no metric")
                .hint("set `minimize` or `maximize`")
                .key("eval.best")),
        }
    }

    /// The chosen metric, signed so that lower is better.
    pub fn cost(&self, metrics: &Metrics) -> Option<f64> {
        let value =
            |name: &Option<String>| metrics.get(name.as_ref()?).copied().filter(|value| value.is_finite());
        value(&self.minimize).or(value(&self.maximize).map(|value| -value))
    }
}

/// Measures the acceptance length and the speed-up, by speculative decoding of the held-out prompts with the model
/// as the target's draft.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SpeculativeConfig {
    /// The number of tokens that the draft proposes per round: by default 4, or a whole block for DFlash and DSpark.
    #[schemars(range(min = 1, max = 256))]
    pub draft_tokens: Option<usize>,
    /// The most tokens in an answer, by default `data.max_new_tokens` or else 64.
    #[schemars(range(min = 2))]
    pub max_new_tokens: Option<usize>,
    /// The sampling temperature. 0 is greedy.
    #[schemars(range(min = 0))]
    pub temperature: f64,
    /// DSpark stops drafting at the first token whose confidence is below this.
    #[schemars(range(min = 0, max = 1))]
    pub min_confidence: f64,
    /// How many prompts to time at the end, with and without the draft, for `eval.speedup`. 0 skips the timing.
    pub timed_prompts: usize,
}

impl Default for SpeculativeConfig {
    fn default() -> Self {
        Self {
            draft_tokens: None,
            max_new_tokens: None,
            temperature: 0.0,
            min_confidence: 0.0,
            timed_prompts: 8,
        }
    }
}
