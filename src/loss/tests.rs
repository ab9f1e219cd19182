//! Terms in plain candle, against the fused forms and against finite differences.

use std::rc::Rc;

use candle_core::{D, Device, Tensor};
use candle_nn::ops::log_softmax;

use super::term::RowInputs;
use super::*;
use crate::data::{Batch, Rows, Sample};
use crate::flow::Flow;
use crate::models::{Head, Pass, Predictions};
use crate::nn::RecurrentState;
use crate::ops::tests::{assert_close, values};
use crate::ops::{Backend, Param, ParamSpec, Role, Value};
use crate::random::Key;
use crate::teacher::TeacherPredictions;

#[path = "../../docs/examples/z_loss.rs"]
mod z_loss;

fn wave(rows: usize, columns: usize, phase: f32) -> Tensor {
    let values = (0..rows * columns).map(|index| (phase + 1.7 * index as f32).sin());
    Tensor::from_iter(values, &Device::Cpu).unwrap().reshape((rows, columns)).unwrap()
}

/// The weighted loss of four predictions from these hidden states, and its gradient.
fn score(terms: &[NamedTerm], device: &str, hidden_states: Tensor) -> (f64, Tensor) {
    let backend = Backend::choose(device, Some(false)).unwrap();
    let weight = Param::frozen(ParamSpec::new("head", &[7, 6], Role::Table), wave(7, 6, 0.3), &backend);
    let head = Head::new(weight.unwrap(), &backend);
    let batch: Batch = [Sample::new(vec![0, 3, 6, 1, 3], vec![true; 5])].into_iter().collect();
    let rows = Rows { weights: vec![1.0, 0.5, 2.0, 1.0], ..Rows::next_token(&batch) };
    let state = RecurrentState::default();
    let pass = Pass { draws: None, batch: &batch, rows: &rows, features: None, guesses: &[], state: &state };
    let teacher = TeacherPredictions::new(&head, wave(4, 6, 2.0), vec![0, 1, 2, 3]);
    let predictions = Predictions::from(Value::constant(hidden_states));
    let step = Normalisers::of(terms, &rows);
    let losses = Losses::new(terms, Key::new(0));
    let (scores, mut seeds) = losses.score(&head, &predictions, &pass, Some(&teacher), Some(&step)).unwrap();
    let tally = scores.read(&backend).unwrap();
    (terms.iter().map(|(name, term)| term.weight() * tally.loss(name)).sum(), seeds.remove(0).1)
}

/// Cross-entropy, KL and smooth L1 together, summed over the predictions rather than averaged.
struct PlainSum;

impl LossTerm for PlainSum {
    fn weight(&self) -> f64 {
        1.0
    }

    fn needs(&self) -> Vec<Flow> {
        vec![Flow::TargetStates]
    }

    fn normaliser(&self, _: &Rows) -> f64 {
        1.0
    }

    fn form(&self, _: Key) -> Form {
        Form::PerRow(Rc::new(|rows: &RowInputs| {
            let own = log_softmax(&rows.logits, D::Minus1)?;
            let theirs = log_softmax(rows.teacher_logits.as_ref().unwrap(), D::Minus1)?;
            let cross_entropy = own.gather(&rows.labels.unsqueeze(1)?, 1)?.squeeze(1)?.neg()?;
            let kl = (theirs.exp()? * (theirs - own)?)?.sum(1)?;
            let gap = (&rows.hidden_states - rows.teacher_hidden_states.as_ref().unwrap())?.abs()?;
            let smooth_l1 = gap.lt(1.0)?.where_cond(&(gap.sqr()? * 0.5)?, &(&gap - 0.5)?)?.mean(1)?;
            (cross_entropy + kl)? + smooth_l1
        }))
    }
}

#[test]
fn a_plain_term_with_a_normaliser_of_its_own_equals_the_fused_ones() {
    // The predictions' weights add up to 4.5.
    let fused = "cross_entropy.weight = 4.5\nkl.weight = 4.5\nfeature.weight = 4.5";
    let fused = toml::from_str::<LossConfig>(fused).unwrap().parts();
    for device in ["cpu", "host"] {
        let (expected, expected_gradient) = score(&fused, device, wave(4, 6, 1.0));
        let (loss, gradient) = score(&[("sum", Rc::new(PlainSum))], device, wave(4, 6, 1.0));
        assert!((loss - expected).abs() < 1e-4, "{loss} is not {expected}");
        assert_close(&gradient, &expected_gradient, 1e-5, device);
    }
}

#[test]
fn the_manuals_term_matches_finite_differences_beside_a_fused_one() {
    let mut terms = LossConfig::default().parts();
    terms.push(("z_loss", Rc::new(z_loss::ZLoss { weight: 0.3 })));
    let (start, direction) = (wave(4, 6, 1.0), wave(4, 6, 5.0));
    let at = |distance: f64| score(&terms, "cpu", (&start + (&direction * distance).unwrap()).unwrap());
    let slope = (at(1e-2).0 - at(-1e-2).0) / 2e-2;
    let found: f32 = values(&(at(0.0).1 * &direction).unwrap()).iter().sum();
    assert!((f64::from(found) - slope).abs() < 1e-3 * slope.abs(), "{found} is not {slope}");
    assert!(at(0.0).0 > score(&terms[..1], "cpu", start.clone()).0 + 0.1);
}
