//! The teacher's outputs for one batch.

use std::ops::Range;

use candle_core::{Device, Tensor};

use super::traits::Teacher;
use crate::data::{Batch, Rows};
use crate::error::Result;
use crate::models::{Head, HiddenLayer, StatesRequest, is_finite};
use crate::ops::{self, Tape, TeacherLogits, Value};

#[derive(Default)]
pub struct TeacherOutputs<'a> {
    /// For a draft: the target's hidden states at every token, with the layers concatenated.
    pub features: Option<Tensor>,
    /// For the loss terms.
    pub predictions: Option<TeacherPredictions<'a>>,
}

impl<'a> TeacherOutputs<'a> {
    /// Gets the hidden states of these `layers` from the teacher, and its predictions for the `rows` if
    /// `with_predictions` is set.
    pub fn of(
        teacher: Option<&'a dyn Teacher>,
        layers: &[HiddenLayer],
        with_predictions: bool,
        batch: &Batch,
        rows: &Rows,
    ) -> Result<Self> {
        let Some(teacher) = teacher.filter(|_| with_predictions || !layers.is_empty()) else {
            return Ok(Self::default());
        };
        let mut tokens = Vec::new();
        let mut sources = Vec::new();
        for before in rows.preceding() {
            if tokens.last() != Some(&before) {
                tokens.push(before);
            }
            sources.push(tokens.len() as u32 - 1);
        }
        let states = teacher
            .hidden_states(batch, StatesRequest { tokens: &tokens, last: with_predictions, layers })?;
        let predictions = states.last.map(|last| TeacherPredictions::new(teacher.head(), last, sources));
        Ok(Self { features: states.features, predictions })
    }

    /// Fails if the teacher's states are not finite, since two models that output NaN would agree on everything. It
    /// synchronizes with the device.
    pub fn check_finite(&self, teacher: Option<&dyn Teacher>, batch: &Batch) -> Result<()> {
        match self.predictions.as_ref().zip(teacher) {
            Some((predictions, teacher)) if !is_finite(&predictions.head.backend, &predictions.states)? => {
                Err(teacher.explain_overflow(batch))
            }
            _ => Ok(()),
        }
    }
}

/// The teacher's final hidden states at the predicted positions. Several draft slots may predict the same position,
/// whose logits are then computed only once.
pub struct TeacherPredictions<'a> {
    head: &'a Head,
    states: Tensor,
    /// For each prediction row, its row in `states`.
    sources: Vec<u32>,
    /// Set if the labels are the teacher's greedy output. A student with a reduced vocabulary then needs only the
    /// logits of that vocabulary.
    pub labels_are_argmax: bool,
}

impl<'a> TeacherPredictions<'a> {
    pub fn new(head: &'a Head, states: Tensor, sources: Vec<u32>) -> Self {
        Self { head, states, sources, labels_are_argmax: false }
    }

    pub fn head(&self) -> &Head {
        self.head
    }

    pub fn hidden_states(&self, rows: Range<usize>) -> Result<Tensor> {
        let tape = Tape::new(&self.head.backend, false);
        Ok(tape.select_rows(&Value::constant(self.states.clone()), &self.sources[rows])?.detach())
    }

    /// The target's logits and argmax for these rows, in the student's vocabulary, as `labels` are.
    pub fn logits(&self, rows: Range<usize>, student: &Head, labels: &[u32]) -> Result<TeacherLogits> {
        let backend = &self.head.backend;
        let first = self.sources[rows.start];
        let sources: Vec<u32> = self.sources[rows].iter().map(|source| source - first).collect();
        let count = sources[sources.len() - 1] as usize + 1;
        let state_rows = first as usize..first as usize + count;
        let tape = Tape::new(backend, false);
        if self.labels_are_argmax && student.vocabulary.is_some() {
            let logits =
                Value::constant(student.narrowed_teacher(self.head)?.logits(&self.states, state_rows)?);
            let argmax = backend.send(Tensor::new(labels, &Device::Cpu)?)?;
            return Ok(TeacherLogits { logits: tape.select_rows(&logits, &sources)?.detach(), argmax });
        }
        let logits = self.head.logits(&self.states, state_rows)?;
        let shared = if student.vocabulary.is_some() { usize::MAX } else { student.below(usize::MAX) };
        let mut argmax =
            student.columns_of(ops::argmax(backend, &logits, self.head.below(shared))?, self.head.rows())?;
        let mut logits = Value::constant(logits);
        if let Some(vocabulary) = &student.vocabulary {
            logits = tape.select_columns(&logits, vocabulary.ids())?;
        }
        if count < sources.len() {
            logits = tape.select_rows(&logits, &sources)?;
            argmax = argmax.index_select(&backend.send(Tensor::new(sources, &Device::Cpu)?)?, 0)?;
        }
        Ok(TeacherLogits { logits: logits.detach(), argmax })
    }
}
