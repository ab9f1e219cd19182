//! `eval.answer_length`

use crate::error::Result;
use crate::eval::{EvalContext, Evaluation};
use crate::metric::{Basis, Metric, Metrics, Unit};
use crate::models::Model;

const LENGTH: Metric = Metric::new("eval.answer_length", Unit::Number).depends_on(&[Basis::HeldOutSamples]);

/// The mean number of labelled tokens in a held-out sample.
pub struct AnswerLength;

impl Evaluation for AnswerLength {
    fn name(&self) -> &'static str {
        "eval answer length"
    }

    fn metrics(&self) -> Vec<Metric> {
        vec![LENGTH]
    }

    fn run(&self, context: &EvalContext, _: &dyn Model) -> Result<Metrics> {
        let mut labels = 0;
        for index in 0..context.data.len() {
            labels += context.data.get(index)?.labelled.iter().filter(|&&is| is).count();
        }
        Ok([LENGTH.is(labels as f64 / context.data.len() as f64)].into())
    }
}
