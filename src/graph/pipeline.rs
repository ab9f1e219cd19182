//! Running a graph: its stages, the loop, the export, and the evaluation of the export.

use std::path::Path;

use super::models::TARGET;
use super::wiring::Phase;
use super::{Graph, Layers};
use crate::data::tokens::Windows;
use crate::data::{Dataset, Position, Sampler};
use crate::error::{Error, FileContext, Result};
use crate::eval::Evaluator;
use crate::model::decoder::{Decoder, Tap};
use crate::model::{self, Build, Plan, Vocabulary};
use crate::recipe::Recipe;
use crate::results::{AVERAGED_MODEL, Log, MODEL, RunFolder, Status, Summary};
use crate::store::{Source, atomic, hash};
use crate::train::checkpoint::Origin;
use crate::train::{self, Parts, Start, Trained};
use crate::types::{Flow, Key};

/// The length of a decoded answer when neither the data nor the evaluation sets one.
const ANSWER_TOKENS: usize = 64;

/// What the stages give.
struct Prepared {
    training: Dataset,
    held_out: Option<Dataset>,
    sampler: Sampler,
    /// Where the first step reads.
    position: Position,
    layers: Vec<usize>,
    vocabulary: Option<Vocabulary>,
    steps: u64,
}

impl Graph {
    /// Runs or resumes in `path`, or returns the summary if the run has finished there.
    pub fn run(&self, path: &Path) -> Result<Summary> {
        if let Some(summary) = RunFolder::finished(path, &self.id)? {
            self.store.monitor.note("this run has already finished");
            if !path.join(MODEL).exists() {
                self.store
                    .monitor
                    .warn("its model/ is gone; `runner export` writes one from a kept checkpoint");
            }
            return Ok(summary);
        }
        // Bad data must not leave a folder behind that the mended recipe could not use.
        let early = path.exists().then(|| RunFolder::claim(path)).transpose()?;
        let prepared = self.prepare()?;
        let folder = early.map_or_else(|| RunFolder::claim(path), Ok)?;
        if let Some(summary) = RunFolder::finished(path, &self.id)? {
            return Ok(summary);
        }
        self.record(&folder)?;

        let monitor = &self.store.monitor;
        let start = Start::find(path, &self.id, self.from.as_ref(), prepared.position, monitor)?;
        let mut log = Log::open(path, start.progress.log_lines)?;
        if log.overview.lines < start.progress.log_lines {
            monitor
                .warn("metrics.jsonl has lost lines that the checkpoint had seen, and goes on without them");
        }
        log.overview.step = start.progress.step;
        let mut summary = Summary::new(
            self.recipe.name(),
            &self.id,
            self.models.plan.blueprint.describe(),
            &prepared.layers,
        );
        summary.write(path)?;
        let outcome = self.produce(&prepared, path, start, &mut log, &mut summary);
        summary.absorb(&log.overview);
        if let Err(error) = outcome {
            summary.status = if error.is_stop() { Status::Interrupted } else { Status::Failed };
            summary.error = Some(error.to_string());
            // The first error is the one to report.
            let _ = summary.write(path);
            return Err(error);
        }
        summary.status = Status::Finished;
        self.models
            .card(self.recipe.name(), summary.exported_step.unwrap_or(0), Some(&summary))
            .write(&path.join(MODEL))?;
        summary.write(path)?;
        Ok(summary)
    }

    fn key(&self, purpose: &str) -> Key {
        Key::new(self.recipe.seed).purpose(purpose)
    }

    fn sampler(&self, count: usize) -> Result<Sampler> {
        let Recipe { data, train, .. } = &self.recipe;
        let sampler =
            Sampler::new(data.order, count, train.samples_per_step(), data.drop_last, self.key("order"))?;
        // A carried state passes from each micro-batch to the next, and so must each row's text.
        Ok(if self.models.plan.blueprint.carries() { sampler.in_streams(train.batch_size) } else { sampler })
    }

    /// The sampler that so many samples would give, once the holdout is taken off them.
    pub(super) fn foresee_sampler(&self, samples: usize) -> Result<Sampler> {
        self.sampler(self.recipe.data.holdout.map_or(Ok(samples), |holdout| holdout.remainder(samples))?)
    }

    /// The steps of the first pass that `start_token` leaves out.
    fn skipped_steps(&self, sampler: &Sampler) -> Result<usize> {
        let Some(Windows { stride, start_token: Some(start) }) = self.recipe.data.kind.windows() else {
            return Ok(0);
        };
        let skipped = start
            / stride.unwrap_or(self.models.seq_len(&self.recipe))
            / self.recipe.train.samples_per_step();
        if skipped >= sampler.steps_per_epoch() {
            return Err(Error::input(format!("token {start} lies past the last whole step of the data"))
                .key("data.start_token"));
        }
        Ok(skipped)
    }

    fn prepare(&self) -> Result<Prepared> {
        // All that can be wrong with the data shows before the slow stages.
        self.foresee_sampler(self.training.blaming(|supply| supply.check())?)?;
        self.held_out.iter().try_for_each(|input| input.blaming(|supply| supply.check()).map(drop))?;
        self.models.check_weights(true)?;

        let all = self.training.blaming(|supply| supply.run())?;
        let (training, held_out) = match self.recipe.data.holdout {
            Some(holdout) => all
                .hold_out(holdout)
                .map(|(training, rest)| (training, Some(rest.first(self.recipe.eval.limit))))?,
            None => {
                (all, self.held_out.as_ref().map(|input| input.blaming(|supply| supply.run())).transpose()?)
            }
        };
        let sampler = self.sampler(training.len())?;
        let skipped = self.skipped_steps(&sampler)?;
        let position = Position { epoch: 0, offset: skipped * self.recipe.train.samples_per_step() };
        let layers = match &self.layers {
            Layers::Known(layers) => layers.clone(),
            Layers::Pending(rank) => rank.run(&training)?,
        };
        let vocabulary =
            self.models.plan.vocabulary_size.map(|size| self.vocabulary(&training, size)).transpose()?;
        let steps = self.recipe.train.total_steps(Some(sampler.steps_per_epoch())).unwrap_or(0);
        let steps = self.recipe.train.steps.unwrap_or(steps.saturating_sub(skipped as u64).max(1));
        let warmup = self.recipe.schedule.warmup(steps);
        if (1..warmup).contains(&steps) {
            self.store
                .monitor
                .warn(format!("the run ends after {steps} steps, inside its warm-up of {warmup}"));
        }
        if let Some(from) = &self.from {
            from.check_fit(&self.origin(&layers, &vocabulary), &self.models.plan.trained)?;
            let reached = from.state.progress.step;
            if (1..=reached).contains(&steps) {
                return Err(Error::input(format!(
                    "the checkpoint is at step {reached}, which leaves none of this recipe's {steps} steps to take"
                ))
                .hint("`steps` counts from the first run's start; 0 only evaluates the checkpoint")
                .key(if self.recipe.train.steps.is_some() { "train.steps" } else { "train.epochs" }));
            }
        }
        Ok(Prepared { training, held_out, sampler, position, layers, vocabulary, steps })
    }

    /// Weights keep the vocabulary that they were trained with, whatever the data.
    fn vocabulary(&self, training: &Dataset, size: usize) -> Result<Vocabulary> {
        let resumed = self.from.as_ref().and_then(|from| from.state.origin.vocabulary.clone());
        let kept = resumed.filter(|kept| kept.len() == size).or(self.models.plan.inherited_vocabulary()?);
        kept.map_or_else(|| self.census().run(training, size), Ok)
    }

    /// The target, as deep as a step reads it.
    fn step_target(&self) -> Result<Option<Decoder>> {
        let Some(target) = &self.models.target else { return Ok(None) };
        let teaches = self.terms.iter().any(|(_, term)| term.needs().contains(&Flow::TargetStates));
        let taps = if teaches { vec![Tap::Final] } else { self.models.plan.blueprint.drafting().taps };
        let needed = self.wiring.uses(TARGET, Some(Phase::Step));
        needed
            .then(|| target.load_first(Tap::depth(&taps, target.decoder.windows.len()), &self.backend))
            .transpose()
    }

    fn origin(&self, layers: &[usize], vocabulary: &Option<Vocabulary>) -> Origin {
        let named =
            self.models.tokenizer.as_ref().filter(|_| self.models.plan.blueprint.repository().init.is_some());
        let tokenizer = named.map(|(_, hashes)| hash::of_json(&serde_json::json!(hashes)));
        Origin {
            run: self.id.clone(),
            source: self.models.plan.frozen_origin(),
            layers: layers.into(),
            tokenizer,
            vocabulary: vocabulary.clone(),
        }
    }

    fn produce(
        &self,
        prepared: &Prepared,
        folder: &Path,
        start: Start,
        log: &mut Log,
        summary: &mut Summary,
    ) -> Result<()> {
        let (recipe, backend, monitor) = (&self.recipe, &self.backend, &self.store.monitor);
        let target = self.models.target.as_ref();
        let evaluator = prepared.held_out.clone().map(|data| Evaluator {
            config: &recipe.eval,
            data,
            target,
            draft_tokens: self.draft_tokens,
            batch_size: recipe.eval_batch_size(),
            max_new_tokens: recipe.data.kind.max_new_tokens().unwrap_or(ANSWER_TOKENS),
            backend,
            key: self.key("eval"),
            monitor,
        });
        let model = self.models.plan.build(Build {
            recompute: recipe.train.recompute,
            vocabulary: prepared.vocabulary.as_ref(),
            ..Build::frozen(backend, &prepared.layers)
        })?;
        let parts = Parts {
            config: &recipe.train,
            steps: prepared.steps,
            model: &*model,
            target: self.step_target()?,
            terms: &self.terms,
            groups: &self.groups,
            schedule: &recipe.schedule,
            data: &prepared.training,
            sampler: &prepared.sampler,
            evaluator: evaluator.as_ref(),
            origin: self.origin(&prepared.layers, &prepared.vocabulary),
            folder,
            backend,
            key: self.key("train"),
            monitor,
        };
        let Trained { step, ema } = train::train(parts, start, log)?;
        let export =
            |name: &str| atomic::write_folder(&folder.join(name), |folder| model.export(folder, None));
        export(MODEL)?;
        if let Some(ema) = ema {
            ema.swapped_in(|| export(AVERAGED_MODEL))?;
            self.models.card(recipe.name(), step, None).write(&folder.join(AVERAGED_MODEL))?;
        }
        drop(model);
        let weights = model::weights_hash(&Source::folder(&self.store, &folder.join(MODEL))?)?;
        (summary.exported_step, summary.weights_sha256) = (Some(step), Some(weights));
        let whole = std::path::absolute(folder).reading(folder)?;
        let reopen = |name: &str| {
            Plan::exported(
                &self.store,
                &whole.join(name).to_string_lossy(),
                target,
                Some(&recipe.model.kind),
            )?
            .load(backend)
        };

        // What is reported is what users get: the export, rounded to its type and loaded back.
        if let Some(evaluator) = &evaluator {
            summary.metrics = evaluator.run(&*reopen(MODEL)?, true)?;
            if recipe.train.ema.is_some() {
                summary.metrics.extend(evaluator.run_averaged(&*reopen(AVERAGED_MODEL)?)?);
            }
            if !summary.metrics["eval.loss"].is_finite() {
                return Err(Error::failed("the exported model's held-out loss is non-finite")
                    .hint("lower `lr`, or lengthen the warm-up"));
            }
            if recipe.eval.best.is_none() || log.overview.last_step.is_empty() {
                log.append(log.overview.step, &summary.metrics)?;
            }
        }
        Ok(())
    }
}
