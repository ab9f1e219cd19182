//! Running and differentiating the loss terms that are written in plain candle.

use candle_core::{DType, Device, Result, Tensor, Var};

use super::term::RowInputs;
use crate::ops::{Backend, NONE};

/// A chunk of predictions, prepared for the terms in plain candle.
pub struct PlainRows {
    inputs: RowInputs,
    /// 1 for each row whose label the model can predict, and else 0.
    counted: Tensor,
}

impl PlainRows {
    /// It keeps copies, so the fused terms may go on to overwrite the logits.
    pub fn new(
        backend: &Backend,
        own: [&Tensor; 2],
        teacher: Option<[Tensor; 2]>,
        labels: &[u32],
    ) -> Result<Self> {
        let variable = |tensor: &Tensor| Var::from_tensor(&backend.widen(tensor)?).map(Var::into_inner);
        let columns = labels.iter().map(|&label| if label == NONE { 0 } else { label });
        let counted = labels.iter().map(|&label| f32::from(label != NONE));
        let inputs = RowInputs {
            logits: variable(own[0])?,
            hidden_states: variable(own[1])?,
            labels: backend.send(Tensor::from_iter(columns, &Device::Cpu)?)?,
            teacher_logits: teacher.as_ref().map(|[logits, _]| logits.contiguous()).transpose()?,
            teacher_hidden_states: teacher.map(|[_, states]| backend.widen(&states)).transpose()?,
        };
        Ok(Self { inputs, counted: backend.send(Tensor::from_iter(counted, &Device::Cpu)?)? })
    }

    /// Each row's loss; and with `scales`, the scaled gradients of the logits and of the hidden states.
    pub fn score(
        &self,
        term: &dyn Fn(&RowInputs) -> Result<Tensor>,
        scales: Option<Tensor>,
    ) -> Result<(Tensor, [Option<Tensor>; 2])> {
        let losses = (term(&self.inputs)?.to_dtype(DType::F32)? * &self.counted)?;
        let Some(scales) = scales else { return Ok((losses.detach(), [None, None])) };
        let gradients = (&losses * scales)?.backward()?;
        let of =
            |input: &Tensor| gradients.get(input).map(|gradient| gradient.detach().contiguous()).transpose();
        Ok((losses.detach(), [of(&self.inputs.logits)?, of(&self.inputs.hidden_states)?]))
    }
}

/// A term's value on a named output; and with a `scale`, the output's gradient times that.
pub fn score_output(
    backend: &Backend,
    term: &dyn Fn(&Tensor) -> Result<Tensor>,
    output: &Tensor,
    scale: Option<f32>,
) -> Result<(Tensor, Option<Tensor>)> {
    let output = Var::from_tensor(&backend.widen(output)?)?;
    let loss = term(&output)?.reshape(1)?;
    let Some(scale) = scale else { return Ok((loss.detach(), None)) };
    let gradients = (&loss * f64::from(scale))?.backward()?;
    Ok((loss.detach(), gradients.get(&output).map(|gradient| gradient.detach().contiguous()).transpose()?))
}

/// A term's losses on a one-column named output, and with `scales` its gradient. The acceptance probability is 1
/// minus the total variation, or 0 where the target's argmax is outside the draft's vocabulary.
pub fn score_acceptance(
    backend: &Backend,
    term: &dyn Fn(&[Tensor; 2]) -> Result<Tensor>,
    output: &Tensor,
    [variation, target_argmax]: [&Tensor; 2],
    scales: Option<Tensor>,
) -> Result<(Tensor, Option<Tensor>)> {
    let output = Var::from_tensor(&backend.widen(output)?)?;
    let acceptance = ((1.0 - variation)? * target_argmax.ne(NONE)?.to_dtype(DType::F32)?)?;
    let losses = term(&[output.squeeze(1)?, acceptance])?;
    let Some(scales) = scales else { return Ok((losses.detach(), None)) };
    let gradients = (&losses * scales)?.backward()?;
    Ok((losses.detach(), gradients.get(&output).map(|gradient| gradient.detach().contiguous()).transpose()?))
}
