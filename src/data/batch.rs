//! Samples, and the batches that they are packed into.

use std::ops::Range;

use candle_core::Tensor;

/// Embeddings that replace those of some tokens: a clip's audio embeddings, at the audio tokens of a prompt.
#[derive(Debug, Clone)]
pub struct Overrides {
    /// The tokens' indices, ascending.
    pub at: Vec<u32>,
    /// One row for each.
    pub embeddings: Tensor,
}

/// Identifies a sample by its source and index. It is preserved through splits and mixtures.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SampleId {
    pub source: u64,
    pub index: usize,
}

#[derive(Debug, Clone, Default)]
pub struct Sample {
    /// `None` for a random window of a stream, and for a sample that was modified.
    pub id: Option<SampleId>,
    pub tokens: Vec<u32>,
    /// Whether each token is to be predicted. The first never is.
    pub labelled: Vec<bool>,
    /// These are all before the first label.
    pub overrides: Option<Overrides>,
    /// The audio encoder's output, `[frames, width]`, for a model with cross-attention.
    pub encoder_states: Option<Tensor>,
}

fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

impl Sample {
    pub fn new(tokens: Vec<u32>, mut labelled: Vec<bool>) -> Self {
        if let Some(first) = labelled.first_mut() {
            *first = false;
        }
        Self { tokens, labelled, ..Self::default() }
    }

    /// A prompt with no answer yet.
    pub fn unlabelled(tokens: Vec<u32>) -> Self {
        Self { labelled: vec![false; tokens.len()], tokens, ..Self::default() }
    }

    /// Puts a clip's `embeddings` at the prompt's occurrences of `token`. Without an audio token, they become the
    /// `encoder_states`.
    pub fn with_audio(self, token: Option<u32>, embeddings: Tensor) -> Self {
        let Some(token) = token else { return Self { encoder_states: Some(embeddings), ..self } };
        let at = (0..)
            .zip(&self.tokens[..self.prompt_len()])
            .filter(|(_, id)| **id == token)
            .map(|(index, _)| index);
        Self { overrides: Some(Overrides { at: at.collect(), embeddings }), ..self }
    }

    /// The audio encoder's output for its clip.
    pub fn audio(&self) -> Option<&Tensor> {
        self.overrides.as_ref().map(|overrides| &overrides.embeddings).or(self.encoder_states.as_ref())
    }

    /// Its approximate size in bytes.
    pub fn memory(&self) -> usize {
        size_of::<Self>() + 5 * self.tokens.len() + self.audio().map_or(0, bytes_of)
    }

    pub fn push_answer(&mut self, answer: &[u32]) {
        self.id = None;
        self.tokens.extend(answer);
        self.labelled.resize(self.tokens.len(), true);
    }

    pub fn truncate(&mut self, length: usize) {
        self.id = None;
        self.tokens.truncate(length);
        self.labelled.truncate(length);
    }

    /// The number of tokens before the first label.
    pub fn prompt_len(&self) -> usize {
        self.labelled.iter().position(|&labelled| labelled).unwrap_or(self.tokens.len())
    }

    /// The tokens before the first label, or the first half if every token is a label.
    pub fn into_prompt(mut self) -> Self {
        let all_labels = self.labelled.iter().skip(1).all(|&labelled| labelled);
        self.truncate(if all_labels { self.tokens.len().div_ceil(2) } else { self.prompt_len() });
        self
    }
}

/// Samples packed end to end, with no padding.
#[derive(Debug, Clone, Default)]
pub struct Batch {
    /// One for each sample.
    pub ids: Vec<Option<SampleId>>,
    pub tokens: Vec<u32>,
    pub labelled: Vec<bool>,
    /// Position ids, which restart at 0 for each sample.
    pub positions: Vec<u32>,
    pub overrides: Vec<Overrides>,
    /// Each with the index of its sample's first token.
    pub encoder_states: Vec<(u32, Tensor)>,
}

impl FromIterator<Sample> for Batch {
    fn from_iter<I: IntoIterator<Item = Sample>>(samples: I) -> Self {
        let mut batch = Self::default();
        for sample in samples {
            if let Some(mut overrides) = sample.overrides {
                overrides.at.iter_mut().for_each(|index| *index += batch.tokens.len() as u32);
                batch.overrides.push(overrides);
            }
            if let Some(states) = sample.encoder_states {
                batch.encoder_states.push((batch.tokens.len() as u32, states));
            }
            batch.ids.push(sample.id);
            batch.positions.extend(0..sample.tokens.len() as u32);
            batch.tokens.extend(sample.tokens);
            batch.labelled.extend(sample.labelled);
        }
        batch
    }
}

impl Batch {
    /// Its approximate size in bytes.
    pub fn memory(&self) -> usize {
        let embeddings = self.overrides.iter().map(|audio| &audio.embeddings);
        let audio = embeddings.chain(self.encoder_states.iter().map(|(_, states)| states));
        size_of::<Self>() + 9 * self.tokens.len() + audio.map(bytes_of).sum::<usize>()
    }

    /// The indices of each sample's tokens.
    pub fn samples(&self) -> impl Iterator<Item = Range<u32>> {
        self.positions.chunk_by(|_, next| *next > 0).scan(0, |end, sample| {
            *end += sample.len() as u32;
            Some(*end - sample.len() as u32..*end)
        })
    }

    /// The indices of each sample's tokens up to its last `wanted` one: all that a causal model must read.
    pub fn needed(&self, wanted: &[u32]) -> Vec<u32> {
        let mut needed = vec![false; self.tokens.len()];
        wanted.iter().for_each(|&index| needed[index as usize] = true);
        for index in (1..needed.len()).rev().filter(|&index| self.positions[index] > 0) {
            needed[index - 1] |= needed[index];
        }
        (0..).zip(needed).filter(|(_, needed)| *needed).map(|(index, _)| index).collect()
    }

    /// A batch of only the [`Self::needed`] tokens, and the new indices of the `wanted` ones.
    pub fn through(&self, wanted: &[u32]) -> (Self, Vec<u32>) {
        let kept = self.needed(wanted);
        let pick = |from: &[u32]| kept.iter().map(|&index| from[index as usize]).collect();
        let mut new_indices = vec![0; self.tokens.len()];
        (0..).zip(&kept).for_each(|(new, &old)| new_indices[old as usize] = new);
        let moved = |indices: &[u32]| indices.iter().map(|&index| new_indices[index as usize]).collect();
        // Overrides lie before their sample's labels, so either all of them stay or the whole sample goes.
        let overrides = self
            .overrides
            .iter()
            .filter(|audio| audio.at.last().is_some_and(|last| kept.binary_search(last).is_ok()));
        let overrides = overrides
            .map(|audio| Overrides { at: moved(&audio.at), embeddings: audio.embeddings.clone() })
            .collect();
        let encoder_states = self
            .encoder_states
            .iter()
            .filter_map(|(first, states)| Some((kept.binary_search(first).ok()? as u32, states.clone())));
        (
            Self {
                encoder_states: encoder_states.collect(),
                tokens: pick(&self.tokens),
                positions: pick(&self.positions),
                ids: Vec::new(),
                labelled: Vec::new(),
                overrides,
            },
            moved(wanted),
        )
    }
}
