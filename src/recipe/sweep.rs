//! `[sweep]`

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

/// A value that only the key which it is meant for can judge.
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

/// Runs the recipe once for each combination of its axes' values. An axis is a dotted key in quotes,
/// and its value is one more layer on the recipe.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SweepConfig {
    /// The metric that ranks the trials, if lower is better. By default the first that means the same in all trials of:
    /// `eval.acceptance_length` and `eval.accuracy` for drafts; `eval.loss` and `eval.bits_per_byte` for other models;
    /// and with no held-out data, `train.loss_smoothed` and `train.accuracy`.
    #[schemars(extend("x-displaces" = ["maximize"]))]
    pub minimize: Option<String>,
    /// The same, if higher is better.
    #[schemars(extend("x-displaces" = ["minimize"]))]
    pub maximize: Option<String>,
    /// `false` only lists the trials, with no winner, for axes that change what every metric means.
    pub rank: bool,
    /// Repeats every combination with these seeds, or with so many from the recipe's own.
    pub seeds: Option<Seeds>,
    /// How many trials run at once, each with its share of the cores and the next GPU. By default one, or
    /// on Slurm as many as the cluster starts.
    #[schemars(range(min = 1, max = 1024))]
    pub parallel: Option<usize>,
    /// Combinations to leave out, each a table of some axes and their values.
    pub exclude: Vec<Any<Table>>,
    /// Axes with a list of values each, in every combination: `"optimizer.adamw.lr" = [1e-3, 3e-3]`.
    pub grid: BTreeMap<String, Any<Vec<Value>>>,
    /// Axes with lists of one length, which move together.
    pub zip: BTreeMap<String, Any<Vec<Value>>>,
    /// Axes whose values have names. Under `[sweep.variants.AXIS]`, each is a name with a table of keys, which is one more
    /// layer: `muon = { "optimizer.muon.lr" = 0.02 }`.
    pub variants: BTreeMap<String, Any<Table>>,
    pub random: Option<RandomConfig>,
    pub halving: Option<HalvingConfig>,
    /// Whether a flag has taken values from an axis, which an exclusion may then no longer meet.
    #[serde(skip)]
    pub is_pinned: bool,
}

impl Default for SweepConfig {
    fn default() -> Self {
        let (minimize, maximize, seeds, exclude, grid, zip, random, halving) = Default::default();
        Self {
            minimize,
            maximize,
            rank: true,
            seeds,
            parallel: None,
            exclude,
            grid,
            zip,
            variants: BTreeMap::new(),
            random,
            halving,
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

/// Axes that are drawn together: `"KEY" = { uniform = [LOW, HIGH] }`, `{ log_uniform = [LOW, HIGH] }`
/// or `{ choice = [...] }`. The recipe's seed decides the draws.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RandomConfig {
    /// How many different combinations are drawn. Raising it keeps the earlier draws.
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

/// Successive halving: pauses the trials at rising steps, and each time lets only the best go on.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct HalvingConfig {
    /// The step of the first pause.
    #[schemars(range(min = 1))]
    pub min_steps: u64,
    /// One combination in so many goes on, to so many times the steps.
    #[serde(default = "factor")]
    #[schemars(range(min = 2))]
    pub factor: u64,
}

fn factor() -> u64 {
    2
}
