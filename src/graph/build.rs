//! From a recipe to its plan: each table adds its nodes, which read those of the tables before it.

use super::checks::{self, point_to_alternatives};
use super::nodes::agreement::AgreementNode;
use super::nodes::evaluation::Evaluations;
use super::nodes::files::Files;
use super::nodes::model::ModelInputs;
use super::nodes::split::{self, SplitOutputs};
use super::nodes::tasks::{self, Tasks};
use super::nodes::{self, Input, Models, training};
use super::parent::Parent;
use super::plan::{Environment, Plan};
use super::states;
use super::wiring::{Graph, Port};
use crate::data::DataConfig;
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::recipe::Recipe;
use crate::recipe::launch::Slurm;
use crate::stages::{Request, open_tokenizer};

const MAX_SAMPLES_PER_STEP: usize = 10_000_000;

/// Builds and checks the graph of a recipe. It reads configs and hashes files, but loads no weights.
pub fn plan(mut recipe: Recipe, environment: &Environment) -> Result<Plan> {
    let Environment { store, ranks, .. } = environment;
    if recipe.train.steps.is_none() && recipe.train.epochs.is_none() {
        return Err(Error::input("[train] does not say how long to train")
            .hint("set `steps` or `epochs`")
            .key("train"));
    }
    let world_size = recipe.launch.slurm().map_or(ranks.world_size, Slurm::ranks);
    if recipe.train.samples_per_step(1).saturating_mul(world_size) > MAX_SAMPLES_PER_STEP {
        return Err(Error::input("a step has more than the limit of 10,000,000 samples")
            .hint("lower `batch_size` or `accumulate`")
            .key("train.accumulate"));
    }
    checks::check_mixture(&recipe.data)?;
    checks::check_no_data(&recipe)?;
    let backend = recipe.train.backend()?;
    let from = Parent::open(&recipe, environment.out.as_deref())?;
    // The record names the checkpoint itself, since its run may gain newer ones.
    recipe.train.from = from.as_ref().map(|from| from.path.to_string_lossy().into());
    let (mut training, [held_out, test]) =
        Files::find(&recipe, store).map_err(|error| point_to_alternatives(error, &recipe))?;
    split::resolve_defaults(&mut recipe, &mut training, [held_out.as_ref(), test.as_ref()], &store.monitor)?;
    let corpora =
        training.iter().zip(recipe.data.sources()).filter_map(|(files, source)| files.corpus(source));
    let tokenizer = open_tokenizer(store, &Vec::from_iter(corpora))?;
    let models =
        Models::open(&recipe, store, tokenizer).map_err(|error| point_to_alternatives(error, &recipe))?;
    models.resolve_defaults(&mut recipe);
    let logits = models.logits(&recipe)?;

    let mut graph = Graph::default();
    let sources = models.add_to(&mut graph, &recipe, &backend, &logits);
    let spec = nodes::states::spec(&recipe, &models, &backend, ranks, store)?;
    let vocab = models.model.vocab;
    let request = |Files { table, files, selection, held_out, chat_template, .. }: Files,
                   data: &DataConfig| Request {
        table,
        files,
        selection,
        held_out,
        holdout_start: None,
        chat_template,
        logits: logits.clone(),
        store: store.clone(),
        seq_len: data.seq_len.or(recipe.data.seq_len).unwrap_or(models.seq_len(&recipe)),
        vocab,
        seed: recipe.seed,
        backend: backend.clone(),
        ranks: ranks.clone(),
        model_files: models.processor().0.clone(),
        audio: models.processor().1.cloned(),
        target: models.target.clone(),
        tokenizer: models.tokenizer.as_ref().map(|(source, _)| source.clone()),
    };
    let mut add_input = |files: Files, data: &DataConfig, flow: Flow, stores: bool| {
        let corpus = files.corpus(data).filter(|_| flow == Flow::Samples);
        let holdout_start = corpus.map_or(Ok(None), |corpus| corpus.holdout_start(store))?;
        let (input, work) = Input::add_to(
            &mut graph,
            &data.kind,
            Request { holdout_start, ..request(files, data) },
            &sources,
            spec.as_ref().filter(|_| stores),
        )?;
        Ok::<_, Error>((input, graph.last().gives(Port { vocab: Some(vocab), ..flow.into() }, work)))
    };
    let each = training
        .into_iter()
        .zip(recipe.data.sources())
        .map(|(files, data)| add_input(files, data, Flow::Samples, true));
    let (training, all_samples): (Vec<_>, Vec<_>) = each.collect::<Result<_>>()?;
    // An evaluation may read only a little of a held-out stream.
    let reads_all = recipe.data.kind.windows().is_none() && recipe.eval.batches.is_none();
    let (held_out, separate) = held_out
        .map(|files| add_input(files, &recipe.data, Flow::HeldOutSamples, reads_all))
        .transpose()?
        .unzip();
    let (test, tested) =
        test.map(|files| add_input(files, &recipe.data, Flow::HeldOutSamples, false)).transpose()?.unzip();
    let split = SplitOutputs::add_to(
        &mut graph,
        &recipe,
        all_samples,
        [held_out.as_ref().zip(separate), test.as_ref().zip(tested)],
        &store.monitor,
    );

    tasks::check_samples(&recipe, &models)?;
    let tasks = Tasks::add_to(&mut graph, &recipe, &models, &sources, store)?;
    let evaluations = Evaluations::new(
        &recipe,
        &models,
        [split.held_out.clone(), split.test.clone()],
        tasks,
        &store.monitor,
    );
    checks::check_context(&recipe, &models, &store.monitor)?;
    let inputs = ModelInputs {
        recipe: &recipe,
        models: &models,
        sources: &sources,
        data: &Input::key_of(&training),
        split: &split,
        from: from.as_ref().map(|from| &from.checkpoint),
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
    let samples = split.identify(serde_json::json!([Input::key_of(&training), recipe.identity()["data"]]));
    let agreement = (!recipe.data.kind.is_none())
        .then(|| AgreementNode::add_to(&mut graph, &models, &split.samples, samples, &backend))
        .flatten();

    let mut plan = Plan {
        id: String::new(),
        world_size,
        environment: environment.clone(),
        terms: recipe.loss.parts(),
        recipe,
        backend,
        graph,
        models,
        sources,
        training,
        held_out,
        test,
        split,
        logits,
        model,
        groups,
        evaluations,
        agreement,
        from,
        states_cost: Default::default(),
    };
    checks::check(&plan)?;
    states::add_to(&mut plan);
    plan.id = plan.recorded_id().unwrap_or_else(|| plan.identify(plan.recipe.identity(), plan.revisions()));
    Ok(plan)
}
