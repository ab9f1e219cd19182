//! Running a plan's stages (the cached preparation before training), and deriving the sampler and the number
//! of steps from them.

use std::fs::File;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use super::leaks;
use crate::data::tokens::Windows;
use crate::data::{Dataset, Position, Sampler, Split};
use crate::error::{Error, Result};
use crate::eval::tasks::Task;
use crate::export::huggingface::fetch_side_files;
use crate::graph::{
    Environment, Plan, Teachers, check_data, check_inputs, check_memory, choose_states_mode,
    prepare_teachers, warn_of_lr_jump,
};
use crate::metric::Metrics;
use crate::models::{GenerationConfig, LogitsSettings};
use crate::recipe::Recipe;
use crate::results::{Lock, SplitRecord};
use crate::stages::{AGREEMENT, TargetScores, User};
use crate::train::checkpoint::Origin;

/// Everything that training and evaluation need from the stages.
pub struct Prepared {
    pub training: Dataset,
    pub held_out: Option<Dataset>,
    /// The held-out samples of each mixture source that has a `holdout`.
    pub held_out_by_source: Vec<Dataset>,
    pub test: Option<Dataset>,
    pub tasks: Vec<Arc<Task>>,
    /// The target's scores on the tasks, and for an int8 target its agreement with the unquantized model.
    pub target_scores: Metrics,
    pub teachers: Teachers,
    pub sampler: Sampler,
    /// The position in the data at which the first step reads.
    pub position: Position,
    pub origin: Origin,
    pub steps: u64,
    /// Locks that stop the run's stages from being deleted from the cache.
    _leases: Vec<File>,
}

/// Runs only the plan's stages, which fills the cache.
pub fn run_stages(plan: &Plan, folder: &Path) -> Result<()> {
    User::register(&plan.environment.store, &plan.id, folder, false);
    prepare(plan, folder).map(drop)
}

/// The split of each source, for `runner data`. Weights are loaded only if the target generates the answers.
pub fn prepare_data(plan: &Plan) -> Result<Rc<[Split]>> {
    plan.backend.open(&plan.environment.store)?;
    check_data(plan)?;
    plan.states().for_each(|states| states.is_on.set(false));
    (plan.split.splits)()
}

/// Runs the stages for a run in `folder`, which may be resuming.
pub fn prepare(plan: &Plan, folder: &Path) -> Result<(Prepared, SplitRecord)> {
    let Environment { store, ranks, .. } = &plan.environment;
    if ranks.world_size != plan.world_size {
        let message =
            format!("[launch] asks for {} ranks, and {} were started", plan.world_size, ranks.world_size);
        return Err(Error::input(message).hint("leave the number of tasks to [launch]").key("launch"));
    }
    ranks.agree("recipe and inputs", (plan.id.clone(), plan.backend.arithmetic()))?;
    plan.backend.open(store)?;
    let leases = plan.stage_folders().iter().filter_map(|folder| store.lease(folder)).collect();
    check_inputs(plan)?;
    choose_states_mode(plan, Lock::read(folder)?.and_then(|lock| lock.setup.states))?;
    if plan.environment.checks_memory {
        check_memory(plan, ranks.local_world_size)?;
    }
    // Download the files that the export copies now, since the hub may be unreachable by then.
    fetch_side_files(&plan.models.model.spec.files().source)?;

    let splits = (plan.split.splits)()?;
    let record = leaks::check(plan, &splits)?;
    let own = splits.iter().zip(&plan.recipe.data.mix).filter(|(_, entry)| entry.data.holdout.is_some());
    let held_out_by_source =
        own.filter_map(|(split, _)| Some(split.held_out.clone()?.first(plan.recipe.eval.limit))).collect();
    let training = plan.split.samples.get()?;
    let held_out = plan.evaluations.samples.as_ref().map(|samples| samples.get()).transpose()?;
    let sampler = plan.sampler(training.len())?;
    let skipped = skipped_steps(plan, &sampler)?;
    let position = Position { epoch: 0, offset: skipped * plan.samples_per_step() };
    let layers = (plan.model.layers)()?;
    let origin =
        plan.origin(layers, plan.model.vocabulary.as_ref().map(|vocabulary| vocabulary.get()).transpose()?);
    let steps = plan.recipe.train.total_steps(Some(sampler.steps_per_epoch())).unwrap_or(0);
    let steps = plan.recipe.train.steps.unwrap_or(steps.saturating_sub(skipped as u64).max(1));
    let warmup = plan.recipe.schedule.warmup(steps);
    if (1..warmup).contains(&steps) {
        plan.environment
            .store
            .monitor
            .warn(format!("the run ends after {steps} steps, inside its warm-up of {warmup}"));
    }
    if plan.recipe.train.steps.is_none() {
        warn_of_lr_jump(plan, steps);
    }
    if let Some(from) = plan.from.as_ref().filter(|from| !from.is_gone).map(|from| &from.checkpoint) {
        from.check_compatible(&origin, &plan.models.model.trained)?;
        let reached = from.state.progress.step;
        if (1..=reached).contains(&steps) {
            return Err(Error::input(format!(
                    "the checkpoint is at step {reached}, which leaves none of this recipe's {steps} steps to take"
                ))
                .hint("`steps` counts from the first run's start; 0 only evaluates the checkpoint")
                .key(if plan.recipe.train.steps.is_some() { "train.steps" } else { "train.epochs" }));
        }
    }
    let test = plan.split.test.as_ref().map(|samples| samples.get()).transpose()?;
    let tasks = plan.evaluations.tasks.read()?;
    let mut target_scores = target_scores(plan, &tasks)?;
    if let Some(agreement) = &plan.agreement {
        target_scores.extend([AGREEMENT.is(agreement.run()?)]);
    }
    let teachers = prepare_teachers(plan)?;
    Ok((
        Prepared {
            test,
            tasks,
            target_scores,
            teachers,
            training,
            held_out,
            held_out_by_source,
            sampler,
            position,
            origin,
            steps,
            _leases: leases,
        },
        record,
    ))
}

/// How the trained model generates text: its stop tokens, including those that the export adds, and its
/// logits processors.
pub fn generation_settings(plan: &Plan) -> Result<(Vec<u32>, LogitsSettings)> {
    let own = plan.models.model.spec.generation();
    let stop_tokens =
        [own.stop_tokens.clone(), plan.models.trained_format(&plan.recipe)?.stop_tokens].concat();
    Ok((stop_tokens, logits_settings(&plan.recipe, own)?))
}

fn logits_settings(recipe: &Recipe, generation: &GenerationConfig) -> Result<LogitsSettings> {
    let generates =
        recipe.eval.samples.is_some() || recipe.eval.tasks.values().any(|task| task.kind.writes());
    match generates && recipe.target.as_ref().is_none_or(|target| target.generation_config != Some(false)) {
        true => generation.logits_settings("a copy of the model that lacks it"),
        false => Ok(LogitsSettings::default()),
    }
}

fn target_scores(plan: &Plan, tasks: &[Arc<Task>]) -> Result<Metrics> {
    let Some(target) = plan.models.target.as_deref().filter(|_| !tasks.is_empty()) else {
        return Ok(Metrics::new());
    };
    let Environment { store, ranks, .. } = &plan.environment;
    let (tokenizer, stop_tokens) =
        (&*plan.models.generation_tokenizer(&plan.recipe)?, &target.generation.stop_tokens);
    let logits = &logits_settings(&plan.recipe, &target.generation)?;
    let stage = TargetScores { target, tokenizer, stop_tokens, logits, backend: &plan.backend, ranks, store };
    Ok(tasks.iter().map(|task| stage.run(task)).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The steps of the first epoch that `start_token` skips.
fn skipped_steps(plan: &Plan, sampler: &Sampler) -> Result<usize> {
    let Some(Windows { stride, start_token: Some(start) }) = plan.recipe.data.kind.windows() else {
        return Ok(0);
    };
    let skipped = start / stride.unwrap_or(plan.seq_len()) / plan.samples_per_step();
    if skipped >= sampler.steps_per_epoch() {
        return Err(Error::input(format!("token {start} lies past the last whole step of the data"))
            .key("data.start_token"));
    }
    Ok(skipped)
}
