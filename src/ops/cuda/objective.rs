//! Losses, argmaxes and probabilities. Logits are f32, and their gradient has the matmuls' type.

use candle_core::{DType, Result, Tensor, bail};

use super::driver::{Grid, Source, arguments};
use super::gpu::Gpu;
use crate::ops::args::Scored;
use crate::ops::{Objective, Truth};

/// As in `objective.cu`.
const MOST_OBJECTIVES: usize = 8;

impl Gpu {
    pub fn score(
        &self,
        logits: &Tensor,
        truth: &Truth,
        objectives: &[(Objective, f32)],
        scales: Option<&[f32]>,
    ) -> Result<Scored> {
        let (rows, width) = logits.dims2()?;
        let count = objectives.len();
        if count > MOST_OBJECTIVES {
            bail!("score: {objectives:?} are more than {MOST_OBJECTIVES}");
        }
        let table = objectives.iter().flat_map(|&(objective, weight)| match objective {
            Objective::CrossEntropy { target_labels } => [target_labels.into(), 1.0, weight],
            Objective::Kl { temperature, reverse } => [2.0 + f32::from(reverse), temperature, weight],
            Objective::TotalVariation => [4.0, 1.0, weight],
            Objective::Lk { log } => [5.0 + f32::from(log), 1.0, weight],
        });
        let table = self.list(&Vec::from_iter(table))?;
        let labels = self.list(truth.labels)?;
        let gradient = scales.map(|_| self.empty((rows, width), self.real)).transpose()?;
        let scales = scales.map(|scales| self.list(scales)).transpose()?;
        let losses = self.empty((rows, count), DType::F32)?;
        let argmax = self.empty(rows, DType::U32)?;
        let (target, tokens) = truth.target.map(|target| (&target.logits, &target.argmax)).unzip();
        let target_width = target.map_or(Ok(0), |target| target.dim(1))?;
        let arguments = arguments![
            logits,
            target,
            &labels,
            tokens,
            &table,
            &scales,
            &losses,
            &argmax,
            &gradient,
            count,
            width,
            target_width
        ];
        self.launch(Source::Objective, "score", Grid::rows(rows, width), arguments)?;
        Ok(Scored { losses, argmax, gradient })
    }

    /// At a temperature, the probabilities; else the argmaxes.
    pub fn distribution(&self, logits: &Tensor, limit: usize, temperature: Option<f32>) -> Result<Tensor> {
        let (rows, width) = logits.dims2()?;
        let out = if temperature.is_some() {
            self.empty((rows, limit), DType::F32)
        } else {
            self.empty(rows, DType::U32)
        }?;
        let argmax = temperature.is_none().then_some(&out);
        let probabilities = temperature.map(|_| &out);
        let arguments = arguments![logits, argmax, probabilities, width, limit, temperature.unwrap_or(1.0)];
        self.launch(Source::Objective, "distribution", Grid::rows(rows, limit), arguments)?;
        Ok(out)
    }

    pub fn smooth_l1(
        &self,
        states: &Tensor,
        target: &Tensor,
        scales: Option<&[f32]>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (rows, width) = states.dims2()?;
        let states = self.operand(states)?;
        let target = self.operand(target)?;
        let losses = self.empty(rows, DType::F32)?;
        let gradient = scales.map(|_| self.like(&states)).transpose()?;
        let scales = scales.map(|scales| self.list(scales)).transpose()?;
        let arguments = arguments![&states, &target, &scales, &losses, &gradient, width];
        self.launch(Source::Objective, "smooth_l1", Grid::rows(rows, width), arguments)?;
        Ok((losses, gradient))
    }
}
