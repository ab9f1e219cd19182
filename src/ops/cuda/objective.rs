//! Losses and argmaxes. Logits are f32, and their gradient has the matmuls' type. Both may be padded.

use candle_core::{DType, Result, Tensor, bail};

use super::driver::{Argument::Padded, Grid, Source, arguments, pitch};
use super::gpu::Gpu;
use crate::ops::args::Scored;
use crate::ops::{Objective, Truth};

/// As in `objective.cu`.
const MAX_OBJECTIVES: usize = 8;

impl Gpu {
    pub fn score(
        &self,
        logits: &Tensor,
        truth: &Truth,
        objectives: &[(Objective, f32)],
        scales: Option<&Tensor>,
    ) -> Result<Scored> {
        let (rows, width) = logits.dims2()?;
        let count = objectives.len();
        if count > MAX_OBJECTIVES {
            bail!("score: {objectives:?} are more than {MAX_OBJECTIVES}");
        }
        let table = objectives.iter().flat_map(|&(objective, weight)| match objective {
            Objective::CrossEntropy { target_labels } => [target_labels.into(), 1.0, weight],
            Objective::Kl { temperature, reverse } => [2.0 + f32::from(reverse), temperature, weight],
            Objective::TotalVariation => [4.0, 1.0, weight],
            Objective::Lk { log } => [5.0 + f32::from(log), 1.0, weight],
        });
        let table = self.list(&Vec::from_iter(table))?;
        let labels = self.list(truth.labels)?;
        let is_padded = pitch(logits)? > width;
        let like_logits = || {
            if is_padded { self.padded(rows, width, self.real) } else { self.empty((rows, width), self.real) }
        };
        let gradient = scales.map(|_| like_logits()).transpose()?;
        let losses = self.empty((rows, count), DType::F32)?;
        let argmax = self.empty(rows, DType::U32)?;
        let (target, tokens) = truth.target.map(|target| (&target.logits, &target.argmax)).unzip();
        let target_width = target.map_or(Ok(0), |target| target.dim(1))?;
        let tensors = arguments![
            Padded(Some(logits)),
            Padded(target),
            &labels,
            tokens,
            &table,
            scales,
            &losses,
            &argmax,
            Padded(gradient.as_ref())
        ];
        let [target_pitch, gradient_pitch] = [target, gradient.as_ref()].map(|own| own.map_or(Ok(0), pitch));
        let sizes = arguments![count, width, target_width, pitch(logits)?, target_pitch?, gradient_pitch?];
        let arguments = &[&tensors[..], sizes].concat();
        self.launch(Source::Objective, "score", Grid::rows(rows, width), arguments)?;
        Ok(Scored { losses, argmax, gradient })
    }

    pub fn argmax(&self, logits: &Tensor, limit: usize) -> Result<Tensor> {
        let rows = logits.dim(0)?;
        let out = self.empty(rows, DType::U32)?;
        let arguments = arguments![Padded(Some(logits)), &out, limit, pitch(logits)?];
        self.launch(Source::Objective, "row_argmax", Grid::rows(rows, limit), arguments).map(|()| out)
    }

    pub fn smooth_l1(
        &self,
        states: &Tensor,
        target: &Tensor,
        scales: Option<&Tensor>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (rows, width) = states.dims2()?;
        let states = self.operand(states)?;
        let target = self.operand(target)?;
        let losses = self.empty(rows, DType::F32)?;
        let gradient = scales.map(|_| self.like(&states)).transpose()?;
        let arguments = arguments![&states, &target, scales, &losses, &gradient, width];
        self.launch(Source::Objective, "smooth_l1", Grid::rows(rows, width), arguments)?;
        Ok((losses, gradient))
    }
}
