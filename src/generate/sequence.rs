//! One sequence during generation, and its result.

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::verify::committed;
use crate::ops::Proposal;
use crate::random::Key;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Completion {
    /// The new tokens, the stop token included.
    pub ids: Vec<u32>,
    /// The tokens that each pass of the target committed. The prefill's token is not a round.
    pub rounds: Vec<usize>,
    /// For each round that had room for all its proposals, how many the target accepted, also past the answer's end.
    pub accepted: Vec<usize>,
    /// The seconds from the start of its batch to the end of the prefill, and of each round.
    pub times: Vec<f64>,
    /// The hidden states of the generator's `kept_layers`, concatenated, at every token but the last. They are not
    /// sent to other ranks.
    #[serde(skip)]
    pub hidden_states: Option<Tensor>,
}

/// The target's greedy answer to a prompt, known in advance.
pub(super) struct KnownAnswer {
    /// The prompt and the answer.
    pub tokens: Vec<u32>,
    /// The target's hidden states that the draft reads, for those tokens.
    pub features: Option<Tensor>,
}

pub(super) struct Sequence {
    /// Which prompt it answers.
    pub index: usize,
    /// Its index in the running batch. A later sequence reuses it.
    pub batch_index: usize,
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    /// The length at which it ends.
    pub end: usize,
    pub key: Key,
    pub proposals: Vec<Proposal>,
    /// Whether this round had room for all the proposals that a round may have.
    pub is_whole_round: bool,
    /// Dropped once verification goes past its end, after which the target has to run.
    pub known: Option<KnownAnswer>,
    pub completion: Completion,
}

impl Sequence {
    /// Its tokens, and then these proposals.
    pub fn text(&self, proposals: &[Proposal]) -> Vec<u32> {
        self.tokens.iter().copied().chain(proposals.iter().map(|proposal| proposal.token)).collect()
    }

    pub fn has_ended(&self) -> bool {
        self.tokens.len() >= self.end
    }

    /// The fraction of its token budget that is left.
    pub fn share_left(&self) -> f64 {
        (self.end - self.tokens.len()) as f64 / (self.end - self.prompt_length).max(1) as f64
    }

    /// The accepted proposals and the next token, if the known answer reaches that far. If not, the known answer is
    /// dropped.
    pub fn verify_from_known(&mut self) -> Option<Vec<u32>> {
        let known = self.known.take()?;
        let tokens = committed(&self.proposals, known.tokens.get(self.tokens.len()..)?)?;
        self.known = Some(known);
        Some(tokens)
    }

    /// Appends a round's `tokens`, up to the first stop token or the length limit.
    pub fn commit(&mut self, mut tokens: Vec<u32>, stop_tokens: &[u32]) {
        let completion = &mut self.completion;
        self.proposals.clear();
        if std::mem::take(&mut self.is_whole_round) {
            completion.accepted.push(tokens.len() - 1);
        }
        tokens.truncate(self.end - self.tokens.len());
        if let Some(stop) = tokens.iter().position(|token| stop_tokens.contains(token)) {
            tokens.truncate(stop + 1);
            self.end = self.tokens.len() + tokens.len();
        }
        if !completion.ids.is_empty() {
            completion.rounds.push(tokens.len());
        }
        completion.ids.extend(&tokens);
        self.tokens.extend(tokens);
    }
}
