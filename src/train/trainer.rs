//! The loop: steps, evaluations and checkpoints.

use std::collections::VecDeque;
use std::path::Path;
use std::time::Instant;

use super::checkpoint::{self, BEST, Best, CHECKPOINTS, Checkpoint, Origin, Progress};
use super::config::TrainConfig;
use super::loader::DataLoader;
use super::log::{Log, STEP_SECONDS, TOTAL_TOKENS};
use super::resume::Start;
use super::sharding;
use super::step::{GRAD_NORM, LOSS, Outcome, Step, StepContext, TOKENS};
use crate::data::{Dataset, Draws, Sampler};
use crate::error::{Error, Result};
use crate::eval::{EvalPoint, Evaluator};
use crate::io::atomic;
use crate::metric::{Metric, Metrics};
use crate::monitor::{Task, Unit};
use crate::nn::RecurrentState;
use crate::ops::{Clipping, Param};
use crate::optim::{Ema, Optimizers, ParamGroup, ScheduleConfig};

pub const SMOOTHED_LOSS: Metric = Metric { name: "train.loss_smoothed", ..LOSS };
/// The decay of the smoothed loss.
const SMOOTHING: f64 = 0.98;
/// A run fails if its first steps, this many or all that it has, produce no gradient.
const MAX_IDLE_STEPS: u64 = 100;

/// What a run is made of.
#[derive(Clone, Copy)]
pub struct Training<'a> {
    pub config: &'a TrainConfig,
    pub steps: u64,
    /// A step at which to save and return early, for a sweep's halving.
    pub pause: Option<u64>,
    pub context: StepContext<'a>,
    pub groups: &'a [ParamGroup],
    pub schedule: &'a ScheduleConfig,
    pub data: &'a Dataset,
    pub sampler: &'a Sampler,
    pub evaluator: Option<&'a Evaluator<'a>>,
    pub origin: &'a Origin,
    pub folder: &'a Path,
}

struct Trainer<'a> {
    training: Training<'a>,
    params: Vec<Param>,
    optimizers: Optimizers<'a>,
    ema: Option<Ema>,
    state: RecurrentState,
    progress: Progress,
    log: &'a mut Log,
    /// The latest step that has a checkpoint, or the step at which the run started.
    saved: u64,
    /// The steps of the checkpoints on disk, the oldest first.
    kept: VecDeque<u64>,
    /// The optimizer's update count when the weights, the progress and the log last agreed. `None` while they are
    /// being changed.
    consistent_at: Option<u64>,
}

pub enum Trained {
    /// The main rank's model holds the weights to export, which are those of `step`.
    Finished { step: u64, ema: Option<Ema> },
    /// The evaluation at the pause. It is not logged, so a paused run ends up identical to an uninterrupted one.
    Paused(Metrics),
}

pub fn train(training: Training, start: Start, log: &mut Log) -> Result<Trained> {
    let Training { config, steps, context, groups, data, sampler, evaluator, .. } = training;
    let has_data = data.len() > 0;
    if has_data {
        check_data(&training)?;
    }
    let params = context.model.params();
    let mut optimizers = Optimizers::new(groups, &params, context.backend);
    if let Some(checkpoint) = start.checkpoint() {
        checkpoint.restore_weights(&params, false)?;
        // With no steps left, the optimizer state is needed only to save a new best checkpoint.
        let may_save = steps > 0 && evaluator.is_some_and(|evaluator| evaluator.config().best.is_some());
        if start.progress.step < steps || may_save {
            checkpoint.restore_optimizers(&mut optimizers)?;
        }
    }
    let ema = config.ema.map(|config| Ema::new(config, &params)).transpose()?;
    if let (Some(ema), Some(checkpoint)) = (&ema, start.checkpoint()) {
        checkpoint.restore_ema(ema)?;
    }
    let state = start.checkpoint().map(Checkpoint::recurrent_state).transpose()?.unwrap_or_default();
    let state = sharding::shard(context.ranks, state, config.batch_size)?;
    let Progress { step: saved, position, .. } = start.progress;
    let kept = checkpoint::steps(training.folder).into_iter().rev().filter(|&step| step <= saved).collect();
    let consistent_at = Some(optimizers.updates);
    let progress = start.progress;
    let mut trainer =
        Trainer { training, params, optimizers, ema, state, saved, kept, consistent_at, progress, log };
    let outcome = std::thread::scope(|scope| {
        let read_ahead = context.teacher.and_then(|teacher| teacher.read_ahead());
        let loader = has_data.then(|| {
            DataLoader::start(scope, data, sampler, config.batch_size, context.ranks, read_ahead, position)
        });
        trainer.run(loader.as_ref())
    });
    match &outcome {
        Err(error) if error.is_stop() => trainer.save()?,
        Err(error) => trainer.save_after_failure(error),
        Ok(_) => {}
    }
    match outcome? {
        Some(metrics) => Ok(Trained::Paused(metrics)),
        None => Ok(Trained::Finished { step: trainer.restore_best()?, ema: trainer.ema }),
    }
}

/// Fails if no sample has anything to predict. A draft needs consecutive labelled tokens, which short answers lack.
fn check_data(Training { context, data, .. }: &Training) -> Result<()> {
    for index in 0..data.len() {
        if !context.model.rows(&data.gather([index])?, Draws { key: context.key, first: 0 }).is_empty() {
            return Ok(());
        }
    }
    Err(Error::input("no sample has an answer that is long enough for this draft to train on")
        .hint("it needs two labelled tokens in a row; raise `data.seq_len` or `data.max_new_tokens`")
        .key("data"))
}

fn diverged(folder: &Path, step: u64, why: &str) -> Error {
    let kept = match checkpoint::steps(folder).into_iter().find(|&saved| saved < step) {
        Some(saved) => {
            format!("the last good checkpoint is {}", checkpoint::step_folder(folder, saved).display())
        }
        None => "no checkpoint had been saved yet".into(),
    };
    Error::failed(format!("training became non-finite at step {step}: {why}"))
        .hint(format!("lower the learning rate (`lr`), or raise `schedule.warmup_steps`; {kept}"))
}

impl Trainer<'_> {
    /// Saves a checkpoint after a failure, if the weights are those of a completed step. Ranks can only save
    /// together, so all of them must have hit the error.
    fn save_after_failure(&mut self, error: &Error) {
        let StepContext { ranks, monitor, .. } = self.training.context;
        let is_consistent = self.consistent_at == Some(self.optimizers.updates);
        if !is_consistent
            || self.saved == self.progress.step
            || ranks.world_size > 1 && !error.0.is_collective
        {
            return;
        }
        // The first error is the one to report.
        if self.save().is_ok() {
            monitor.note(format!("saved step {}", self.saved));
        }
        _ = ranks.barrier();
    }

    /// Returns the metrics at a pause, or `None` at the end.
    fn run(&mut self, loader: Option<&DataLoader>) -> Result<Option<Metrics>> {
        let Training { config, steps, pause, context, .. } = self.training;
        let mut task = None;
        loop {
            let step = self.progress.step;
            let metrics = self.evaluate()?;
            let pauses = pause.is_some_and(|pause| step >= pause);
            let has_ended = step >= steps || self.is_out_of_patience();
            if step.is_multiple_of(config.checkpoint_every) || has_ended || pauses {
                self.save()?;
            }
            if has_ended {
                if step < steps {
                    let reason = "the metric of [eval.best] has not improved for `patience` evaluations";
                    context.monitor.note(format!("stopping at step {step}, since {reason}"));
                }
                return Ok(None);
            } else if pauses {
                let metrics = match metrics {
                    Some(metrics) => metrics,
                    None => self.measure(EvalPoint::Unlogged)?,
                };
                return self.or_best(metrics).map(Some);
            }
            let task = task.get_or_insert_with(|| context.monitor.task("train", Unit::Items, step, steps));
            self.step(loader.expect("the graph refuses steps without data"), task)?;
            self.consistent_at = Some(self.optimizers.updates);
        }
    }

    fn step(&mut self, loader: &DataLoader, task: &Task) -> Result<()> {
        let Training { config, steps, context, schedule, folder, .. } = self.training;
        let monitor = context.monitor;
        let start = Instant::now();
        let (data, position) = loader.next();
        let done = self.progress.step;
        let lr_multiplier = schedule.lr_multiplier(done, steps);
        let step = Step::new(
            context,
            done,
            lr_multiplier,
            &mut self.optimizers,
            self.ema.as_ref(),
            self.state.clone(),
        );
        let Outcome { mut metrics, state, divergence } = step.take(config.policy(), &data)?;
        let step = done + 1;
        if let Some(why) = divergence {
            return Err(diverged(folder, step, &why));
        }
        self.consistent_at = None;
        let has_gradient = metrics.get(GRAD_NORM.name).is_some_and(|&norm| norm > 0.0);
        self.progress.idle_steps = self.progress.idle_steps.filter(|_| !has_gradient).map(|idle| idle + 1);
        if let Some(idle) = self.progress.idle_steps.filter(|&idle| idle >= MAX_IDLE_STEPS || step == steps) {
            return Err(Error::failed(format!("no trained tensor got a gradient in {idle} steps"))
                .hint("make sure that the loss depends on the tensors that `model.trainable` selects"));
        }
        metrics.extend([STEP_SECONDS.is(start.elapsed().as_secs_f64())]);
        if let Some((total, tokens)) = self.progress.tokens.as_mut().zip(metrics.get(TOKENS.name).copied()) {
            *total += tokens as u64;
            metrics.extend([TOTAL_TOKENS.is(*total as f64)]);
        }
        self.progress.step = step;
        self.progress.position = position;
        self.state = state;
        let Some(&loss) = metrics.get(LOSS.name) else {
            monitor
                .warn(format!("the answers of step {step} are too short to train on, so it makes no update"));
            return self.log.append(step, &metrics);
        };
        // Bias correction, as in Adam, keeps the first loss from dominating.
        let share = (1.0 - SMOOTHING) / (1.0 - SMOOTHING.powf(step as f64));
        let smoothed = self.progress.smoothed_loss.map_or(loss, |past| past + share * (loss - past));
        self.progress.smoothed_loss = Some(smoothed);
        metrics.extend([SMOOTHED_LOSS.is(smoothed)]);
        self.log.append(step, &metrics)?;
        task.report(step, format!("loss {loss:.4}"), step.is_multiple_of(config.log_every) || step == steps);
        Ok(())
    }

    /// Early stopping. It depends only on the saved progress, so a resumed run stops where an uninterrupted one
    /// does.
    fn is_out_of_patience(&self) -> bool {
        let Some(config) = self.training.evaluator.map(Evaluator::config) else { return false };
        let patience = config.best.as_ref().and_then(|best| best.patience);
        let Some(((patience, every), best)) = patience.zip(config.every).zip(self.progress.best) else {
            return false;
        };
        self.progress.evaluated == Some(self.progress.step)
            && self.progress.step / every - best.step / every >= patience
    }

    fn is_evaluation_due(&self, evaluator: &Evaluator) -> bool {
        let Progress { step, evaluated, .. } = self.progress;
        if evaluated == Some(step) {
            return false;
        }
        // The exported model is evaluated later anyway, so evaluate here only if that could change the best
        // checkpoint.
        if step >= self.training.steps {
            return evaluator.config().best.is_some() && evaluated.is_some();
        }
        evaluated.is_none() || evaluator.config().every.is_some_and(|every| step.is_multiple_of(every))
    }

    fn evaluate(&mut self) -> Result<Option<Metrics>> {
        let Some(evaluator) = self.training.evaluator.filter(|evaluator| self.is_evaluation_due(evaluator))
        else {
            return Ok(None);
        };
        let step = self.progress.step;
        let metrics = self.measure(EvalPoint::Step(step))?;
        self.log.show_texts()?;
        self.consistent_at = None;
        self.log.append(step, &metrics)?;
        self.training
            .context
            .monitor
            .note(format!("evaluation at step {step}: {}", evaluator.describe(&metrics)));
        self.progress.evaluated = Some(step);
        let cost = evaluator.config().best.as_ref().and_then(|best| best.cost(&metrics));
        if let Some(cost) = cost.filter(|&cost| self.progress.best.is_none_or(|best| cost < best.cost)) {
            self.progress.best = Some(Best { step, cost });
            self.write_checkpoint(&self.training.folder.join(CHECKPOINTS).join(BEST))?;
        }
        self.consistent_at = Some(self.optimizers.updates);
        Ok(Some(metrics))
    }

    /// The current metrics, or the best evaluation's if stopping here would export that checkpoint.
    fn or_best(&self, now: Metrics) -> Result<Metrics> {
        let cost = self.training.evaluator.and_then(|evaluator| evaluator.config().best.as_ref()?.cost(&now));
        // Only the main rank has the log, and reports.
        let better = self
            .progress
            .best
            .filter(|_| self.training.context.ranks.is_main())
            .filter(|best| cost.is_none_or(|cost| best.cost < cost));
        better.map_or(Ok(now), |best| self.log.evaluation(best.step))
    }

    fn measure(&self, moment: EvalPoint) -> Result<Metrics> {
        let Some(evaluator) = self.training.evaluator else { return Ok(Metrics::new()) };
        self.params.iter().for_each(Param::drop_gradient);
        let mut metrics = evaluator.run(self.training.context.model, moment, None)?;
        if let Some(ema) = &self.ema {
            metrics.extend(ema.with_ema_weights(|| evaluator.run_averaged(self.training.context.model))?);
        }
        Ok(metrics)
    }

    fn save(&mut self) -> Result<()> {
        let (folder, step) = (self.training.folder, self.progress.step);
        if self.saved != step {
            self.write_checkpoint(&checkpoint::step_folder(folder, step))?;
            self.saved = step;
            self.kept.push_back(step);
        }
        // Also after a resume, since a kill may have come between saving and this.
        let surplus =
            self.kept.len().saturating_sub(self.training.config.keep_checkpoints.unwrap_or(usize::MAX));
        for old in self.kept.drain(..surplus).map(|old| checkpoint::step_folder(folder, old)) {
            if self.training.context.ranks.is_main() && old.exists() {
                atomic::remove_folder(&old)?;
            }
        }
        Ok(())
    }

    fn write_checkpoint(&mut self, folder: &Path) -> Result<()> {
        let state =
            sharding::gather(self.training.context.ranks, &self.state, self.training.config.batch_size)?;
        if !self.training.context.ranks.is_main() {
            return Ok(());
        }

        let backend = self.training.context.backend;
        for param in self.params.iter().filter(|param| param.trains()) {
            let norm = Clipping::new(backend, std::slice::from_ref(param.master()?), None)?.norm(backend)?;
            if !norm.is_finite() {
                return Err(diverged(
                    self.training.folder,
                    self.progress.step,
                    &format!("the update overflowed {}", param.name()),
                ));
            }
        }
        self.log.sync()?;
        self.progress.log_lines = self.log.overview.lines;
        Checkpoint::save(
            folder,
            self.training.origin,
            &self.progress,
            &self.params,
            &mut self.optimizers,
            self.ema.as_ref(),
            &state,
        )
    }

    fn restore_best(&self) -> Result<u64> {
        if self.progress.best.is_none_or(|best| best.step == self.progress.step)
            || !self.training.context.ranks.is_main()
        {
            return Ok(self.progress.step);
        }
        let best = Checkpoint::open(&self.training.folder.join(CHECKPOINTS).join(BEST))?;
        best.restore_weights(&self.params, false)?;
        if let Some(ema) = &self.ema {
            best.restore_ema(ema)?;
        }
        Ok(best.state.progress.step)
    }
}
