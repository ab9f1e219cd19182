//! The LM head: from hidden states to logits, a chunk of rows at a time.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use candle_core::{Device, Tensor};

use super::vocabulary::Vocabulary;
use crate::error::{Result, once};
use crate::ops::{Activation, Backend, Linear, NONE, Param, ParamSpec, Tape, Value};

/// The number of rows of logits to compute at once. With fewer, reading the weight would take longer than the matmul.
fn chunk_rows(backend: &Backend, vocab: usize) -> usize {
    if backend.is_gpu() { ((1 << 28) / vocab).clamp(192, 1 << 15) } else { 192 }
}

/// The bytes of one chunk of the model's logits plus the teacher's, for a batch of `rows` rows.
pub fn logits_bytes(backend: &Backend, rows: f64, vocab: usize, teacher_vocab: usize) -> f64 {
    4.0 * rows.min(chunk_rows(backend, vocab.max(teacher_vocab)) as f64) * (vocab + teacher_vocab) as f64
}

/// [`logits_bytes`] in training. A CPU overwrites the logits with their gradient, and a GPU needs a second buffer.
pub fn training_logits_bytes(backend: &Backend, rows: f64, vocab: usize, teacher_vocab: usize) -> f64 {
    let gradient = if backend.is_gpu() { backend.dtype().size_in_bytes() * vocab } else { 0 };
    logits_bytes(backend, rows, vocab, teacher_vocab)
        * (1.0 + gradient as f64 / (4 * (vocab + teacher_vocab)) as f64)
}

#[derive(Clone)]
pub struct Head {
    linear: Linear,
    softcap: Option<f32>,
    /// An extra linear layer whose output is added to the logits, such as DSpark's bigram head. Its input is appended
    /// to each hidden state.
    correction: Option<Linear>,
    /// Precomputed logits before the correction. If set, the hidden states hold only the correction's input.
    known: Option<Tensor>,
    /// The draft vocabulary, if the logits cover only some tokens.
    pub vocabulary: Option<Vocabulary>,
    /// A table on the device from each target token to its logit column.
    lookup: Arc<OnceLock<Tensor>>,
    /// The same table, but only up to the last token of the draft vocabulary.
    own_lookup: Arc<OnceLock<Tensor>>,
    /// The teacher's head, restricted to this head's vocabulary.
    of_teacher: Arc<OnceLock<Head>>,
    /// Logits stay f32 in every precision.
    pub backend: Backend,
}

impl Head {
    pub fn new(weight: Param, backend: &Backend) -> Self {
        Self {
            linear: Linear::new(weight, None),
            softcap: None,
            correction: None,
            known: None,
            vocabulary: None,
            lookup: Arc::default(),
            own_lookup: Arc::default(),
            of_teacher: Arc::default(),
            backend: backend.exact(),
        }
    }

    /// With a cap, its logits are cap·tanh(x / cap).
    pub fn capped(self, softcap: Option<f32>) -> Self {
        Self { softcap, ..self }
    }

    /// `weight` has a row for each logit.
    pub fn corrected_by(self, weight: Param) -> Self {
        Self { correction: Some(Linear::new(weight, None)), ..self }
    }

    /// This head without its correction.
    pub fn uncorrected(&self) -> Self {
        Self { correction: None, ..self.clone() }
    }

    /// A head that only adds the correction to these precomputed logits.
    pub fn correcting(&self, known: Tensor) -> Self {
        Self { known: Some(known), ..self.clone() }
    }

    /// Splits `states` into the model's hidden states and the correction's input.
    fn parts(&self, tape: &Tape, states: &Value) -> Result<(Value, Option<Value>)> {
        let Some(correction) = &self.correction else { return Ok((states.clone(), None)) };
        let [own, more] =
            tape.split(states, [&self.linear, correction].map(|part| part.weight.spec().shape[1]))?;
        Ok((own, Some(more)))
    }

    pub fn final_states(&self, tape: &Tape, states: &Value) -> Result<Value> {
        Ok(self.parts(tape, states)?.0)
    }

    /// Restricts the logits to a draft vocabulary. The weight has a row for each of its tokens, or for every token.
    pub fn over(mut self, vocabulary: Option<&Vocabulary>) -> Result<Self> {
        let Some(vocabulary) = vocabulary else { return Ok(self) };
        if !self.weight().trains() && self.rows() > vocabulary.len() {
            let rows = vocabulary.rows_of(&self.weight().unrounded()?)?;
            let spec = ParamSpec { shape: rows.dims().into(), ..self.weight().spec().clone() };
            self.linear.weight = self.weight().frozen_like(spec, rows, &self.backend)?;
        }
        Ok(Self { vocabulary: Some(vocabulary.clone()), ..self })
    }

    /// The teacher's head, restricted to this head's vocabulary. It is cached, so `teacher` must always be the same.
    pub fn narrowed_teacher(&self, teacher: &Self) -> Result<&Self> {
        once(&self.of_teacher, || {
            Self::new(teacher.weight().clone(), &teacher.backend)
                .capped(teacher.softcap)
                .over(self.vocabulary.as_ref())
        })
    }

    pub fn weight(&self) -> &Param {
        &self.linear.weight
    }

    pub fn rows(&self) -> usize {
        self.weight().spec().shape[0]
    }

    /// The number of logits whose token id is below `limit`.
    pub fn below(&self, limit: usize) -> usize {
        let some = |vocabulary: &Vocabulary| vocabulary.ids().partition_point(|&id| (id as usize) < limit);
        self.vocabulary.as_ref().map_or(limit.min(self.rows()), some)
    }

    /// The token id of a logit column.
    pub fn token(&self, logit: u32) -> u32 {
        self.vocabulary.as_ref().map_or(logit, |vocabulary| vocabulary.ids()[logit as usize])
    }

    /// The logit column of a token, or [`NONE`] if it is outside the draft vocabulary.
    pub fn column(&self, token: u32) -> u32 {
        let Some(vocabulary) = &self.vocabulary else { return token };
        vocabulary.ids().binary_search(&token).map_or(NONE, |logit| logit as u32)
    }

    /// [`Self::column`] for a tensor of tokens. The table is cached, so `limit` must always be the target's
    /// vocabulary size.
    pub fn columns_of(&self, tokens: Tensor, limit: usize) -> Result<Tensor> {
        if self.vocabulary.is_none() {
            return Ok(tokens);
        }
        Ok(once(&self.lookup, || self.column_table(limit))?.index_select(&tokens, 0)?)
    }

    fn column_table(&self, tokens: usize) -> Result<Tensor> {
        let columns = Tensor::from_iter((0..tokens as u32).map(|token| self.column(token)), &Device::Cpu)?;
        Ok(self.backend.send(columns)?)
    }

    /// With a draft vocabulary: a table on the device with the column of each token, up to the vocabulary's last.
    pub fn columns(&self) -> Result<Option<&Tensor>> {
        let last = self.vocabulary.as_ref().and_then(|vocabulary| vocabulary.ids().last());
        last.map(|&last| once(&self.own_lookup, || self.column_table(last as usize + 1))).transpose()
    }

    /// Splits `rows` into nearly equal chunks.
    pub fn chunks(&self, rows: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let count = rows.div_ceil(chunk_rows(&self.backend, self.rows()));
        (0..count).map(move |index| rows * index / count..rows * (index + 1) / count)
    }

    pub fn project(&self, tape: &Tape, states: &Value) -> Result<Value> {
        let (states, more) = self.parts(tape, states)?;
        let mut logits = tape.linear(&states, &self.linear)?;
        // A trainable weight keeps a row for every token, so its logits are restricted after the matmul.
        if let Some(vocabulary) = self.vocabulary.as_ref().filter(|vocabulary| vocabulary.len() < self.rows())
        {
            logits = tape.select_columns(&logits, vocabulary.ids())?;
        }
        if let Some(cap) = self.softcap {
            logits = tape.activate(&logits, Activation::SoftCap(cap))?;
        }
        let Some((more, correction)) = more.zip(self.correction.as_ref()) else { return Ok(logits) };
        Ok(tape.linear_onto(&logits, &more, correction)?)
    }

    /// The logits of some rows, with no gradient.
    pub fn logits(&self, states: &Tensor, rows: Range<usize>) -> Result<Tensor> {
        let own = |all: &Tensor| all.narrow(0, rows.start, rows.len()).map(Value::constant);
        let tape = Tape::new(&self.backend, false);
        Ok(match self.known.as_ref().zip(self.correction.as_ref()) {
            Some((known, correction)) => tape.linear_onto(&own(known)?, &own(states)?, correction)?.detach(),
            None => self.project(&tape, &own(states)?)?.detach(),
        })
    }
}
