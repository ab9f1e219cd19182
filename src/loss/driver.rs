//! Scores hidden states through the head, a chunk at a time, so that the full logits never exist.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use candle_core::{Device, Tensor};
use serde::{Deserialize, Serialize};

use super::plain::{PlainRows, score_output};
use super::scores::{Chunk, Scores};
use super::term::{Form, LossTerm, NamedTerm};
use crate::data::Rows;
use crate::error::Result;
use crate::flow::Flow;
use crate::models::{Head, Pass, Predictions};
use crate::ops::{self, Objective, Tape, Truth, Value};
use crate::random::Key;
use crate::teacher::TeacherPredictions;

/// What the sums of a whole step are divided by.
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
    /// Its weight on rows that are scaled by their share of the step's weight.
    fn row_weight(&self, step: Option<&Normalisers>) -> f32 {
        self.weight * step.map_or(1.0, |step| (step.weight / step.terms[self.name]) as f32)
    }
}

/// The terms of a recipe, as one step computes them.
#[derive(Clone)]
pub struct Losses(Vec<ActiveTerm>);

/// What the chunks of one micro-batch share.
#[derive(Clone, Copy)]
struct Scoring<'a> {
    head: &'a Head,
    hidden_states: &'a Tensor,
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

    /// With the terms on the predictions multiplied by `factor`.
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

    /// With the normalisers of a training `step`, it adds to a trained head's gradient, and also gives the
    /// gradients of the model's outputs, which start the backward pass.
    pub fn score(
        &self,
        head: &Head,
        predictions: &Predictions,
        pass: &Pass,
        teacher: Option<&TeacherPredictions>,
        step: Option<&Normalisers>,
    ) -> Result<(Scores, Vec<(Value, Tensor)>)> {
        let scoring =
            Scoring { head, hidden_states: &predictions.hidden_states.detach(), pass, teacher, step };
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
        let widest = teacher_head.filter(|theirs| theirs.rows() > head.rows()).unwrap_or(head);
        let mut gradients = Vec::new();
        for rows in widest.chunks(pass.rows.predicted.len()) {
            let (chunk, gradient) = self.score_chunk(scoring, rows)?;
            scores.chunks.push(chunk);
            gradients.extend(gradient);
        }
        let mut seeds = Vec::new();
        if !gradients.is_empty() {
            seeds.push((predictions.hidden_states.clone(), Tensor::cat(&gradients, 0)?));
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
            Form::PerRow(_) => active.term.needs().contains(&Flow::TargetStates),
            _ => false,
        };
        scoring.teacher.filter(|_| scoring.step.is_none() || self.0.iter().any(reads_logits))
    }

    /// The chunk's losses, and in training the gradient of its hidden states.
    fn score_chunk(&self, scoring: Scoring, rows: Range<usize>) -> Result<(Chunk, Option<Tensor>)> {
        let Scoring { head, pass, step, .. } = scoring;
        let backend = &head.backend;
        let predicted = pass.rows.predicted[rows.clone()].iter();
        let labels = Vec::from_iter(predicted.map(|&at| head.column(pass.batch.tokens[at as usize])));
        let weights = &pass.rows.weights[rows.clone()];
        let scales = |factor: f32| {
            let share = |weight: f32, step: &Normalisers| (f64::from(weight) / step.weight) as f32;
            step.map(|step| Vec::from_iter(weights.iter().map(|&weight| share(weight, step) * factor)))
        };
        let teacher = self.teacher_for_logits(scoring);
        let teacher_logits =
            teacher.map(|teacher| teacher.logits(rows.clone(), head, &labels)).transpose()?;
        let teacher_states =
            || scoring.teacher.expect("the graph supplies what a term needs").hidden_states(rows.clone());

        let tape = Tape::new(backend, step.is_some());
        let input = tape.leaf(scoring.hidden_states.narrow(0, rows.start, rows.len())?);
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
                    let scales = scales(term.row_weight(step));
                    let (loss, gradient) =
                        op(backend, &input.detach(), &teacher_states()?, scales.as_deref())?;
                    seeds.extend(gradient.map(|gradient| (input.clone(), gradient)));
                    losses.push((vec![term.name], loss));
                }
                Form::PerRow(function) => {
                    let teacher = match &teacher_logits {
                        Some(theirs) => Some([theirs.logits.clone(), teacher_states()?]),
                        None => None,
                    };
                    let plain =
                        PlainRows::new(backend, [&logits.detach(), &input.detach()], teacher, &labels)?;
                    let send = |scales: Vec<f32>| backend.send(Tensor::new(scales, &Device::Cpu)?);
                    let scales = scales(term.row_weight(step)).map(send).transpose()?;
                    let (loss, [of_logits, of_states]) = plain.score(&**function, scales)?;
                    seeds.extend(of_logits.map(|gradient| (logits.clone(), gradient)));
                    seeds.extend(of_states.map(|gradient| (input.clone(), gradient)));
                    losses.push((vec![term.name], loss));
                }
                Form::PerBatch(..) => {}
            }
        }
        // The accuracy needs this pass even where no term does. It comes last, since it overwrites the logits.
        if objectives.is_empty() {
            objectives.push((Objective::CrossEntropy { target_labels: false }, 0.0));
        }
        let truth = Truth { labels: &labels, target: teacher_logits.as_ref() };
        let scored = ops::score(backend, logits.detach(), &truth, &objectives, scales(1.0).as_deref())?;
        seeds.extend(scored.gradient.map(|gradient| (logits, gradient)));
        losses.push((fused_names, scored.losses));
        let gradient = tape.backward(seeds, &[input])?.pop().flatten();
        let chunk = Chunk {
            slots: pass.rows.slots[rows].into(),
            weights: weights.into(),
            labels,
            losses,
            argmax: scored.argmax,
            teacher_argmax: teacher_logits.map(|theirs| theirs.argmax),
        };
        Ok((chunk, gradient))
    }
}
