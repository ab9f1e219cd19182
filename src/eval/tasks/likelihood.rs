//! The log-probabilities of continuations. Rows are packed, a row's continuations share its prompt's keys and values,
//! and only the scored positions get logits.

use candle_core::Tensor;

use super::questions::Question;
use crate::data::Sample;
use crate::error::Result;
use crate::models::{CausalLm, Feed};
use crate::ops::{self, Objective, Truth};

const MAX_ROWS: usize = 256;

/// A continuation's log-probability, and whether greedy decoding gives all of it.
pub type Likelihood = (f64, bool);

/// The input tokens for scoring one continuation. A prompt that does not fit the context is truncated from the left.
fn input(question: &Question, continuation: &[u32], context: usize) -> Vec<u32> {
    let all = [&question.prompt[..], &continuation[..continuation.len() - 1]].concat();
    all[all.len().saturating_sub(context)..].into()
}

fn longest_input(question: &Question, context: usize) -> Vec<u32> {
    let longest = question.continuations.iter().map(|(own, _)| own).max_by_key(|own| own.len());
    input(question, longest.expect("a scored question has a continuation"), context)
}

/// Splits the questions into batches whose decoding state (the KV cache) fits a fixed budget.
pub fn batches<'a>(model: &dyn CausalLm, mut questions: &'a [Question]) -> Vec<&'a [Question]> {
    let budget = if model.head().backend.is_gpu() { 4 << 30 } else { 256 << 20 };
    let mut batches = Vec::new();
    while !questions.is_empty() {
        let sums = questions.iter().take(MAX_ROWS).scan(0, |bytes, question| {
            *bytes += model.state_bytes(longest_input(question, model.max_positions()).len());
            Some(*bytes)
        });
        let batch;
        (batch, questions) = questions.split_at(sums.take_while(|&bytes| bytes <= budget).count().max(1));
        batches.push(batch);
    }
    batches
}

/// The likelihood of one label after each hidden state.
fn score_labels(model: &dyn CausalLm, states: &Tensor, labels: &[u32]) -> Result<Vec<Likelihood>> {
    let head = model.head();
    let mut all = Vec::new();
    for rows in head.chunks(labels.len()) {
        let truth = Truth { labels: &labels[rows.clone()], target: None };
        let objective = [(Objective::CrossEntropy { target_labels: false }, 1.0)];
        let scored = ops::score(&head.backend, head.logits(states, rows)?, &truth, &objective, None)?;
        let losses: Vec<f32> = head.backend.read(&scored.losses)?;
        let best: Vec<u32> = head.backend.read(&scored.argmax)?;
        all.extend(
            losses
                .iter()
                .zip(best)
                .zip(truth.labels)
                .map(|((loss, best), label)| (-f64::from(*loss), best == *label)),
        );
    }
    Ok(all)
}

/// The likelihoods of each question's continuations. A recurrent model gives only one hidden state per pass.
pub fn score(
    model: &dyn CausalLm,
    is_recurrent: bool,
    questions: &[Question],
) -> Result<Vec<Vec<Likelihood>>> {
    let context = model.max_positions();
    let room =
        Vec::from_iter(questions.iter().map(|question| Sample::unlabelled(longest_input(question, context))));
    let capacities = Vec::from_iter(room.iter().map(|longest| longest.tokens.len()));
    let mut session = model.start_decoding(&room, &capacities, &[])?;
    // Each question's passes, as (continuation's index, tokens of it to read, how many of the last of those to
    // score).
    let passes = Vec::from_iter(questions.iter().map(|question| {
        let each = question.continuations.iter().enumerate().flat_map(|(number, (own, _))| {
            let scored = if is_recurrent { 1 } else { own.len() };
            (scored..=own.len()).map(move |length| (number, length, scored))
        });
        Vec::from_iter(each)
    }));
    let mut results =
        Vec::from_iter(questions.iter().map(|question| vec![(0.0, true); question.continuations.len()]));
    for round in 0..passes.iter().map(Vec::len).max().unwrap_or(0) {
        let mut inputs = Vec::new();
        let mut labels = Vec::new();
        let mut owners = Vec::new();
        for (row, question) in questions.iter().enumerate() {
            let Some(&(number, length, scored)) = passes[row].get(round) else { continue };
            let continuation = &question.continuations[number].0[..length];
            inputs.push((row, input(question, continuation, context), length, scored));
            labels.extend(&continuation[length - scored..]);
            owners.extend(std::iter::repeat_n((row, number), scored));
        }
        let feeds = inputs.iter().map(|(row, tokens, length, scored)| Feed {
            sequence: *row,
            tokens,
            committed: tokens.len() + 1 - length,
            outputs: *scored,
        });
        let states = session.advance(&Vec::from_iter(feeds))?;
        for ((row, number), (more, is_greedy)) in
            owners.into_iter().zip(score_labels(model, &states, &labels)?)
        {
            let own = &mut results[row][number];
            *own = (own.0 + more, own.1 && is_greedy);
        }
    }
    Ok(results)
}
