//! The tables of a recipe.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::launch::Launch;
use super::sweep::{Any, SweepConfig};
use crate::data::{DataConfig, DataKind, DataPath};
use crate::error::{Error, Result};
use crate::eval::EvalConfig;
use crate::export::ExportConfig;
use crate::io::Store;
use crate::io::server::ServerConfig;
use crate::loss::LossConfig;
use crate::models::{LoraConfig, ModelConfig, PruneConfig, TargetConfig};
use crate::optim::{OptimizerConfig, ScheduleConfig};
use crate::results::Expectations;
use crate::train::TrainConfig;

/// An experiment for `runner`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Recipe {
    /// The run's folder under `results/`, by default the file's stem. It is not inherited.
    #[schemars(extend("x-outside-id" = true))]
    pub name: Option<String>,
    /// A free-text description of the experiment.
    #[schemars(extend("x-outside-id" = true))]
    pub description: Option<String>,
    /// The random seed, for initialization, data order and sampling.
    #[serde(default)]
    pub seed: u64,
    /// A recipe to inherit from, or a list of them. Later ones override earlier ones.
    extends: Option<DataPath>,
    /// Inherited keys to remove, such as `["eval.path"]`.
    unset: Option<Vec<String>>,
    /// Variables with names of your choosing. In any string, `${EXPRESSION}` is evaluated after all layers
    /// are merged, as in `lr = "${vars.lr}"` or `intermediate_size = "${4 * model.hidden_size}"`.
    #[serde(skip_serializing)]
    #[expect(dead_code)]
    vars: Option<BTreeMap<String, Any<toml::Value>>>,
    pub target: Option<TargetConfig>,
    #[serde(default)]
    pub model: ModelConfig,
    pub prune: Option<PruneConfig>,
    pub lora: Option<LoraConfig>,
    pub data: DataConfig,
    #[serde(default)]
    pub loss: LossConfig,
    pub optimizer: Option<OptimizerConfig>,
    #[serde(default)]
    pub schedule: ScheduleConfig,
    pub train: TrainConfig,
    #[serde(default)]
    pub eval: EvalConfig,
    #[serde(default)]
    #[schemars(extend("x-outside-id" = true))]
    pub export: ExportConfig,
    /// Expected values of metrics, each under its name in quotes, such as `"eval.loss" = { value = 1.88,
    /// tolerance = 0.04 }`. If the finished run misses one, the exit code is 3.
    #[serde(default, skip_serializing_if = "Expectations::is_empty")]
    #[schemars(extend("x-outside-id" = true))]
    pub expect: Expectations,
    #[serde(default, skip_serializing_if = "Launch::is_local")]
    #[schemars(extend("x-outside-id" = true))]
    pub launch: Launch,
    /// Removed before a `Recipe` is built. It is here only for the schema.
    #[serde(skip_serializing)]
    #[schemars(description = "Runs the recipe once for each combination of its axes' values. An axis is a \
                       dotted recipe key in quotes, and each trial overrides that key with one of its values.")]
    #[expect(dead_code)]
    sweep: Option<SweepConfig>,
    /// Set if it was read from a run's folder.
    #[serde(skip)]
    pub(super) record: Option<Record>,
}

/// What a run's folder says about the recipe in it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub format: u32,
    /// The keys that the run left at a default which has changed since, with their values then.
    pub implied: BTreeMap<String, serde_json::Value>,
}

/// A recipe serialized for another process.
#[derive(Serialize, Deserialize)]
struct Message {
    #[serde(flatten)]
    recipe: Recipe,
    record: Option<Record>,
}

impl Recipe {
    /// Whether the target writes all the answers greedily and in this process, from the very states that training reads.
    pub fn has_greedy_answers(&self) -> bool {
        self.data.kinds().all(|kind| matches!(kind, DataKind::Prompts(prompts) if prompts.temperature == 0.0))
            && self
                .target
                .as_ref()
                .is_some_and(|target| target.states_dtype.is_none() && target.server.is_none())
    }

    /// The server that writes the answers in its target's place.
    pub fn server(&self) -> Option<&ServerConfig> {
        self.target.as_ref()?.server.as_ref()
    }

    /// For another process, with its paths as they are.
    pub fn text(&self) -> Result<String> {
        let message = Message { recipe: self.clone(), record: self.record.clone() };
        toml::to_string(&message).map_err(|error| Error::failed(error.to_string()))
    }

    pub fn from_text(text: &str) -> Result<Self> {
        let Message { recipe, record } =
            toml::from_str(text).map_err(|error| Error::input(error.message()))?;
        Ok(Self { record, ..recipe })
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    /// Each key that names a model or a tokenizer, with its value.
    pub fn models_mut(&mut self) -> Vec<(String, &mut String)> {
        let mut named =
            Vec::from_iter(self.target.as_mut().map(|target| ("target.source".into(), &mut target.source.0)));
        named.extend(self.model.sources_mut().map(|(key, name)| (format!("model.{key}"), name)));
        named.extend(self.data.kind.tokenizer_mut().map(|name| ("data.tokenizer".into(), name)));
        for (index, entry) in self.data.mix.iter_mut().enumerate() {
            named.extend(
                entry.data.kind.tokenizer_mut().map(|name| (format!("data.mix.{index}.tokenizer"), name)),
            );
        }
        named
    }

    /// Whether it names a recipe that has yet to run, so that its id is not known.
    pub fn awaits_parent(&self, store: &Store) -> bool {
        self.clone().models_mut().iter().any(|(_, name)| store.stand_in(name).is_some())
    }

    pub fn eval_batch_size(&self) -> usize {
        self.eval.batch_size.unwrap_or(self.train.batch_size)
    }
}
