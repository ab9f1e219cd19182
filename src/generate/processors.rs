//! Logits processors, as `transformers` defines them. They act alike on a target's logits and on its draft's,
//! so drafting stays lossless.

use candle_core::{Device, Tensor};

use crate::error::Result;
use crate::models::{Head, LogitsSettings};
use crate::ops::NONE;

/// Far enough below any logit to get no probability, at any temperature.
const SUPPRESSED: f32 = -1e30;

/// What has come before the token that a row of logits is for.
#[derive(Debug, Clone, Copy)]
pub struct History<'a> {
    /// The prompt and the answer so far, proposed tokens included.
    pub tokens: &'a [u32],
    pub prompt_length: usize,
}

/// Changes `[rows, columns]` logits of this head in place.
pub fn process(
    settings: &LogitsSettings,
    stop_tokens: &[u32],
    head: &Head,
    logits: &Tensor,
    rows: &[History],
) -> Result<()> {
    let width = logits.dim(1)? as u32;
    let flat = logits.flatten_all()?;
    let send = |tensor: Tensor| head.backend.send(tensor);
    let indices_of = |tokens_of: &dyn Fn(&History) -> Vec<u32>| {
        let mut indices = Vec::new();
        for (row, history) in (0..).zip(rows) {
            let columns = tokens_of(history).into_iter().map(|token| head.column(token));
            indices.extend(
                columns.filter(|&column| column != NONE && column < width).map(|column| row * width + column),
            );
        }
        indices.sort_unstable();
        indices.dedup();
        (!indices.is_empty()).then(|| send(Tensor::new(indices, &Device::Cpu)?)).transpose()
    };
    let penalty = settings.repetition_penalty as f32;
    if penalty != 1.0
        && let Some(seen) = indices_of(&|history| history.tokens.into())?
    {
        let values = flat.index_select(&seen, 0)?.to_vec1::<f32>()?.into_iter();
        let lowered = values.map(|logit| if logit < 0.0 { logit * penalty } else { logit / penalty });
        flat.scatter_set(&seen, &send(Tensor::from_iter(lowered, &Device::Cpu)?)?, 0)?;
    }
    if let Some(banned) = indices_of(&|history| banned_tokens(settings, stop_tokens, history))? {
        let values = Tensor::new(vec![SUPPRESSED; banned.elem_count()], &Device::Cpu)?;
        flat.scatter_set(&banned, &send(values)?, 0)?;
    }
    Ok(())
}

fn banned_tokens(settings: &LogitsSettings, stop_tokens: &[u32], history: &History) -> Vec<u32> {
    let History { tokens, prompt_length } = *history;
    let new_tokens = tokens.len() - prompt_length;
    let mut banned = settings.suppress_tokens.clone();
    if new_tokens == 0 {
        banned.extend(&settings.begin_suppress_tokens);
    }
    if new_tokens < settings.min_new_tokens || tokens.len() < settings.min_length {
        banned.extend(stop_tokens);
    }
    // A sequence of tokens is avoided by banning its last where the text ends with the rest.
    let last_of = |sequence: &[u32]| {
        sequence.split_last().filter(|(_, start)| tokens.ends_with(start)).map(|(last, _)| *last)
    };
    let is_stop = |word: &[u32]| matches!(word, [only] if stop_tokens.contains(only));
    banned
        .extend(settings.bad_words_ids.iter().filter(|word| !is_stop(word)).filter_map(|word| last_of(word)));
    if settings.no_repeat_ngram_size > 0 {
        banned.extend(tokens.windows(settings.no_repeat_ngram_size).filter_map(last_of));
    }
    banned
}

/// Applies `top_k`, `top_p` and `min_p` to probabilities, in that order.
pub fn truncate(settings: &LogitsSettings, probabilities: &mut [f32]) {
    let &LogitsSettings { top_k, top_p, min_p, .. } = settings;
    if top_k == 0 && top_p >= 1.0 && min_p <= 0.0 {
        return;
    }
    let falling = |a: &f32, b: &f32| b.total_cmp(a);
    let mut kept = probabilities.to_vec();
    let mut least = 0.0;
    if (1..kept.len()).contains(&top_k) {
        least = *kept.select_nth_unstable_by(top_k - 1, falling).1;
        kept.retain(|&probability| probability >= least);
    }
    if top_p < 1.0 {
        kept.sort_unstable_by(falling);
        let enough = top_p * kept.iter().copied().map(f64::from).sum::<f64>();
        let mut total = 0.0;
        let last = kept.iter().find(|&&probability| {
            total += f64::from(probability);
            total >= enough
        });
        least = last.copied().unwrap_or(least);
    }
    least = least.max(min_p as f32 * kept.iter().copied().fold(0.0, f32::max));
    let total: f64 =
        probabilities.iter().filter(|&&probability| probability >= least).copied().map(f64::from).sum();
    for probability in probabilities {
        *probability = if *probability >= least { (f64::from(*probability) / total) as f32 } else { 0.0 };
    }
}
