//! Logits processors, as `transformers` defines them. They act alike on a target's logits and on its draft's,
//! so drafting stays lossless.

use candle_core::Tensor;

use crate::error::Result;
use crate::models::{Head, LogitsSettings};
use crate::ops::{self, NONE, Penalty};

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
    let penalise = |penalty: Penalty, tokens_of: &dyn Fn(&History) -> Vec<u32>| {
        let mut indices = Vec::new();
        for (row, history) in (0..).zip(rows) {
            let columns = tokens_of(history).into_iter().map(|token| head.column(token));
            indices.extend(
                columns.filter(|&column| column != NONE && column < width).map(|column| row * width + column),
            );
        }
        indices.sort_unstable();
        indices.dedup();
        ops::penalise(&head.backend, logits, &indices, penalty)
    };
    let factor = settings.repetition_penalty as f32;
    if factor != 1.0 {
        penalise(Penalty::Repetition(factor), &|history| history.tokens.into())?;
    }
    Ok(penalise(Penalty::Ban, &|history| banned_tokens(settings, stop_tokens, history))?)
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
