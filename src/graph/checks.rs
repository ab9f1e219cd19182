//! Checks that concern several parts at once.

use serde_json::json;

use super::nodes::sources::TARGET;
use super::nodes::{Input, Models};
use super::plan::Plan;
use crate::data::{DataConfig, DataKind, DataPath, Order};
use crate::error::{Error, Result, suggest};
use crate::export::check_served;
use crate::flow::Flow;
use crate::generate::check_remote_settings;
use crate::io::Source;
use crate::models::{Dimensions, Pruning, WeightPrecision};
use crate::monitor::Monitor;
use crate::recipe::Recipe;
use crate::results::{self, metric};
use crate::train::step::LR;

pub(super) fn check(plan: &Plan) -> Result<()> {
    check_target_is_used(plan)?;
    check_server(plan)?;
    check_served(&plan.recipe.export.serve_with, &plan.models.model, plan.models.target.as_ref())?;
    check_position(plan)?;
    check_from(plan)?;
    check_expectations(plan)?;
    if plan.evaluates()
        && plan.recipe.lora.as_ref().is_some_and(|lora| lora.base_precision == WeightPrecision::Int8)
    {
        plan.environment.store.monitor.warn(
            "the final evaluation uses the unquantized merged model and earlier ones use the int8 \
             base, so part of the difference is quantization error",
        );
    }
    if let Some(steps) = plan.recipe.train.steps {
        warn_of_lr_jump(plan, steps);
    }
    Ok(())
}

/// Checks the data, and only then downloads the weights. Nothing is downloaded while a parent has yet to run.
pub fn check_inputs(plan: &Plan) -> Result<()> {
    check_data(plan)?;
    let download = !plan.recipe.awaits_parent(&plan.environment.store);
    plan.models.check_weights(download).map_err(|error| point_to_alternatives(error, &plan.recipe))
}

/// Finds all that can be wrong with the data before the slow stages.
pub fn check_data(plan: &Plan) -> Result<()> {
    let check = || {
        plan.expected_sampler(&plan.training.iter().map(Input::check).collect::<Result<Vec<_>>>()?)?;
        plan.held_out.iter().chain(&plan.test).try_for_each(|input| input.check().map(drop))?;
        plan.evaluations.tasks.read().map(drop)
    };
    check().map_err(|error| point_to_alternatives(error, &plan.recipe))
}

/// If a speech recipe's model or audio cannot be downloaded, adds a hint about recipes that work without
/// them.
pub(super) fn point_to_alternatives(error: Error, recipe: &Recipe) -> Error {
    let paths = match &recipe.data.path {
        Some(DataPath::One(path)) => std::slice::from_ref(path),
        Some(DataPath::Many(paths)) => paths,
        None => &[],
    };
    let datasets = paths.iter().filter_map(|path| path.strip_prefix("hf://datasets/")?.split('@').next());
    let target = recipe.target.as_ref().map(|target| target.source.0.as_str());
    let mut on_hub = datasets.chain(target.filter(|name| Source::could_be_hub_id(name)));
    let is_about_the_hub = error.0.message.contains("hub") || error.0.message.contains("download");
    let is_speech = recipe.data.needs(Flow::AudioInput);
    if !is_speech || !is_about_the_hub || !on_hub.any(|name| error.0.message.contains(name)) {
        return error;
    }
    error.also(
        "recipes/speech/whisper_distill.toml needs only a small open model, and takes your own clips with \
         --set data.path=FOLDER; recipes/voxtral_smoke.toml downloads nothing",
    )
}

/// Refuses keys that differ between a mixture's sources but must be shared, and settings that a mixture does
/// not support.
pub(super) fn check_mixture(data: &DataConfig) -> Result<()> {
    const SHARED: [&str; 8] = [
        "tokenizer",
        "tokenizer_size",
        "revision",
        "chat_template",
        "top_p",
        "top_k",
        "repetition_penalty",
        "drop_last",
    ];
    let sources = Vec::from_iter(data.mix.iter().map(|entry| json!(entry.data)));
    for (index, source) in data.mix.iter().map(|entry| &entry.data).enumerate() {
        let refuse = |key: &str, problem: &str, hint: &str| {
            Err(Error::input(problem).hint(hint).key(format!("{}.{key}", data.table(index))))
        };
        let differs = |key: &&str| {
            sources
                .iter()
                .filter_map(|other| other.get(*key))
                .any(|other| sources[index].get(*key).is_some_and(|own| own != other))
        };
        if matches!(source.kind, DataKind::Random | DataKind::None) {
            return refuse("kind", "this kind of data has no samples to mix", "remove this source");
        } else if source.order == Order::Streams {
            return refuse("order", "a mixture cannot be read in `streams`", "choose another `order`");
        } else if source.kind.windows().is_some_and(|windows| windows.start_token.is_some()) {
            return refuse("start_token", "a mixture cannot have a `start_token`", "remove `start_token`");
        } else if let Some(key) = SHARED.iter().copied().find(differs) {
            return refuse(
                key,
                &format!("the sources of a mixture must have the same `{key}`"),
                "set it once, in [data]",
            );
        }
    }
    if !data.mix.is_empty() && data.mix.iter().all(|entry| entry.weight == 0.0) {
        return Err(Error::input("no source of the mixture has any weight")
            .hint("give one a `weight` above 0")
            .key("data.mix"));
    }
    Ok(())
}

/// Refuses what a recipe with no training data cannot do.
pub(super) fn check_no_data(recipe: &Recipe) -> Result<()> {
    let needs = [
        ("train", recipe.train.steps != Some(0)),
        ("eval.path", recipe.eval.path.is_some()),
        ("eval.test", recipe.eval.test.is_some()),
        ("model.draft_vocab_size", recipe.model.draft_vocab_size.is_some()),
        ("prune", json!(recipe.prune)["by"] == "importance"),
    ];
    needs.iter().find(|(_, needs)| *needs && recipe.data.kind.is_none()).map_or(Ok(()), |(key, _)| {
        Err(Error::input(format!("`{key}` needs data, and the recipe has none"))
            .hint("add a [data] table")
            .key(*key))
    })
}

fn check_target_is_used(plan: &Plan) -> Result<()> {
    let Some(target) = &plan.models.target else { return Ok(()) };
    if plan.graph.is_read(TARGET)
        || plan.models.model.spec.base().is_some_and(|base| base.identity() == target.identity())
    {
        return Ok(());
    }
    Err(Error::input("nothing uses the [target]")
        .hint("remove it, or add something that uses it: [loss.kl], data of `kind = \"prompts\"`, or held-out data")
        .key(TARGET))
}

fn check_server(plan: &Plan) -> Result<()> {
    let Some(server) = plan.recipe.server() else { return Ok(()) };
    let data = &plan.recipe.data;
    let outcome = if data.kinds().any(|kind| matches!(kind, DataKind::Audio(_))) {
        Err(Error::input("a server answers prompts, and does not transcribe clips")
            .hint("remove [target.server]"))
    } else if data.prompts().next().is_none() {
        Err(Error::input("nothing uses the server")
            .hint("remove it, or give it data of `kind = \"prompts\"` to answer"))
    } else {
        server.base().and_then(|_| check_remote_settings(&plan.logits))
    };
    outcome.map_err(|error| error.key("target.server"))
}

pub(super) fn check_context(recipe: &Recipe, models: &Models, monitor: &Monitor) -> Result<()> {
    let seq_len = models.seq_len(recipe);
    let target = models.target.iter().map(|target| ("target", Dimensions::from(&target.decoder)));
    for (whose, size) in target
        .chain([("model", models.model.spec.dimensions())])
        .filter(|(_, size)| seq_len > size.max_positions)
    {
        let message =
            format!("`seq_len` is {seq_len}, and the {whose} was made for {} positions", size.max_positions);
        if size.learned_positions {
            return Err(Error::input(message)
                .hint("lower it: learned position embeddings cannot be extended")
                .key("data.seq_len"));
        }
        monitor.warn(message);
    }
    Ok(())
}

/// Warns if the learning rate jumps at the `train.from` checkpoint. A schedule spans the whole run, so
/// changing the number of steps moves it.
pub fn warn_of_lr_jump(plan: &Plan, steps: u64) {
    let Some((from, group)) = plan.from.as_ref().zip(plan.groups.first()) else { return };
    let step = from.checkpoint.state.progress.step;
    let logged = from.run().and_then(|run| results::series(run, LR.name).ok());
    let Some(&before) = logged.as_ref().and_then(|rates| rates.get(&step)).filter(|_| step < steps) else {
        return;
    };
    let rate = |step: u64| group.optimizer.lr() * plan.recipe.schedule.lr_multiplier(step, steps);
    if !(0.8 * before..=1.25 * before).contains(&rate(step - 1)) {
        plan.environment.store.monitor.warn(format!(
            "the learning rate jumps from {before:.2e} at step {step} to {:.2e} at step {}; docs/reference/runs.md shows how to \
             train longer",
            rate(step),
            step + 1
        ));
    }
}

/// Checks that the `train.from` checkpoint fits the model, as far as that is known before the stages run.
fn check_from(plan: &Plan) -> Result<()> {
    let (Some(from), Pruning::Listed(layers)) = (&plan.from, plan.models.model.spec.pruning()) else {
        return Ok(());
    };
    let from = &from.checkpoint;
    let vocabulary = from
        .state
        .origin
        .vocabulary
        .clone()
        .filter(|own| Some(own.len()) == plan.models.model.vocabulary_size);
    from.check_compatible(&plan.origin(layers, vocabulary), &plan.models.model.trained)
}

fn check_position(plan: &Plan) -> Result<()> {
    let (data, train) = (&plan.recipe.data, &plan.recipe.train);
    if data.kind.windows().is_some_and(|windows| windows.start_token.is_some())
        && data.order != Order::Sequential
    {
        return Err(Error::input("`start_token` works only with sequential order")
            .hint("set `order = \"sequential\"`")
            .key("data.start_token"));
    } else if data.kind.is_endless() && data.limit.is_none() && train.epochs.is_some() {
        return Err(Error::input("random data has no end, and so no epochs")
            .hint("set `steps`, or `data.limit`")
            .key("train.epochs"));
    }
    Ok(())
}

/// An expected metric must be one that the run will give.
fn check_expectations(plan: &Plan) -> Result<()> {
    let known = Vec::from_iter(plan.metrics().into_iter().filter(|name| !metric(name).is_timing));
    plan.recipe.expect.keys().find(|name| !known.contains(name)).map_or(Ok(()), |name| {
        let hint = if metric(name).is_timing {
            "timings vary between runs, so [expect] cannot check them".into()
        } else {
            suggest(name, &known)
        };
        Err(Error::input(format!("this run does not report the metric `{name}`"))
            .hint(hint)
            .key(format!("expect.{name}")))
    })
}
