//! The trait that each loss term implements.

use std::rc::Rc;

use candle_core::Tensor;

use crate::data::Rows;
use crate::flow::{Flow, NamedOutput};
use crate::ops::{Backend, Objective};
use crate::random::Key;

/// A term, and the name of its table in the recipe.
pub type NamedTerm = (&'static str, Rc<dyn LossTerm>);

pub trait LossTerm {
    fn weight(&self) -> f64;

    /// What it reads besides the model's predictions and the data's labels.
    fn needs(&self) -> Vec<Flow> {
        Vec::new()
    }

    /// How it is computed in the step that `key` belongs to.
    fn form(&self, key: Key) -> Form;

    /// A micro-batch's contribution to the denominator of this term's mean over the step.
    fn normaliser(&self, rows: &Rows) -> f64 {
        rows.total_weight()
    }

    /// Raise it when the same settings give other results.
    fn revision(&self) -> u32 {
        1
    }
}

type Plain<T> = Rc<dyn Fn(&T) -> candle_core::Result<Tensor>>;

/// Takes the model's hidden states, the target's, and in training a scale for each row. It gives each row's
/// loss, and the gradient times those scales.
type HiddenStatesOp =
    fn(&Backend, &Tensor, &Tensor, Option<&Tensor>) -> candle_core::Result<(Tensor, Option<Tensor>)>;

/// The plain forms are differentiated by candle, so they must avoid its fused norms and softmax, which have
/// no backward pass. The fused forms are faster.
#[derive(Clone)]
#[allow(dead_code, reason = "every shipped term on rows has a fused form")]
pub enum Form {
    /// A loss for each row of a chunk, in plain candle.
    PerRow(Plain<RowInputs>),
    /// One number for a micro-batch, from a named output of the model, in plain candle.
    PerBatch(NamedOutput, Plain<Tensor>),
    /// A loss for each row, in plain candle, from the row's value in a named output of the model and the probability
    /// that the target accepts a proposal sampled there.
    OnAcceptance(NamedOutput, Plain<[Tensor; 2]>),
    FusedLogits(Objective),
    FusedHiddenStates(HiddenStatesOp),
}

/// A chunk of predictions, in f32.
#[allow(dead_code, reason = "every shipped term on rows has a fused form")]
pub struct RowInputs {
    /// `[rows, vocabulary]`
    pub logits: Tensor,
    /// `[rows, width]`, as the head reads them.
    pub hidden_states: Tensor,
    /// Each label's column of `logits`, as u32. Where a draft vocabulary lacks the label it is 0, and the
    /// row's loss is not counted.
    pub labels: Tensor,
    /// The target's, for a term that needs [`Flow::TargetStates`].
    pub teacher_logits: Option<Tensor>,
    pub teacher_hidden_states: Option<Tensor>,
}
