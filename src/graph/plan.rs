//! A recipe that has been wired and checked: all that is known of a run before it starts.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use serde_json::{Value, json};

use super::nodes::agreement::AgreementNode;
use super::nodes::evaluation::Evaluations;
use super::nodes::model::ModelOutputs;
use super::nodes::sources::Sources;
use super::nodes::split::SplitOutputs;
use super::nodes::{Input, Models};
use super::parent::Parent;
use super::wiring::{Graph, Node, Output, Phase};
use crate::cost::Cost;
use crate::data::{Order, Sampler};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::eval::{metric_names, tasks, test_metric_names};
use crate::io::{Store, hash};
use crate::loss::NamedTerm;
use crate::models::{LogitsSettings, Vocabulary, WeightPrecision};
use crate::ops::{self, Backend, ParamSpec};
use crate::optim::ParamGroup;
use crate::random::Key;
use crate::recipe::Recipe;
use crate::results::{RESULTS, SUMMARY_METRICS};
use crate::stages::{AGREEMENT, States};
use crate::teacher::Teacher;
use crate::train::checkpoint::Origin;
use crate::train::step;
use crate::train::trainer::SMOOTHED_LOSS;

/// The process-wide context in which recipes are planned and run.
#[derive(Clone)]
pub struct Environment {
    pub store: Store,
    pub ranks: Ranks,
    /// The commit that the program was built from.
    pub commit: Option<&'static str>,
    /// The folder that the user chose for the run.
    pub out: Option<PathBuf>,
    /// Whether a run is refused once its samples show that it will not fit in memory.
    pub checks_memory: bool,
    /// How many runs are expected to share its stages, as a sweep's trials do.
    pub sharing_runs: usize,
}

impl Environment {
    pub fn new(store: Store, ranks: Ranks, commit: Option<&'static str>) -> Self {
        Self { store, ranks, commit, out: None, checks_memory: false, sharing_runs: 1 }
    }
}

pub struct Plan {
    pub recipe: Recipe,
    /// A hash of the recipe and of its inputs' contents.
    pub id: String,
    /// How many processes are to train it.
    pub world_size: usize,
    pub environment: Environment,
    pub backend: Backend,
    pub graph: Graph,
    pub models: Models,
    pub sources: Sources,
    /// One for each source of `[data]`.
    pub training: Vec<Input>,
    /// From `eval.path`. A holdout is part of `training`.
    pub held_out: Option<Input>,
    pub test: Option<Input>,
    pub split: SplitOutputs,
    pub(super) logits: LogitsSettings,
    pub model: ModelOutputs,
    pub terms: Vec<NamedTerm>,
    pub groups: Vec<ParamGroup>,
    pub evaluations: Evaluations,
    pub agreement: Option<AgreementNode>,
    pub from: Option<Parent>,
    /// The remaining cost of storing the target's hidden states.
    pub(super) states_cost: Cell<Cost>,
}

impl Plan {
    pub fn nodes(&self) -> &[Node] {
        &self.graph.0
    }

    pub fn default_folder(&self) -> PathBuf {
        [RESULTS, self.recipe.name(), &self.id].iter().collect()
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.training.iter().chain(&self.held_out).chain(&self.test)
    }

    /// The folders in the cache that it reads from while it runs.
    pub fn stage_folders(&self) -> Vec<PathBuf> {
        let tokenizer = PathBuf::from(&self.models.tokenizer_source().name);
        let is_stage =
            tokenizer.parent() == std::path::absolute(self.environment.store.stages()).ok().as_deref();
        self.inputs().flat_map(Input::folders).chain(is_stage.then_some(tokenizer)).collect()
    }

    /// The number of parameters, and of those that train.
    pub fn parameters(&self) -> (usize, usize) {
        let count = |specs: &[ParamSpec]| specs.iter().map(ParamSpec::count).sum();
        (count(&self.models.model.spec.tensors()), count(&self.models.model.trained))
    }

    /// The CPU instructions that matmuls use, for each low-precision dtype of the run.
    pub fn matmul_paths(&self) -> BTreeMap<String, String> {
        let mut paths = BTreeMap::new();
        let mut bases = self.models.target.iter().chain(self.models.model.spec.base());
        if !self.backend.is_gpu() && self.backend.bf16 {
            paths.insert("bf16".into(), ops::bf16_path());
        }
        if !self.backend.is_gpu() && bases.any(|base| base.precision == WeightPrecision::Int8) {
            paths.insert("int8".into(), ops::int8_path().into());
        }
        paths
    }

    pub fn evaluates(&self) -> bool {
        !self.evaluations.parts.is_empty() || self.test.is_some()
    }

    /// For each input on which they can be stored, the target's hidden states.
    pub fn states(&self) -> impl Iterator<Item = &Rc<States>> {
        self.inputs().filter_map(|input| Some(&input.states.as_ref()?.0))
    }

    /// Whether training reads all the target's hidden states from the cache.
    pub fn stores_states(&self) -> bool {
        self.states().next().is_some() && self.states().all(|states| states.is_on.get())
    }

    /// Whether each label is the argmax of the teacher's logits in training.
    pub fn labels_are_argmax(&self) -> bool {
        self.recipe.has_greedy_answers() && self.logits.in_effect(0.0).is_none()
    }

    /// The teacher for training steps, with only as many layers as they read.
    pub fn step_teacher(&self) -> Option<Output<Rc<dyn Teacher>>> {
        let teachers = [&self.sources.teacher, &self.sources.features].into_iter().flatten();
        teachers.filter_map(|teacher| self.graph.read_in(Phase::Step, teacher)).next()
    }

    /// What the evaluations read of the target.
    pub fn read_by_evaluations<T>(&self, output: &Option<Output<T>>) -> Option<Rc<dyn Fn() -> Result<T>>> {
        Some(self.graph.read_in(Phase::Evaluation, output.as_ref()?)?.work)
    }

    pub fn key(&self, purpose: &str) -> Key {
        Key::new(self.recipe.seed).purpose(purpose)
    }

    pub fn seq_len(&self) -> usize {
        self.models.seq_len(&self.recipe)
    }

    pub fn samples_per_step(&self) -> usize {
        self.recipe.train.samples_per_step(self.world_size)
    }

    /// Whether the split of a step into micro-batches and ranks changes its result.
    pub fn split_matters(&self) -> bool {
        self.recipe.train.policy().depends_on_split() || self.models.model.spec.is_recurrent()
    }

    /// The sampler over `count` training samples.
    pub fn sampler(&self, count: usize) -> Result<Sampler> {
        let Recipe { data, train, .. } = &self.recipe;
        // With no data it is never asked for a sample.
        let count = count.max(usize::from(data.kind.is_none()));
        let order = if data.mix.is_empty() { data.order } else { Order::Sequential };
        let sampler = Sampler::new(order, count, self.samples_per_step(), data.drop_last, self.key("order"))?;
        if !data.mix.is_empty() {
            return Ok(sampler.with_running_index());
        }
        // A recurrent state passes from each micro-batch to the next, and so must each row's text.
        let is_recurrent = self.models.model.spec.is_recurrent();
        Ok(if is_recurrent { sampler.in_streams(train.batch_size * self.world_size) } else { sampler })
    }

    /// The sampler that the run will have, given each source's number of samples before its holdout is
    /// removed.
    pub fn expected_sampler(&self, samples: &[usize]) -> Result<Sampler> {
        let data = &self.recipe.data;
        let drawn = data
            .sources()
            .into_iter()
            .zip(samples)
            .enumerate()
            .filter(|(index, _)| data.weight(*index) > 0.0);
        self.sampler(drawn.map(|(_, (source, &count))| source.remainder(count)).sum::<Result<_>>()?)
    }

    /// What its checkpoints belong to.
    pub fn origin(&self, layers: Vec<usize>, vocabulary: Option<Vocabulary>) -> Origin {
        let Models { model, tokenizer, .. } = &self.models;
        let named = tokenizer.as_ref().filter(|_| model.spec.files().is_from_scratch());
        let tokenizer = named.map(|(_, hashes)| hash::of_json(&json!(hashes)));
        Origin { run: self.id.clone(), source: model.frozen_origin(), layers, tokenizer, vocabulary }
    }

    /// Identifies its stages, unless all are cached.
    pub fn pending_stages(&self) -> Option<String> {
        let pending = Vec::from_iter(
            self.nodes().iter().filter(|node| node.cached == Some(false)).map(|node| &node.key),
        );
        (!pending.is_empty()).then(|| hash::of_json(&json!(pending)))
    }

    /// The metrics that its summary will hold.
    pub fn metrics(&self) -> Vec<String> {
        let always = [step::LOSS, SMOOTHED_LOSS, step::ACCURACY, step::GRAD_NORM, step::LR];
        let mut known = Vec::from(always.map(|metric| metric.name.to_owned()));
        known.extend(self.terms.iter().map(|(name, _)| step::TERM.of(name)));
        if self.groups.len() > 1 {
            known.extend(self.groups.iter().map(|group| step::OPTIMIZER_LR.of(group.name)));
        }
        let Evaluations { setup, parts, .. } = &self.evaluations;
        known.extend(setup.has_experts.then(|| step::EXPERTS_IN_USE.name.into()));
        known.extend(metric_names(parts, setup, self.recipe.train.ema.is_some()));
        known.extend(self.evaluations.test.iter().flat_map(|(_, parts)| test_metric_names(parts, setup)));
        let of_tasks = setup
            .config
            .tasks
            .iter()
            .filter(|_| setup.has_target)
            .flat_map(|(name, task)| tasks::metric_names(name, &task.kind));
        known.extend(of_tasks.filter_map(|name| tasks::of_target(&name)));
        known.extend(self.agreement.as_ref().map(|_| AGREEMENT.name.into()));
        known.extend(SUMMARY_METRICS.map(|metric| metric.name.to_owned()));
        known
    }

    /// The nodes whose revision has been raised.
    pub fn revisions(&self) -> BTreeMap<String, u32> {
        self.nodes()
            .iter()
            .filter(|node| node.revision > 1)
            .map(|node| (node.name.clone(), node.revision))
            .collect()
    }

    /// The keys that the recipe leaves unset and whose defaults are derived, with their derived values.
    pub fn resolved(&self) -> BTreeMap<String, Value> {
        // A recipe with an earlier release's defaults is stored as that release stored it.
        if !self.recipe.released_defaults().is_empty() {
            return BTreeMap::new();
        }
        let Recipe { prune, data, schedule, .. } = &self.recipe;
        let setup = &self.evaluations.setup;
        // The sources of a mixture would inherit it.
        let seq_len = data.mix.is_empty().then(|| self.seq_len());
        let tables = [
            ("model", self.models.model.spec.resolved()),
            ("prune", prune.as_ref().map(|prune| prune.resolved()).unwrap_or_default()),
            ("lora", json!({ "alpha": self.models.model.spec.lora().map(|lora| lora.alpha) })),
            ("data", json!({ "seq_len": seq_len, "stride": data.kind.windows().and(seq_len) })),
            ("schedule", json!({ "warmup_steps": schedule.warmup_fraction.is_none().then_some(0) })),
            ("eval", json!({ "batch_size": setup.batch_size })),
            (
                "eval.speculative",
                json!({ "draft_tokens": setup.draft_tokens, "max_new_tokens": setup.max_new_tokens }),
            ),
        ];
        let each = tables.iter().flat_map(|(table, values)| {
            values
                .as_object()
                .into_iter()
                .flatten()
                .map(move |(key, value)| (format!("{table}.{key}"), value.clone()))
        });
        self.recipe.left_open(each.collect())
    }

    /// The recorded id of a stored recipe whose inputs are unchanged. A newer revision of an evaluation
    /// changes no weights, so the run keeps its id, unless that evaluation chooses the best checkpoint.
    pub(super) fn recorded_id(&self) -> Option<String> {
        let (id, settings) = self.recipe.recorded_identity()?;
        let mut of_training = self.revisions();
        if !self.evaluations.chooses_by_revised() {
            of_training.retain(|part, _| {
                self.nodes().iter().any(|node| node.name == *part && node.phase != Phase::Evaluation)
            });
        }
        let mut ids =
            [self.revisions(), of_training].into_iter().map(|own| self.identify(settings.clone(), own));
        ids.find(|own| own == id)
    }

    /// The id of a run with these `settings` and `revisions`, and this plan's inputs.
    pub(super) fn identify(&self, settings: Value, revisions: BTreeMap<String, u32>) -> String {
        let Models { target, model, tokenizer } = &self.models;
        let Recipe { data, train, eval, .. } = &self.recipe;
        let eval_batch_size = self.recipe.eval_batch_size();
        let labelling = data.prompts().map(|prompts| prompts.temperature).fold(0.0, f64::max);
        let mut sources = self.training.iter().zip(data.kinds()).map(|(input, kind)| input.identity(kind));
        let max_temperature =
            eval.speculative.as_ref().map_or(labelling, |own| own.temperature.max(labelling));
        let mut identity = json!({
            "recipe": settings,
            "samples_per_step": self.samples_per_step(),
            "samples_per_evaluation": eval.batches.map(|batches| batches.saturating_mul(eval_batch_size)),
            "evaluation_batch": model.spec.is_recurrent().then_some(eval_batch_size),
            "target": target.as_ref().map(|target| target.identity()),
            "model": model.spec.identity(),
            "init": model.warm.as_ref().map(|warm| warm.hash()),
            "micro_batch": self.split_matters().then_some(train.batch_size),
            "ranks": (self.split_matters() && self.world_size > 1).then_some(self.world_size),
            "data": if data.mix.is_empty() { sources.next() } else { Some(sources.collect()) },
            "tokenizer": tokenizer.as_ref().map(|(_, hashes)| hashes),
            "held_out": self.held_out.as_ref().map(|input| input.identity(&data.kind)),
            "test": self.test.as_ref().map(|input| input.identity(&data.kind)),
            "tasks": (!eval.tasks.is_empty()).then(|| Value::from_iter(self.evaluations.tasks.files.values().map(|own| own.identity()))),
            "from": self.from.as_ref().map(|from| &from.checksum),
            "revisions": Some(revisions).filter(|raised| !raised.is_empty()),
            "logits": self.logits.in_effect(max_temperature),
        });
        // Unused fields are dropped, so that adding a new kind of input does not change existing ids.
        if let Some(fields) = identity.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        hash::of_json(&identity)[..12].into()
    }
}
