//! From a recipe to its plan: each table adds its nodes, which read those of the tables before it.

use super::checks::{self, point_to_alternatives};
use super::nodes::data::{self, Files};
use super::nodes::evaluation::Evaluations;
use super::nodes::model::ModelInputs;
use super::nodes::{Input, Models, training};
use super::plan::{Environment, Plan};
use super::wiring::{Graph, Port};
use crate::data::DataKind;
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::recipe::Recipe;
use crate::recipe::launch::Slurm;
use crate::stages::{Request, open_tokenizer};
use crate::train::checkpoint::Checkpoint;

/// It reads configs and hashes, and no weights.
pub fn plan(mut recipe: Recipe, environment: &Environment) -> Result<Plan> {
    let Environment { store, ranks, .. } = environment;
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
    let (training, held_out) =
        Files::find(&recipe, store).map_err(|error| point_to_alternatives(error, &recipe))?;
    let tokenizer = match &recipe.data.kind {
        DataKind::Text(config) => open_tokenizer(config, store, &training.files)?,
        _ => None,
    };
    let models =
        Models::open(&recipe, store, tokenizer).map_err(|error| point_to_alternatives(error, &recipe))?;

    let mut graph = Graph::default();
    let sources = models.add_to(&mut graph, &backend);
    let vocab = models.model.vocab;
    let request = |Files { table, files, selection }: Files| Request {
        table,
        files,
        selection,
        store: store.clone(),
        seq_len: models.seq_len(&recipe),
        vocab,
        seed: recipe.seed,
        backend: backend.clone(),
        ranks: ranks.clone(),
        model_files: models.processor().0.clone(),
        audio: models.processor().1.cloned(),
        target: models.target.clone(),
        tokenizer: models.tokenizer.as_ref().map(|(source, _)| source.clone()),
    };
    let (training, all_samples) = Input::add_to(&mut graph, &recipe.data.kind, request(training), &sources)?;
    let (samples, mut held_out_samples) = data::split(&mut graph, &recipe, vocab, all_samples);
    let held_out = held_out.map(|files| {
        let (input, work) = Input::add_to(&mut graph, &recipe.data.kind, request(files), &sources)?;
        held_out_samples =
            Some(graph.last().gives(Port { vocab: Some(vocab), ..Flow::HeldOutSamples.into() }, work));
        Ok::<_, Error>(input)
    });
    let held_out = held_out.transpose()?;

    let evaluations = Evaluations::new(&recipe, &models, held_out_samples, &store.monitor);
    checks::check_context(&recipe, &models, &store.monitor)?;
    let inputs = ModelInputs {
        recipe: &recipe,
        models: &models,
        sources: &sources,
        data: &training,
        samples: &samples,
        from: from.as_ref(),
        store,
        backend: &backend,
    };
    let model = inputs.add_to(&mut graph)?;
    let groups = match recipe.train.steps {
        Some(0) => Vec::new(),
        _ => training::add_to(
            &mut graph,
            &recipe,
            &models.model,
            &[&sources.offers[..], &model.offers].concat(),
        )?,
    };
    evaluations.add_to(&mut graph, &recipe, &sources, &model, &store.monitor)?;

    let mut plan = Plan {
        id: String::new(),
        world_size: recipe.launch.slurm().map_or(ranks.world_size, Slurm::ranks),
        environment: environment.clone(),
        terms: recipe.loss.parts(),
        recipe,
        backend,
        graph,
        models,
        sources,
        training,
        held_out,
        samples,
        model,
        groups,
        evaluations,
        from,
    };
    checks::check(&plan)?;
    plan.id = match plan.recipe.recorded_identity() {
        Some((id, settings)) if plan.identify(settings.clone()) == id => id.into(),
        _ => plan.identify(plan.recipe.identity()),
    };
    Ok(plan)
}
