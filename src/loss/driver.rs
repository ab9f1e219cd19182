//! Computes the loss terms from hidden states, through the LM head a chunk of rows at a time, so that the full
//! logits never exist.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use candle_core::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};

use super::dpace;
use super::plain::{PlainRows, score_acceptance, score_output};
use super::scores::{Chunk, Scores};
use super::term::{Form, LossTerm, NamedTerm};
use crate::data::{Rows, SlotWeighting};
use crate::error::Result;
use crate::flow::Flow;
use crate::models::{Head, Pass, Predictions};
use crate::ops::{self, Objective, Tape, Truth, Value};
use crate::random::Key;
use crate::teacher::TeacherPredictions;

/// The denominators of a step's losses, summed over all its micro-batches and ranks.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Normalisers {
    /// The summed weights of all its predictions.
    pub weight: f64,
    terms: BTreeMap<String, f64>,
}

impl Normalisers {
    pub fn of(terms: &[NamedTerm], rows: &Rows) -> Self {
        let terms = terms.iter().map(|(name, term)| (name.to_string(), term.normaliser(rows)));
        Self { weight: rows.total_weight(), terms: terms.collect() }
    }
}

impl std::iter::Sum for Normalisers {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.weight += part.weight;
            for (name, more) in part.terms {
                *all.terms.entry(name).or_default() += more;
            }
        }
        all
    }
}

#[derive(Clone)]
struct ActiveTerm {
    name: &'static str,
    term: Rc<dyn LossTerm>,
    form: Form,
    weight: f32,
}

impl ActiveTerm {
    /// The term's factor on rows that are already divided by the step's total weight. It corrects for a term with
    /// its own normaliser.
    fn row_weight(&self, step: Option<&Normalisers>) -> f32 {
        self.weight * step.map_or(1.0, |step| (step.weight / step.terms[self.name]) as f32)
    }
}

/// The terms of a recipe, as one step computes them.
#[derive(Clone)]
pub struct Losses(Vec<ActiveTerm>);

/// Gradients by the name of the model's output, with `None` for the hidden states.
type Gradients = Vec<(Option<&'static str>, Tensor)>;

/// What the chunks of one micro-batch share.
#[derive(Clone, Copy)]
struct Scoring<'a> {
    head: &'a Head,
    predictions: &'a Predictions,
    /// Each row's weight.
    weights: &'a Tensor,
    /// In training, each row's weight divided by the step's total.
    shares: Option<&'a Tensor>,
    pass: &'a Pass<'a>,
    teacher: Option<&'a TeacherPredictions<'a>>,
    /// Set in training.
    step: Option<&'a Normalisers>,
}

impl Losses {
    pub fn new(terms: &[NamedTerm], key: Key) -> Self {
        let active = |(name, term): &NamedTerm| ActiveTerm {
            name,
            term: term.clone(),
            form: term.form(key.purpose(name)),
            weight: term.weight() as f32,
        };
        Self(terms.iter().map(active).collect())
    }

    /// A copy with every per-token term multiplied by `factor`.
    pub fn scaled(&self, factor: f64) -> Self {
        let mut scaled = self.clone();
        for term in scaled.0.iter_mut().filter(|term| !matches!(term.form, Form::PerBatch(..))) {
            term.weight *= factor as f32;
        }
        scaled
    }

    pub fn reads_teacher(&self) -> bool {
        self.0.iter().any(|active| match active.form {
            Form::FusedLogits(objective) => objective.reads_target(),
            _ => active.term.needs().contains(&Flow::TargetStates),
        })
    }

    /// Whether the predictions are compared with the teacher's argmax, rather than with the data.
    fn has_teacher_labels(&self) -> bool {
        let on_teacher = Objective::CrossEntropy { target_labels: true };
        self.0.iter().any(|term| matches!(term.form, Form::FusedLogits(objective) if objective == on_teacher))
    }

    /// Computes the losses. In training, which passes `step`, it also accumulates the LM head's gradient, and
    /// returns the gradients of the model's outputs, which seed the backward pass.
    pub fn score(
        &self,
        head: &Head,
        predictions: &Predictions,
        pass: &Pass,
        teacher: Option<&TeacherPredictions>,
        step: Option<&Normalisers>,
    ) -> Result<(Scores, Vec<(Value, Tensor)>)> {
        let weights = match pass.rows.weighting {
            SlotWeighting::Dpace if step.is_some() => {
                &dpace::weights(head, &predictions.hidden_states.detach(), pass)?
            }
            _ => &head.backend.send(Tensor::new(&pass.rows.weights[..], &Device::Cpu)?)?,
        };
        let shares = step
            .map(|step| (weights.to_dtype(DType::F64)? / step.weight)?.to_dtype(DType::F32))
            .transpose()?;
        let scoring = Scoring { head, predictions, weights, shares: shares.as_ref(), pass, teacher, step };
        let mut scores = Scores {
            normalisers: self
                .0
                .iter()
                .map(|active| (active.name, active.term.normaliser(pass.rows)))
                .collect(),
            teacher_labels: self.has_teacher_labels(),
            expert_counts: predictions.expert_counts.clone(),
            ..Scores::default()
        };
        let teacher_head = self.teacher_for_logits(scoring).map(TeacherPredictions::head);
        let widest = teacher_head.filter(|teacher| teacher.rows() > head.rows()).unwrap_or(head);
        // For the hidden states and for named outputs, each chunk's part of the gradient.
        let mut gradients: BTreeMap<Option<&str>, Vec<Tensor>> = BTreeMap::new();
        for rows in widest.chunks(pass.rows.predicted.len()) {
            let (chunk, parts) = self.score_chunk(scoring, rows)?;
            scores.chunks.push(chunk);
            parts.into_iter().for_each(|(output, part)| gradients.entry(output).or_default().push(part));
        }
        let mut seeds = Vec::new();
        for (output, parts) in gradients {
            let value = output.map_or(&predictions.hidden_states, |name| &predictions.outputs[name]);
            seeds.push((value.clone(), Tensor::cat(&parts, 0)?));
        }
        for ActiveTerm { name, form, weight, .. } in &self.0 {
            let Form::PerBatch(output, term) = form else { continue };
            let output = &predictions.outputs[output.name];
            let scale = step.map(|step| weight / step.terms[*name] as f32);
            let (loss, gradient) = score_output(&head.backend, &**term, &output.detach(), scale)?;
            scores.batch_losses.push((name, loss));
            seeds.extend(gradient.map(|gradient| (output.clone(), gradient)));
        }
        Ok((scores, seeds))
    }

    /// The teacher, if a term or an evaluation reads its logits.
    fn teacher_for_logits<'a>(&self, scoring: Scoring<'a>) -> Option<&'a TeacherPredictions<'a>> {
        let reads_logits = |active: &ActiveTerm| match active.form {
            Form::FusedLogits(objective) => objective.reads_target(),
            Form::PerRow(_) | Form::OnAcceptance(..) => active.term.needs().contains(&Flow::TargetStates),
            _ => false,
        };
        scoring.teacher.filter(|_| scoring.step.is_none() || self.0.iter().any(reads_logits))
    }

    /// The chunk's losses, and in training the gradients of its hidden states and of its rows of named outputs.
    fn score_chunk(&self, scoring: Scoring, rows: Range<usize>) -> Result<(Chunk, Gradients)> {
        let Scoring { head, predictions, pass, step, .. } = scoring;
        let own_rows = |all: &Value| all.detach().narrow(0, rows.start, rows.len());
        let backend = &head.backend;
        let predicted = pass.rows.predicted[rows.clone()].iter();
        let labels = Vec::from_iter(predicted.map(|&at| head.column(pass.batch.tokens[at as usize])));
        let shares = scoring.shares.map(|all| all.narrow(0, rows.start, rows.len())).transpose()?;
        let scales = |term: &ActiveTerm| {
            shares.as_ref().map(|shares| shares * f64::from(term.row_weight(step))).transpose()
        };
        let teacher = self.teacher_for_logits(scoring);
        let teacher_logits =
            teacher.map(|teacher| teacher.logits(rows.clone(), head, &labels)).transpose()?;
        let teacher_states =
            || scoring.teacher.expect("the graph supplies what a term needs").hidden_states(rows.clone());

        let tape = Tape::new(backend, step.is_some());
        let input = tape.leaf(own_rows(&predictions.hidden_states)?);
        let logits = head.project(&tape, &input)?;
        let mut seeds = Vec::new();
        let mut losses = Vec::new();
        let mut objectives = Vec::new();
        let mut fused_names = Vec::new();
        for term in &self.0 {
            match &term.form {
                Form::FusedLogits(objective) => {
                    objectives.push((*objective, term.row_weight(step)));
                    fused_names.push(term.name);
                }
                Form::FusedHiddenStates(op) => {
                    let states = head.final_states(&tape, &input)?;
                    let (loss, gradient) =
                        op(backend, &states.detach(), &teacher_states()?, scales(term)?.as_ref())?;
                    seeds.extend(gradient.map(|gradient| (states, gradient)));
                    losses.push((vec![term.name], loss));
                }
                Form::PerRow(function) => {
                    let teacher = match &teacher_logits {
                        Some(teacher) => Some([teacher.logits.clone(), teacher_states()?]),
                        None => None,
                    };
                    let states = head.final_states(&tape, &input)?;
                    let plain =
                        PlainRows::new(backend, [&logits.detach(), &states.detach()], teacher, &labels)?;
                    let (loss, [of_logits, of_states]) = plain.score(&**function, scales(term)?)?;
                    seeds.extend(of_logits.map(|gradient| (logits.clone(), gradient)));
                    seeds.extend(of_states.map(|gradient| (states, gradient)));
                    losses.push((vec![term.name], loss));
                }
                Form::PerBatch(..) | Form::OnAcceptance(..) => {}
            }
        }
        let is_total_variation = |(objective, _): &(Objective, f32)| *objective == Objective::TotalVariation;
        if self.0.iter().any(|term| matches!(term.form, Form::OnAcceptance(..)))
            && !objectives.iter().any(is_total_variation)
        {
            objectives.push((Objective::TotalVariation, 0.0));
        }
        // The accuracy needs this pass even where no term does. It comes last, since it overwrites the logits.
        if objectives.is_empty() {
            objectives.push((Objective::CrossEntropy { target_labels: false }, 0.0));
        }
        let truth = Truth { labels: &labels, target: teacher_logits.as_ref() };
        let scored = ops::score(backend, logits.detach(), &truth, &objectives, shares.as_ref())?;
        seeds.extend(scored.gradient.map(|gradient| (logits, gradient)));
        let mut gradients =
            Vec::from_iter(tape.backward(seeds, &[input])?.pop().flatten().map(|own| (None, own)));
        for term in &self.0 {
            let Form::OnAcceptance(output, function) = &term.form else { continue };
            let known = objectives.iter().position(is_total_variation).zip(teacher_logits.as_ref());
            let (column, teacher) = known.expect("the graph supplies what a term needs");
            let evidence = [&scored.losses.get_on_dim(1, column)?, &teacher.argmax];
            let values = own_rows(&predictions.outputs[output.name])?;
            let (loss, gradient) = score_acceptance(backend, &**function, &values, evidence, scales(term)?)?;
            gradients.extend(gradient.map(|gradient| (Some(output.name), gradient)));
            losses.push((vec![term.name], loss));
        }
        losses.push((fused_names, scored.losses));
        let chunk = Chunk {
            slots: pass.rows.slots[rows.clone()].into(),
            weights: scoring.weights.narrow(0, rows.start, rows.len())?,
            labels,
            losses,
            argmax: scored.argmax,
            teacher_argmax: teacher_logits.map(|teacher| teacher.argmax),
        };
        Ok((chunk, gradients))
    }
}
