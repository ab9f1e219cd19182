//! What the frozen target makes of a batch.

use std::ops::Range;

use candle_core::{Device, Tensor};

use crate::error::Result;
use crate::model::Head;
use crate::model::decoder::{Decoder, Tap};
use crate::ops::{self, Tape, TeacherLogits, Value};
use crate::types::{Batch, Rows};

#[derive(Default)]
pub struct Reading<'a> {
    /// For the model.
    pub features: Option<Tensor>,
    /// For the loss terms.
    pub teacher: Option<Teacher<'a>>,
}

impl<'a> Reading<'a> {
    /// One pass of the target, only as deep as the model's `taps` unless it `teaches`.
    pub fn of(
        target: Option<&'a Decoder>,
        taps: &[Tap],
        teaches: bool,
        batch: &Batch,
        rows: &Rows,
    ) -> Result<Self> {
        let Some(target) = target.filter(|_| teaches || !taps.is_empty()) else { return Ok(Self::default()) };
        let (mut wanted, mut sources) = (Vec::new(), Vec::new());
        for before in rows.preceding() {
            if wanted.last() != Some(&before) {
                wanted.push(before);
            }
            sources.push(wanted.len() as u32 - 1);
        }
        let (states, features) = target.observe(batch, &wanted, teaches, taps)?;
        Ok(Self { features, teacher: teaches.then_some(Teacher { head: &target.head, states, sources }) })
    }
}

/// The target's view of the predicted positions. Several slots may predict one position, whose
/// logits are then computed once.
pub struct Teacher<'a> {
    head: &'a Head,
    states: Tensor,
    /// For each row, its row of `states`.
    sources: Vec<u32>,
}

impl Teacher<'_> {
    pub(super) fn head(&self) -> &Head {
        self.head
    }

    pub(super) fn states(&self, rows: Range<usize>) -> Result<Tensor> {
        let tape = Tape::new(&self.head.backend, false);
        Ok(tape.select_rows(&Value::constant(self.states.clone()), &self.sources[rows])?.detach())
    }

    /// For some rows, the target's logits and argmax, in the terms of the student's head.
    pub(super) fn logits(&self, rows: Range<usize>, student: &Head) -> Result<TeacherLogits> {
        let (backend, first) = (&self.head.backend, self.sources[rows.start]);
        let sources: Vec<u32> = self.sources[rows].iter().map(|source| source - first).collect();
        let count = sources[sources.len() - 1] as usize + 1;
        let logits = self.head.logits(&self.states, first as usize..first as usize + count)?;
        let shared = if student.vocabulary.is_some() { usize::MAX } else { student.below(usize::MAX) };
        let mut argmax =
            student.logits_of(ops::argmax(backend, &logits, self.head.below(shared))?, self.head.rows())?;
        let (tape, mut logits) = (Tape::new(backend, false), Value::constant(logits));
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
