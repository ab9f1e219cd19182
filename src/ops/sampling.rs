//! Sampling on the device that holds the logits: penalties, truncated probabilities, and drawing tokens.

use candle_core::{Device, Result, Tensor, bail};
use rayon::prelude::*;

use super::args::BANNED;
use super::cpu::math::softmax;
use super::cpu::{map_rows, read, row, write};
use super::{Backend, Draw, NONE, Penalty, Sampling, reference};

/// Changes some logits in place. `indices` are distinct indices into the flattened logits.
pub fn penalise(backend: &Backend, logits: &Tensor, indices: &[u32], penalty: Penalty) -> Result<()> {
    if indices.iter().any(|&index| index as usize >= logits.elem_count()) {
        bail!("penalise: an index is out of range for {logits:?}");
    } else if indices.is_empty() {
        return Ok(());
    } else if let Some(gpu) = &backend.gpu {
        return gpu.penalise(logits, indices, penalty);
    }
    write(logits, |logits| {
        for &index in indices {
            let logit = &mut logits[index as usize];
            *logit = match penalty {
                Penalty::Repetition(factor) if *logit < 0.0 => *logit * factor,
                Penalty::Repetition(factor) => *logit / factor,
                Penalty::Ban => BANNED,
            };
        }
        Ok(())
    })
}

/// The softmax of each row's first `limit` logits, truncated as `sampling` says. If the logits cover only part of the
/// vocabulary, `columns` has each token's column, or [`NONE`].
pub fn probabilities(
    backend: &Backend,
    logits: &Tensor,
    limit: usize,
    columns: Option<&Tensor>,
    sampling: Sampling,
) -> Result<Tensor> {
    if let Some(gpu) = &backend.gpu {
        return gpu.probabilities(logits, limit, columns, sampling);
    }
    let (rows, width) = logits.dims2()?;
    let mut all = if backend.fast() {
        let logits = &*read::<f32>(logits)?;
        map_rows(rows, limit, |index, out| {
            _ = softmax(&row(logits, index, width)[..limit], sampling.temperature, out)
        })?
    } else {
        reference::objective::probabilities(logits, limit, sampling.temperature)?
    };
    if let Some(columns) = columns {
        all = by_token(&all, &read(columns)?)?;
    }
    let tokens = all.dim(1)?;
    write(&all, |all| {
        all.par_chunks_mut(tokens).for_each(|own| truncate(sampling, own));
        Ok(())
    })?;
    Ok(all)
}

fn by_token(by_column: &Tensor, columns: &[u32]) -> Result<Tensor> {
    let (rows, width) = by_column.dims2()?;
    let by_column = &*read::<f32>(by_column)?;
    map_rows(rows, columns.len(), |index, out| {
        for (out, &column) in out.iter_mut().zip(columns) {
            *out = row(by_column, index, width).get(column as usize).copied().unwrap_or(0.0);
        }
    })
}

fn truncate(Sampling { top_k, top_p, min_p, .. }: Sampling, probabilities: &mut [f32]) {
    if top_k == 0 && top_p >= 1.0 && min_p <= 0.0 {
        return;
    }
    let descending = |a: &f32, b: &f32| b.total_cmp(a);
    let mut kept = probabilities.to_vec();
    let mut threshold = 0.0;
    if (1..kept.len()).contains(&top_k) {
        threshold = *kept.select_nth_unstable_by(top_k - 1, descending).1;
        kept.retain(|&probability| probability >= threshold);
    }
    if top_p < 1.0 {
        kept.sort_unstable_by(descending);
        let enough = top_p * kept.iter().copied().map(f64::from).sum::<f64>();
        let mut total = 0.0;
        let last = kept.iter().find(|&&probability| {
            total += f64::from(probability);
            total >= enough
        });
        threshold = last.copied().unwrap_or(threshold);
    }
    threshold = threshold.max(min_p as f32 * kept.iter().copied().fold(0.0, f32::max));
    let total: f64 =
        probabilities.iter().filter(|&&probability| probability >= threshold).copied().map(f64::from).sum();
    for probability in probabilities {
        *probability = if *probability >= threshold { (f64::from(*probability) / total) as f32 } else { 0.0 };
    }
}

/// Samples a token from each row p of `probabilities`. With a proposal, this is speculative sampling: a token that was
/// drawn from q, a row of `drafts`, is accepted with probability min(1, p / q), and otherwise replaced by a sample from
/// max(0, p − q). Either way the result is distributed as p.
pub fn draw(
    backend: &Backend,
    probabilities: &Tensor,
    drafts: Option<&Tensor>,
    draws: &[Draw],
) -> Result<Tensor> {
    let (rows, width) = probabilities.dims2()?;
    let (draft_rows, draft_width) = drafts.map_or(Ok((0, 0)), Tensor::dims2)?;
    let mut proposed = draws.iter().filter_map(|draw| draw.against).map(|(proposal, _)| proposal.row);
    if draws.len() != rows || proposed.any(|row| row != NONE && row as usize >= draft_rows) {
        bail!("draw: {} draws do not fit {probabilities:?} and {drafts:?}", draws.len());
    } else if let Some(gpu) = &backend.gpu {
        return gpu.draw(probabilities, drafts, draws);
    }
    let drafts = drafts.map(read::<f32>).transpose()?;
    let drafts = drafts.as_deref().unwrap_or_default();
    let at = |all: &[f32], token: usize| all.get(token).copied().map_or(0.0, f64::from);
    let choose = |(own, &Draw { point, against }): (&[f32], &Draw)| {
        let p = |token: usize| at(own, token);
        let corrected = against.and_then(|(proposal, coin)| {
            let proposed = proposal.token as usize;
            let q = |token: usize| match proposal.row {
                NONE => f64::from(token == proposed),
                index => at(row(drafts, index as usize, draft_width), token),
            };
            if coin * q(proposed) < p(proposed) {
                return Some(proposal.token);
            }
            pick(width, point, |token| (p(token) - q(token)).max(0.0))
        });
        corrected.or_else(|| pick(width, point, p)).unwrap_or(0)
    };
    let tokens: Vec<u32> = read::<f32>(probabilities)?.par_chunks(width).zip(draws).map(choose).collect();
    Tensor::new(tokens, &Device::Cpu)
}

/// The first token at which the running sum of `weight` passes `point` of its total.
fn pick(width: usize, point: f64, weight: impl Fn(usize) -> f64) -> Option<u32> {
    let goal = point * (0..width).map(&weight).sum::<f64>();
    let mut total = 0.0;
    (0..width as u32).find(|&token| {
        total += weight(token as usize);
        total > goal
    })
}
