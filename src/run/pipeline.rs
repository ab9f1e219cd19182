//! A run from start to end: its stages, the loop, the export, and the evaluation of the export.

use std::path::Path;

use super::prepare::{Prepared, generation_settings, prepare};
use super::{leaks, lineage, record};
use crate::data::Dataset;
use crate::data::tokenizer::Tokenizer;
use crate::error::{Error, FileContext, Result};
use crate::eval::{EvalContext, EvalPoint, Evaluator, loss, tasks, texts};
use crate::export::{Card, huggingface, peft};
use crate::graph::{Environment, Plan};
use crate::io::atomic::FolderLock;
use crate::io::{Source, atomic};
use crate::models::{self, Model, ModelPlan};
use crate::optim::Ema;
use crate::redact;
use crate::results::{
    self, ADAPTER, AVERAGED_ADAPTER, AVERAGED_MODEL, Lock, MODEL, PARAMETERS, PEAK_DEVICE_MEMORY, RECIPE,
    RunFolder, Status, Summary, TRAINED_PARAMETERS,
};
use crate::stages::User;
use crate::train::log::Log;
use crate::train::step::StepContext;
use crate::train::{self, Start, Trained, Training, checkpoint};

/// The run's summary, if it has finished in `folder` with all that the recipe asks for. Fails if the folder holds something else.
pub fn finished(plan: &Plan, folder: &Path) -> Result<Option<Summary>> {
    match Lock::read(folder)?.filter(|lock| lock.id != plan.id) {
        Some(earlier) => Err(another_run(plan, folder, &earlier)),
        None if let Some(taken) = foreign_outputs(plan, folder) => Err(Error::input(format!(
            "{} is not a run folder, and a run would write into its {taken}",
            folder.display()
        ))
        .hint("choose another folder with --out")),
        None => Ok(RunFolder::finished(folder, &plan.id)?
            .filter(|own| !(own.without_model && plan.recipe.export.model))),
    }
}

/// The name of a subfolder that this run would overwrite, if `folder` is the user's own and not a run folder.
fn foreign_outputs(plan: &Plan, folder: &Path) -> Option<&'static str> {
    let eval = &plan.recipe.eval;
    let has_lora = plan.recipe.lora.is_some();
    let own = [
        (ADAPTER, has_lora),
        (AVERAGED_ADAPTER, has_lora),
        (tasks::FOLDER, !eval.tasks.is_empty()),
        (texts::FOLDER, eval.samples.is_some()),
    ];
    own.into_iter()
        .find(|(name, writes)| *writes && folder.join(name).exists() && !results::is_run(folder))
        .map(|(name, _)| name)
}

/// If the run has finished and its `model/` is gone, marks the summary so that the next start exports it
/// again.
pub fn forget_lost_model(plan: &Plan, folder: &Path) -> Result<()> {
    let lost = finished(plan, folder)?.filter(|_| !folder.join(MODEL).exists());
    lost.map_or(Ok(()), |summary| Summary { without_model: true, ..summary }.write(folder))
}

/// The error for a folder that holds a different run: why it differs, and how to continue it.
fn another_run(plan: &Plan, folder: &Path, earlier: &Lock) -> Error {
    let place = folder.display();
    let then = earlier.setup.ranks;
    if then != plan.world_size {
        let hint = if plan.split_matters() {
            format!(
                "use {then} again: recurrent state and scheduled sampling's second pass depend on \
                 each rank's own batches"
            )
        } else {
            "to resume it, keep `batch_size` × `accumulate` × ranks, and the rest of the recipe, as they were"
                .into()
        };
        return Error::input(format!(
            "{place} holds a different run, on {then} ranks rather than {}",
            plan.world_size
        ))
        .hint(hint);
    }
    let now = record::lock(plan, folder);
    let elsewhere =
        "choose another folder with --out, or move this one away; --from continues from its weights";
    let hint = if let Some(part) = now.revised_since(earlier).find(|part| !part.starts_with("eval")) {
        format!("{part} has changed in this version of runner, and gives different results; {elsewhere}")
    } else if now.changed_inputs(earlier).is_empty() {
        let quote = |path: &Path| shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned();
        let command = format!("runner {} --out {}", quote(&folder.join(RECIPE)), quote(folder));
        format!(
            "the recipe, or a default that it relies on, has changed; `{command}` resumes that run; or {elsewhere}"
        )
    } else {
        format!("its inputs have changed; {elsewhere}")
    };
    Error::input(format!("{place} holds a different run: {}, not {}", earlier.id, plan.id)).hint(hint)
}

/// Starts or resumes the run in `path`, stopping early at the step `pause` if that is set. If the run has
/// already finished there, returns its summary.
pub fn run(plan: &Plan, path: &Path, pause: Option<u64>) -> Result<Summary> {
    let Environment { store, ranks, .. } = &plan.environment;
    let monitor = &store.monitor;
    let has_finished = || {
        let summary = finished(plan, path)?;
        ranks.agree("run folder", summary.is_some()).map(|()| summary)
    };
    if let Some(summary) = has_finished()? {
        monitor.note("this run has already finished");
        if plan.recipe.export.model && !path.join(MODEL).exists() {
            monitor.warn("its model/ is gone; `runner export` writes one from a kept checkpoint");
        }
        return Ok(summary);
    }

    // A new folder is created only after the data is prepared, so that bad data leaves no folder to block the
    // corrected recipe.
    let claim = || ranks.is_main().then(|| RunFolder::claim(path)).transpose();
    let early = if path.exists() { claim()? } else { None };
    User::register(store, &plan.id, path, false);
    let (prepared, split) = prepare(plan, path)?;
    if let Some(from) = plan.from.as_ref().filter(|from| from.is_gone && checkpoint::steps(path).is_empty()) {
        return Err(Error::input(format!(
            "{} is gone, and this run has no checkpoint of its own",
            from.path.display()
        ))
        .hint("put it back, or name another checkpoint")
        .key("train.from"));
    }
    let claimed = if early.is_some() { early } else { claim()? };
    if let Some(summary) = has_finished()? {
        return Ok(summary);
    }
    if let Some(folder) = &claimed {
        record::write(plan, folder, None)?;
        leaks::write(split, path)?;
    }
    ranks.barrier()?;
    ranks.agree("lock on the run's folder", ranks.is_main() || FolderLock::is_held(path))?;

    let from = plan.from.as_ref().filter(|from| !from.is_gone).map(|from| &from.checkpoint);
    let start = Start::find(path, &plan.id, from, prepared.position, monitor)?;
    if plan.from.is_some() && from.is_none() && !start.resumes() {
        return Err(Error::input(
            "the checkpoint that this run began from is gone, and none of its own is intact",
        )
        .key("train.from"));
    }
    ranks.agree("checkpoints", (start.progress.step, start.progress.best.is_some()))?;
    let mut summary = Summary::new(
        plan.recipe.name(),
        &plan.id,
        plan.models.model.spec.describe(),
        &prepared.origin.layers,
    );
    summary.matmul_paths = plan.matmul_paths();
    let mut run = Run { plan, prepared: &prepared, folder: path, pause, log: Log::default(), summary };
    if !ranks.is_main() {
        return run.train_and_export(start).map(|()| run.summary);
    }
    run.log = Log::open(path, start.progress.log_lines)?;
    if run.log.overview.lines < start.progress.log_lines {
        monitor.warn("metrics.jsonl has lost lines since the checkpoint was saved; resuming without them");
    }
    run.log.overview.step = start.progress.step;
    run.summary.write(path)?;
    let outcome = run.train_and_export(start);
    run.finish(outcome)
}

struct Run<'a> {
    plan: &'a Plan,
    prepared: &'a Prepared,
    folder: &'a Path,
    pause: Option<u64>,
    log: Log,
    summary: Summary,
}

impl<'a> Run<'a> {
    /// Trains, exports, and evaluates the export.
    fn train_and_export(&mut self, start: Start) -> Result<()> {
        let Self { plan, prepared, folder, pause, .. } = *self;
        let Environment { store, ranks, .. } = &plan.environment;
        let config = &plan.recipe.train;
        let has_tokenizer = plan.evaluates() && plan.evaluations.setup.has_tokenizer;
        let generates = !prepared.tasks.is_empty() || plan.recipe.eval.samples.is_some();
        let (tokenizer, settings) = match generates {
            true => (Some(plan.models.generation_tokenizer(&plan.recipe)?), generation_settings(plan)?),
            false => (
                has_tokenizer.then(|| plan.models.open_tokenizer()).transpose()?.flatten(),
                Default::default(),
            ),
        };
        let held_out = prepared.held_out.clone().unwrap_or_else(|| Dataset::new(Vec::new()));
        let evaluator = plan.evaluates().then(|| self.evaluator(&held_out, tokenizer.as_deref(), &settings));
        let model = plan.model.model.get()?;
        if ranks.is_main()
            && let Some(lineage) = lineage::of(folder)?
        {
            lineage.with_config(model.state_dict(None)?.config).write(folder)?;
        }
        let teacher = prepared.teachers.step.as_ref().map(|load| load()).transpose()?;
        let context = StepContext {
            model: &*model,
            teacher: teacher.as_deref(),
            labels_are_argmax: plan.labels_are_argmax(),
            terms: &plan.terms,
            batch_size: config.batch_size,
            accumulate: config.accumulate,
            max_norm: config.clip_norm.limit(),
            backend: &plan.backend,
            ranks,
            key: plan.key("train"),
            monitor: &store.monitor,
        };
        let training = Training {
            config,
            steps: prepared.steps,
            pause,
            context,
            groups: &plan.groups,
            schedule: &plan.recipe.schedule,
            data: &prepared.training,
            sampler: &prepared.sampler,
            evaluator: evaluator.as_ref().filter(|own| !own.evaluations.is_empty()),
            origin: &prepared.origin,
            folder,
        };
        let trained = train::train(training, start, &mut self.log)?;
        drop(teacher);
        let step = match trained {
            Trained::Finished { step, ema } if ranks.is_main() => {
                self.export(&*model, step, ema).map(|()| step)?
            }
            Trained::Finished { step, .. } => step,
            Trained::Paused(metrics) => {
                self.summary.status = Status::Paused;
                self.summary.metrics = metrics;
                return Ok(());
            }
        };
        drop(model);
        ranks.barrier()?;
        atomic::refresh(folder);
        self.summary.metrics = prepared.target_scores.clone();
        evaluator.map_or(Ok(()), |evaluator| self.evaluate_export(&evaluator, step))
    }

    fn evaluator<'b>(
        &self,
        data: &'b Dataset,
        tokenizer: Option<&'b dyn Tokenizer>,
        (stop_tokens, logits): &'b (Vec<u32>, models::LogitsSettings),
    ) -> Evaluator<'b>
    where
        'a: 'b,
    {
        let Self { plan, prepared, .. } = *self;
        let context = EvalContext {
            setup: &plan.evaluations.setup,
            data,
            teacher: None,
            engine: None,
            tokenizer,
            tasks: &prepared.tasks,
            stop_tokens,
            logits,
            moment: EvalPoint::Unlogged,
            folder: Some(self.folder).filter(|_| plan.environment.ranks.is_main()),
            timed_target: None,
            backend: &plan.backend,
            ranks: &plan.environment.ranks,
            key: plan.key("eval"),
            monitor: &plan.environment.store.monitor,
        };
        let teacher = prepared.teachers.evaluation.clone();
        let engine = plan.read_by_evaluations(&plan.sources.engine);
        Evaluator {
            evaluations: &plan.evaluations.parts,
            context,
            sources: &prepared.held_out_by_source,
            test: prepared.test.as_ref().zip(plan.evaluations.test.as_ref().map(|(_, parts)| &parts[..])),
            teacher,
            engine,
        }
    }

    fn card(&self, step: u64, summary: Option<&'a Summary>) -> Card<'a> {
        let Plan { recipe, models, .. } = self.plan;
        Card { name: recipe.name(), model: &models.model, target: models.target.as_ref(), step, summary }
    }

    fn export(&mut self, model: &dyn Model, step: u64, ema: Option<Ema>) -> Result<()> {
        let Plan { models, recipe, environment, .. } = self.plan;
        let format = models.trained_format(recipe)?;
        let config = &models.model.spec.config();
        let write = |name: &str, adapter: &str| {
            if recipe.lora.is_some() {
                let adapter = &self.folder.join(adapter);
                atomic::write_folder(adapter, |folder| {
                    peft::write(model, folder, adapter)?;
                    format.apply(&environment.store, folder, config)
                })?;
            }
            atomic::write_folder(&self.folder.join(name), |folder| {
                huggingface::write(model, folder, None)?;
                format.apply(&environment.store, folder, config)?;
                lineage::carry(self.folder, folder)
            })
        };
        write(MODEL, ADAPTER)?;
        if let Some(ema) = ema {
            ema.with_ema_weights(|| write(AVERAGED_MODEL, AVERAGED_ADAPTER))?;
            self.card(step, None).write(&self.folder.join(AVERAGED_MODEL))?;
        }
        let exported = Source::folder(&self.plan.environment.store, &self.folder.join(MODEL))?;
        self.summary.weights_sha256 = Some(models::weights_hash(&exported)?);
        self.summary.exported_step = Some(step);
        Ok(())
    }

    /// Evaluates the model as users will get it: exported, rounded to its dtype and loaded back.
    fn evaluate_export(&mut self, evaluator: &Evaluator, step: u64) -> Result<()> {
        let Plan { recipe, models, environment, backend, .. } = self.plan;
        let folder = std::path::absolute(self.folder).reading(self.folder)?;
        let reopen = |name: &str| {
            let source = folder.join(name).to_string_lossy().into_owned();
            ModelPlan::exported(
                &environment.store,
                &source,
                models.target.as_ref(),
                Some(&recipe.model.kind),
            )?
            .load(backend)
        };
        let metrics = &mut self.summary.metrics;
        metrics.extend(evaluator.run(&*reopen(MODEL)?, EvalPoint::Final(step), models.target.as_deref())?);
        if recipe.train.ema.is_some() {
            metrics.extend(evaluator.run_averaged(&*reopen(AVERAGED_MODEL)?)?);
        }
        if metrics.get(loss::LOSS.name).is_some_and(|loss| !loss.is_finite()) {
            return Err(Error::failed("the exported model's held-out loss is non-finite")
                .hint("lower `lr`, or lengthen the warm-up"));
        }
        if recipe.eval.best.is_none() || self.log.overview.last_step.is_empty() {
            self.log.append(self.log.overview.step, metrics)?;
        }
        self.summary.chosen_by = recipe.eval.best.as_ref().and_then(|best| Some(best.goal().ok()?.0.into()));
        self.log.show_texts()
    }

    /// Writes the summary, the model card and the report, whether the run finished, paused or failed.
    fn finish(mut self, outcome: Result<()>) -> Result<Summary> {
        let Self { plan, folder, .. } = self;
        let summary = &mut self.summary;
        summary.metrics.extend(
            plan.backend.device_memory().map(|memory| PEAK_DEVICE_MEMORY.is(memory.peak_bytes as f64)),
        );
        let (total, trained) = plan.parameters();
        summary.metrics.extend([PARAMETERS.is(total as f64), TRAINED_PARAMETERS.is(trained as f64)]);
        summary.absorb(&self.log.overview);
        if let Err(error) = outcome {
            summary.status = if error.is_stop() { Status::Interrupted } else { Status::Failed };
            summary.error = Some(redact::shown(&error.to_string()));
            // The first error is the one to report.
            let _ = record::publish(plan, summary, folder);
            return Err(error);
        }
        if let Some(step) = self.pause.filter(|_| summary.status == Status::Paused) {
            summary.write(&Summary::pause_folder(folder, step))?;
        } else if !plan.recipe.export.model {
            // The model was exported only to be evaluated.
            (summary.status, summary.without_model) = (Status::Finished, true);
            let exports = [MODEL, AVERAGED_MODEL].map(|name| folder.join(name));
            exports
                .iter()
                .filter(|export| export.exists())
                .try_for_each(|export| atomic::remove_folder(export))?;
        } else {
            summary.status = Status::Finished;
            let summary = summary.clone();
            Card { summary: Some(&summary), ..self.card(summary.exported_step.unwrap_or(0), None) }
                .write(&folder.join(MODEL))?;
        }
        record::publish(plan, &self.summary, folder).map(|()| self.summary)
    }
}
