//! One step: the passes over its micro-batches, and its update.

use candle_core::Tensor;

use super::sampling::Mode;
use super::{Parts, diverged};
use crate::data::Pick;
use crate::error::Result;
use crate::loss::{self, Losses, Purpose, Reading, Tally};
use crate::model::Pass;
use crate::ops::Tape;
use crate::optim::{Ema, Optimizers};
use crate::types::{Batch, Draws, Metrics, Rows};

pub struct Step<'a, 'b> {
    pub parts: &'a Parts<'b>,
    pub optimizers: &'a mut Optimizers<'b>,
    pub ema: Option<&'a Ema>,
    /// How many came before it.
    pub number: u64,
}

impl Step<'_, '_> {
    /// It can be abandoned between micro-batches, since only the gradients have changed then.
    pub fn take(mut self, picks: &[Pick]) -> Result<Metrics> {
        let Parts { config, model, terms, data, monitor, groups, target, key, .. } = self.parts;
        let losses = loss::for_step(terms, key.purpose("loss").with(self.number as usize));
        let key = key.purpose("step").with(self.number as usize);
        let micro_batches = picks.chunks(config.batch_size).enumerate().map(|(index, picks)| {
            let batch: Batch = data.gather(picks.iter().copied())?;
            let draws = Draws { key, first: index * config.batch_size };
            Ok((model.rows(&batch, draws), batch, draws))
        });
        let micro_batches: Vec<(Rows, Batch, Draws)> = micro_batches.collect::<Result<_>>()?;
        let purpose =
            Purpose::Train { total_weight: micro_batches.iter().map(|(rows, ..)| rows.total_weight()).sum() };

        let (mut first, mut second, mut first_norm) = (Tally::default(), Tally::default(), None);
        for (index, (rows, batch, draws)) in
            micro_batches.iter().enumerate().filter(|(_, (rows, ..))| !rows.is_empty())
        {
            monitor.proceed()?;
            let reading =
                Reading::of(target.as_ref(), &model.drafting().taps, losses.reads_target(), batch, rows)?;
            let clean = Pass { batch, rows, features: reading.features.as_ref(), guesses: &[] };
            let Some(sampling) = config.scheduled_sampling.filter(|sampling| sampling.mixes(key, index))
            else {
                self.accumulate(&clean, &reading, &losses, purpose, &mut first)?;
                continue;
            };
            let states = match sampling.mode {
                Mode::Replace => self.predict(&clean)?,
                Mode::SecondPass => self.accumulate(&clean, &reading, &losses, purpose, &mut first)?,
            };
            let guesses =
                sampling.guesses(model.head(), &states, &rows.keys(batch, draws.purpose("guess")))?;
            if sampling.mode == Mode::SecondPass && config.accumulate == 1 {
                first_norm = Some(self.update(self.loss(&first))?);
            }
            let tally = if sampling.mode == Mode::Replace { &mut first } else { &mut second };
            self.accumulate(
                &Pass { guesses: &guesses, ..clean },
                &reading,
                &losses.scaled(sampling.weight),
                purpose,
                tally,
            )?;
        }

        let mut metrics = Metrics::from([
            ("train.lr".into(), self.rate() * groups[0].rule.lr()),
            (
                "train.tokens".into(),
                micro_batches.iter().map(|(_, batch, _)| batch.tokens.len() as f64).sum(),
            ),
        ]);
        let several = groups.iter().filter(|_| groups.len() > 1);
        metrics.extend(several.map(|group| (format!("lr.{}", group.name), self.rate() * group.rule.lr())));
        if first.is_empty() {
            return Ok(metrics);
        }
        let (loss, second) = (self.loss(&first), (!second.is_empty()).then(|| self.loss(&second)));
        let norm = self.update(loss + second.unwrap_or(0.0))?;
        metrics.extend([("train.loss".into(), loss), ("train.grad_norm".into(), first_norm.unwrap_or(norm))]);
        metrics.extend(
            terms.iter().enumerate().map(|(index, (name, _))| (format!("loss.{name}"), first.mean(index))),
        );
        metrics.extend(second.map(|loss| ("loss.second_pass".into(), loss)));
        metrics.extend(first.accuracies("train"));
        Ok(metrics)
    }

    fn rate(&self) -> f64 {
        self.parts.schedule.rate(self.number, self.parts.steps)
    }

    fn loss(&self, tally: &Tally) -> f64 {
        self.parts.terms.iter().enumerate().map(|(index, (_, term))| term.weight() * tally.mean(index)).sum()
    }

    /// The model's hidden states, with no gradient.
    fn predict(&self, pass: &Pass) -> Result<Tensor> {
        Ok(self.parts.model.forward(&Tape::new(self.parts.backend, false), pass)?.detach())
    }

    /// The same, adding the pass's share to the gradients and to `tally`.
    fn accumulate(
        &self,
        pass: &Pass,
        reading: &Reading,
        losses: &Losses,
        purpose: Purpose,
        tally: &mut Tally,
    ) -> Result<Tensor> {
        let (model, tape) = (self.parts.model, Tape::new(self.parts.backend, true));
        let output = model.forward(&tape, pass)?;
        let states = output.detach();
        let (own, gradient) =
            losses.score(model.head(), &states, pass.batch, pass.rows, reading.teacher.as_ref(), purpose)?;
        tape.backward(gradient.map(|gradient| (output, gradient)).into_iter().collect(), &[])?;
        tally.add(&own);
        Ok(states)
    }

    /// Applies the gradients of `loss`, and returns their norm before clipping.
    fn update(&mut self, loss: f64) -> Result<f64> {
        let (Parts { config, folder, backend, .. }, norm) = (self.parts, self.optimizers.gradient_norm()?);
        if !(loss.is_finite() && norm.is_finite()) {
            return Err(diverged(
                folder,
                self.number + 1,
                &format!("the loss is {loss} and the gradient's norm is {norm}"),
            ));
        }
        self.optimizers.update(self.rate(), config.clip_norm.scale(norm))?;
        self.ema.iter().try_for_each(|ema| ema.update(backend, self.optimizers.updates))?;
        Ok(norm)
    }
}
