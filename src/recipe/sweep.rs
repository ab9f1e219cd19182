//! `[sweep]`

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

/// A value that the schema accepts as it is, and that is checked later against the key which it sets.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Any<T>(pub T);

impl<T> JsonSchema for Any<T> {
    fn schema_name() -> Cow<'static, str> {
        "Any".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "x-any": true })
    }
}

/// Runs the recipe once for each combination of its axes' values. An axis is a dotted recipe key in quotes,
/// and each trial overrides that key with one of its values.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SweepConfig {
    /// The metric that ranks the trials, if lower is better. The default is the first of these that is
    /// comparable across all trials: `eval.acceptance_length` and `eval.accuracy` for drafts; `eval.loss` and
    /// `eval.bits_per_byte` for other models; and with no held-out data, `train.loss_smoothed` and
    /// `train.accuracy`.
    #[schemars(extend("x-displaces" = ["maximize"]))]
    pub minimize: Option<String>,
    /// The metric that ranks the trials, if higher is better.
    #[schemars(extend("x-displaces" = ["minimize"]))]
    pub maximize: Option<String>,
    /// `false` lists the trials without choosing a winner. Use it when no metric is comparable across them.
    pub rank: bool,
    /// Repeats every combination with several seeds: a list of seeds, or a count that starts at the recipe's
    /// `seed`.
    pub seeds: Option<Seeds>,
    /// How many trials run at once, each with its share of the cores and the next GPU. By default one, or
    /// on Slurm as many as the cluster starts.
    #[schemars(range(min = 1, max = 1024))]
    pub parallel: Option<usize>,
    /// Combinations to leave out, each a table of some axes and their values.
    pub exclude: Vec<Any<Table>>,
    /// Grid search: every combination of these lists of values is tried, as in `"optimizer.adamw.lr" = [1e-3,
    /// 3e-3]`.
    pub grid: BTreeMap<String, Any<Vec<Value>>>,
    /// Axes whose lists have the same length and advance together, like Python's `zip`.
    pub zip: BTreeMap<String, Any<Vec<Value>>>,
    /// Axes whose values are named sets of overrides. Under `[sweep.variants.AXIS]`, give each a name and a
    /// table of keys: `muon = { "optimizer.muon.lr" = 0.02 }`.
    pub variants: BTreeMap<String, Any<Table>>,
    pub random: Option<RandomConfig>,
    pub halving: Option<HalvingConfig>,
    /// Whether a flag has fixed an axis, so that an `exclude` entry may no longer match any trial.
    #[serde(skip)]
    pub is_pinned: bool,
}

impl Default for SweepConfig {
    fn default() -> Self {
        Self {
            minimize: None,
            maximize: None,
            rank: true,
            seeds: None,
            parallel: None,
            exclude: Vec::new(),
            grid: BTreeMap::new(),
            zip: BTreeMap::new(),
            variants: BTreeMap::new(),
            random: None,
            halving: None,
            is_pinned: false,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Seeds {
    Count(#[schemars(range(min = 1))] usize),
    Listed(#[schemars(length(min = 1))] Vec<u64>),
}

/// Random search: `"KEY" = { uniform = [LOW, HIGH] }`, `{ log_uniform = [LOW, HIGH] }` or `{ choice = [...]
/// }`. All axes are sampled together, from the recipe's `seed`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RandomConfig {
    /// How many distinct combinations to sample. Raising it keeps the earlier ones.
    #[serde(default = "trials")]
    #[schemars(range(min = 1))]
    pub trials: usize,
    #[serde(flatten)]
    pub axes: BTreeMap<String, Any<Draw>>,
    /// The axes that are variables, and whole numbers in `[vars]`.
    #[serde(skip)]
    pub whole_variables: BTreeSet<String>,
}

fn trials() -> usize {
    8
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Draw {
    Uniform([f64; 2]),
    LogUniform([f64; 2]),
    Choice(Vec<Value>),
}

/// Successive halving: pauses the trials at increasing step counts, and each time continues only the best.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct HalvingConfig {
    /// The step of the first pause.
    #[schemars(range(min = 1))]
    pub min_steps: u64,
    /// At each pause, the best 1/`factor` of the combinations continue, to `factor` times as many steps.
    #[serde(default = "factor")]
    #[schemars(range(min = 2))]
    pub factor: u64,
}

fn factor() -> u64 {
    2
}
