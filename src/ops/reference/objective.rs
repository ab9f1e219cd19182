//! Losses and probabilities. Softmaxes are computed in f64, since candle sums a long row sequentially, which loses
//! precision in f32.

use candle_core::{D, DType, Result, Tensor, Var};
use candle_nn::ops::{log_softmax, softmax};

use crate::ops::args::{LK_DECAY, LK_FLOOR, ScoreArgs};
use crate::ops::{NONE, Objective};

/// The losses, as `[rows, objectives]`; and with `scales`, the gradient of their weighted sum.
pub fn score(args: &ScoreArgs, logits: Tensor, scales: Option<&[f32]>) -> Result<(Tensor, Option<Tensor>)> {
    let device = logits.device();
    let logits = Var::from_tensor(&logits.to_dtype(DType::F64)?)?;
    let logs = |logits: &Tensor, temperature: f32| {
        log_softmax(&(logits.narrow(1, 0, args.shared)? / f64::from(temperature))?, D::Minus1)
    };
    let target = &args.truth.target.map_or(&*logits, |target| &target.logits).to_dtype(DType::F64)?;
    let each = args.objectives.iter().map(|&(objective, _)| match objective {
        Objective::CrossEntropy { .. } => {
            let labels = args.tokens(objective).iter().map(|&label| if label == NONE { 0 } else { label });
            let labels = Tensor::from_iter(labels, device)?.unsqueeze(1)?;
            log_softmax(&logits, 1)?.gather(&labels, 1)?.squeeze(1)?.neg()
        }
        Objective::Kl { temperature, reverse } => {
            let q = logs(&logits, temperature)?;
            let p = logs(target, temperature)?;
            let (from, to) = if reverse { (q, p) } else { (p, q) };
            (from.exp()? * (from - to)?)?.sum(1)? * f64::from(temperature * temperature)
        }
        Objective::TotalVariation => {
            (logs(&logits, 1.0)?.exp()? - logs(target, 1.0)?.exp()?)?.abs()?.sum(1)? * 0.5
        }
        Objective::Lk { log } => {
            let (q, p) = (logs(&logits, 1.0)?, logs(target, 1.0)?);
            let overlap = q.minimum(&p)?.exp()?.sum(1)?;
            if log {
                return overlap.maximum(f64::from(LK_FLOOR))?.log()?.neg();
            }
            let lambda = (overlap.detach() * -f64::from(LK_DECAY))?.exp()?;
            (&lambda * (p.exp()? * (p - q)?)?.sum(1)?)? + ((1.0 - lambda)? * (1.0 - overlap)?)?
        }
    });
    let each = each.zip(args.objectives).map(|(losses, &(objective, _))| {
        let counted = args.tokens(objective).iter().map(|&token| f64::from(token != NONE));
        losses? * Tensor::from_iter(counted, device)?
    });
    let losses = Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 1)?;
    let gradient = scales.map(|scales| {
        let weights =
            Tensor::from_iter(args.objectives.iter().map(|&(_, weight)| f64::from(weight)), device)?;
        let total = (losses.broadcast_mul(&weights)?.sum(1)?
            * Tensor::new(scales, device)?.to_dtype(DType::F64)?)?
        .sum_all()?;
        total
            .backward()?
            .remove(&logits)
            .map_or_else(|| logits.zeros_like(), |grad| grad.detach().contiguous())?
            .to_dtype(DType::F32)
    });
    Ok((losses.detach().to_dtype(DType::F32)?, gradient.transpose()?))
}

/// Each row's mean smooth-L1 distance from `target`. With `scales`, also its gradient, with each row scaled.
pub fn smooth_l1(
    states: &Tensor,
    target: &Tensor,
    scales: Option<&Tensor>,
) -> Result<(Tensor, Option<Tensor>)> {
    let gap = (states - target)?;
    let slope = gap.clamp(-1f32, 1f32)?;
    let losses = (&slope * (gap - (&slope * 0.5)?)?)?.mean(1)?;
    let scaled = |scales: &Tensor| (&slope / states.dim(1)? as f64)?.broadcast_mul(&scales.unsqueeze(1)?);
    Ok((losses, scales.map(scaled).transpose()?))
}

pub fn probabilities(logits: &Tensor, limit: usize, temperature: f32) -> Result<Tensor> {
    let scaled = (logits.narrow(1, 0, limit)?.to_dtype(DType::F64)? / f64::from(temperature))?;
    softmax(&scaled, 1)?.to_dtype(DType::F32)
}
