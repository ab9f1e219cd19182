//! The typed graph: a recipe's parts, wired and checked before anything heavy starts. The pipeline
//! is built from it and from nothing else.

mod checks;
mod estimate;
mod export;
mod models;
mod optimizers;
mod pipeline;
mod prepare;
mod record;
mod supply;
#[cfg(test)]
mod tests;
mod wiring;

use serde_json::json;

pub use estimate::Estimate;
pub use export::{export, merge};
use models::Models;
pub use record::pin;
use supply::{Files, Input};
pub use wiring::Node;
use wiring::{Phase, Port, Wiring};

use crate::error::{Error, Result};
use crate::eval::EvalConfig;
use crate::loss::Term;
use crate::model::{Plan, Pruning};
use crate::ops::{Backend, ParamSpec};
use crate::optim::Group;
use crate::ranks;
use crate::recipe::Recipe;
use crate::recipe::launch::Slurm;
use crate::stages::{self, Census, Rank};
use crate::store::{Store, hash};
use crate::train::checkpoint::Checkpoint;
use crate::types::Flow;

pub struct Graph {
    pub recipe: Recipe,
    /// A hash of the recipe and of its inputs' contents.
    pub id: String,
    pub groups: Vec<Group>,
    /// How many processes train it.
    pub ranks: usize,
    wiring: Wiring,
    store: Store,
    backend: Backend,
    models: Models,
    training: Input,
    /// From `eval.path`. A holdout is part of `training`.
    held_out: Option<Input>,
    layers: Layers,
    /// How many tokens it proposes in an evaluation.
    draft_tokens: usize,
    terms: Vec<(&'static str, Box<dyn Term>)>,
    from: Option<Checkpoint>,
}

enum Layers {
    Known(Vec<usize>),
    Pending(Rank),
}

impl Graph {
    pub fn new(mut recipe: Recipe, store: &Store) -> Result<Self> {
        if recipe.train.steps.is_none() && recipe.train.epochs.is_none() {
            return Err(Error::input("[train] does not say how long to train")
                .hint("set `steps` or `epochs`")
                .key("train"));
        }
        let backend = recipe.train.backend()?;
        let from = recipe.train.from.as_ref().map(|from| Checkpoint::open(from.as_ref())).transpose();
        let from = from.map_err(|error| error.key("train.from"))?;
        // The record names the checkpoint itself, since its run may gain newer ones.
        recipe.train.from = from.as_ref().map(|from| from.folder.to_string_lossy().into());
        let (training, held_out) = Files::find(&recipe, store)?;
        let tokenizer = stages::tokenizer(&recipe.data.kind, store, &training.files)?;
        let (models, mut wiring) = (Models::open(&recipe, store, tokenizer)?, Wiring::default());
        models.wire(&mut wiring)?;
        let mut wire = |files: Files| files.wire(&recipe, &models, store, &backend, &mut wiring);
        let (training, held_out) = (wire(training)?, held_out.map(wire).transpose()?);
        let layers = match *models.plan.blueprint.pruning() {
            Pruning::Listed(ref layers) => Layers::Known(layers.clone()),
            Pruning::Ranked { keep, samples } => {
                let (repository, data) = (
                    models.plan.blueprint.repository().clone(),
                    json!([training.supply.key(), recipe.data.holdout]),
                );
                Layers::Pending(Rank { repository, data, samples, keep, backend: backend.clone() })
            }
        };
        let (id, groups, store, terms) = (String::new(), Vec::new(), store.clone(), recipe.loss.terms());
        let asked = recipe.eval.speculative.as_ref().and_then(|config| config.draft_tokens);
        let draft_tokens = models.plan.blueprint.drafting().count(asked, &store.monitor);
        let ranks = recipe.launch.slurm().map_or(ranks::world().count, Slurm::ranks);
        let mut graph = Self {
            recipe,
            ranks,
            id,
            groups,
            wiring,
            store,
            backend,
            models,
            training,
            held_out,
            layers,
            draft_tokens,
            terms,
            from,
        };
        graph.wire_model()?;
        if graph.recipe.train.steps != Some(0) {
            graph.wire_training()?;
        }
        graph.wire_evaluation()?;
        graph.check_target_is_used()?;
        graph.check_position()?;
        graph.check_from()?;
        graph.check_expectations()?;
        graph.warn_of_leaks();
        graph.id = match graph.recipe.recorded_identity() {
            Some((id, settings)) if graph.identify(settings.clone()) == id => id.into(),
            _ => graph.identify(graph.recipe.identity()),
        };
        Ok(graph)
    }

    pub fn nodes(&self) -> &[Node] {
        &self.wiring.0
    }

    /// The number of parameters, and of those that train.
    pub fn parameters(&self) -> (usize, usize) {
        let count = |specs: &[ParamSpec]| specs.iter().map(ParamSpec::count).sum();
        (count(&self.models.plan.blueprint.specs()), count(&self.models.plan.trained))
    }

    pub fn evaluates(&self) -> bool {
        self.wiring.0.iter().any(|node| node.phase == Phase::Evaluation)
    }

    fn wire_model(&mut self) -> Result<()> {
        let mut needs = vec![Flow::Samples];
        if let Layers::Pending(rank) = &self.layers {
            let kept = rank.cached();
            let detail =
                kept.as_ref().map_or(format!("by importance, on {} samples", rank.samples), |kept| {
                    format!("by importance: {kept:?}")
                });
            self.wiring.add("prune rank", Phase::Stage, detail, &needs, &[Flow::KeptLayers.into()])?.cached =
                Some(kept.is_some());
            needs.push(Flow::KeptLayers);
        }
        let Plan { blueprint, vocabulary_size, .. } = &self.models.plan;
        let (dimensions, drafting) = (blueprint.dimensions(), blueprint.drafting());
        if let Some(size) = *vocabulary_size {
            let inherits = self.from.is_some() || self.models.plan.warm.is_some();
            let detail =
                if inherits { "that of the first weights, if they have one" } else { "the commonest labels" };
            let (cached, port) =
                (self.census().is_cached(), Port { vocab: Some(size), ..Flow::DraftVocabulary.into() });
            self.wiring
                .add("model vocabulary", Phase::Stage, detail.into(), &[Flow::Samples], &[port])?
                .cached = (!inherits).then_some(cached);
            needs.push(Flow::DraftVocabulary);
        }
        needs.extend((!drafting.taps.is_empty()).then_some(Flow::TargetFeatures));
        self.check_context()?;
        if self.recipe.data.kind.needs().contains(&Flow::AudioInput) {
            self.models.check_audio()?;
            needs.push(Flow::AudioInput);
        }
        let (width, vocab) = (Some(dimensions.width), vocabulary_size.or(Some(dimensions.vocab)));
        let mut gives = vec![Port { flow: Flow::Predictions, width, vocab }];
        // What only some recipes read is shown only in those.
        let compared = self.terms.iter().any(|(_, term)| term.needs().contains(&Flow::PredictedFeatures));
        let alike = self.models.target.as_ref().is_some_and(|target| Some(target.decoder.width) == width);
        gives.extend((compared && alike).then(|| Port { width, ..Flow::PredictedFeatures.into() }));
        gives.extend(blueprint.routes().then(|| Port::from(Flow::RouterStatistics)));
        let mixed = self.recipe.train.scheduled_sampling.is_some();
        gives.extend((mixed && drafting.reads_predictions).then(|| Port::from(Flow::TokenInputs)));
        self.wiring.add("model", Phase::Step, blueprint.describe(), &needs, &gives).map(drop)
    }

    fn census(&self) -> Census {
        let data = json!([self.training.supply.key(), self.recipe.identity()["data"]]);
        Census::new(&self.store, data, self.models.plan.vocab)
    }

    /// The metrics that every evaluation gives.
    fn measured(&self) -> Vec<String> {
        let (drafting, has_target) = (self.models.plan.blueprint.drafting(), self.models.target.is_some());
        let mut names = self.recipe.eval.measured(
            &drafting,
            self.draft_tokens,
            has_target,
            self.recipe.train.ema.is_some(),
        );
        names.extend(self.models.plan.blueprint.routes().then(|| "eval.experts_in_use".into()));
        names.extend(self.models.plan.vocabulary_size.map(|_| "eval.vocabulary_coverage".into()));
        names
    }

    fn wire_training(&mut self) -> Result<()> {
        if let Some(sampling) = self.recipe.train.scheduled_sampling {
            sampling.check(self.models.plan.blueprint.carries())?;
            let detail = format!("{} of the inputs", sampling.token_fraction);
            self.wiring.add("train.scheduled_sampling", Phase::Step, detail, &[Flow::TokenInputs], &[])?;
        }
        for (name, term) in &self.terms {
            let needs = Vec::from_iter([Flow::Predictions].into_iter().chain(term.needs()));
            self.wiring.add(
                &format!("loss.{name}"),
                Phase::Step,
                format!("weight {}", term.weight()),
                &needs,
                &[Flow::Gradients.into()],
            )?;
        }
        if self.terms.iter().all(|(_, term)| term.weight() == 0.0) {
            let hint = "add a term such as [loss.cross_entropy], with a weight above 0";
            return Err(Error::input("[loss] has no term with any weight").hint(hint).key("loss"));
        }
        self.groups = optimizers::assign(self.recipe.optimizer.as_ref(), &self.models.plan.trained)?;
        for Group { name, rule, specs } in &self.groups {
            let detail = format!("lr {:e}, {} tensors", rule.lr(), specs.len());
            self.wiring.add(&format!("optimizer.{name}"), Phase::Step, detail, &[Flow::Gradients], &[])?;
        }
        Ok(())
    }

    fn wire_evaluation(&mut self) -> Result<()> {
        let (config, has_target) = (&self.recipe.eval, self.models.target.is_some());
        let reads = [Flow::HeldOutSamples, Flow::Predictions];
        if self.held_out.is_some() || self.recipe.data.holdout.is_some() {
            let needs = Vec::from_iter(reads.into_iter().chain(has_target.then_some(Flow::TargetStates)));
            let detail = if has_target { "loss and top-1 agreement" } else { "loss" };
            self.wiring.add("eval", Phase::Evaluation, detail.into(), &needs, &[])?;
        }
        if config.speculative.is_some() {
            let (detail, needs) =
                (format!("{} draft tokens", self.draft_tokens), [reads[0], reads[1], Flow::TargetDecoding]);
            self.wiring.add("eval.speculative", Phase::Evaluation, detail, &needs, &[])?;
        }
        if let Some(best) = &config.best {
            let metric = best.minimize.clone().or(best.maximize.clone()).unwrap_or_default();
            self.wiring.add("eval.best", Phase::Evaluation, format!("by {metric}"), &reads, &[])?;
            best.check(&self.measured())?;
        }
        Ok(())
    }

    pub fn samples_per_step(&self) -> usize {
        self.recipe.train.samples_per_step(self.ranks)
    }

    /// Whether the split of a step into micro-batches and ranks changes its result.
    pub fn split_matters(&self) -> bool {
        self.recipe.train.has_second_pass() || self.models.plan.blueprint.carries()
    }

    fn identify(&self, settings: serde_json::Value) -> String {
        let EvalConfig { batches, .. } = self.recipe.eval;
        let mut identity = json!({
            "recipe": settings,
            "samples_per_step": self.samples_per_step(),
            "samples_per_evaluation": batches.map(|batches| batches.saturating_mul(self.recipe.eval_batch_size())),
            "evaluation_batch": self.models.plan.blueprint.carries().then(|| self.recipe.eval_batch_size()),
            "target": self.models.target.as_ref().map(|target| target.hash()),
            "model": self.models.plan.blueprint.hash(),
            "init": self.models.plan.warm.as_ref().map(|warm| warm.hash()),
            "micro_batch": self.split_matters().then_some(self.recipe.train.batch_size),
            "ranks": (self.split_matters() && self.ranks > 1).then_some(self.ranks),
            "data": self.training.identity(),
            "tokenizer": self.models.tokenizer.as_ref().map(|(_, hashes)| hashes),
            "held_out": self.held_out.as_ref().map(Input::identity),
            "from": self.from.as_ref().map(|from| &from.checksum),
        });
        // What a run does not use leaves no trace, so that new kinds of input keep earlier ids.
        identity.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        hash::of_json(&identity)[..12].into()
    }
}
