//! One step: the passes over its micro-batches, and its update. It reads from the device only at its end.

use std::collections::BTreeMap;

use candle_core::Tensor;

use super::loader::StepData;
use crate::data::{Batch, Draws, Rows};
use crate::distributed::Ranks;
use crate::error::Result;
use crate::loss::{Losses, NamedTerm, Normalisers, Scores, Tally};
use crate::metric::Basis::{
    Causality, DraftVocabulary, Labels, Objective, OwnTerm, Predictions, SlotWeights, Tokenizer,
    TrainingSamples,
};
use crate::metric::{Better, Metric, Metrics, Unit};
use crate::models::{Model, Pass};
use crate::monitor::Monitor;
use crate::nn::RecurrentState;
use crate::ops::{Backend, Clipping, Tape};
use crate::optim::{Ema, Optimizers};
use crate::random::Key;
use crate::teacher::{Teacher, TeacherOutputs};

pub const LOSS: Metric = Metric::new("train.loss", Unit::Number)
    .better(Better::Lower)
    .depends_on(&[
        TrainingSamples,
        Labels,
        Tokenizer,
        DraftVocabulary,
        Predictions,
        Causality,
        SlotWeights,
        Objective,
    ])
    .chart("Loss");
/// The unweighted value of each loss term, and the loss of each extra pass of a step policy.
pub const TERM: Metric = Metric::new("loss.*", Unit::Number)
    .better(Better::Lower)
    .depends_on(&[
        TrainingSamples,
        Labels,
        Tokenizer,
        DraftVocabulary,
        Predictions,
        Causality,
        SlotWeights,
        OwnTerm,
    ])
    .chart("Loss terms");
pub const LR: Metric = Metric::new("train.lr", Unit::Number).chart("Learning rate");
/// Logged only when there are several optimizers.
pub const OPTIMIZER_LR: Metric = Metric::new("lr.*", Unit::Number).chart("Learning rate");
pub const ACCURACY: Metric = Metric::new("train.accuracy", Unit::Fraction)
    .better(Better::Higher)
    .depends_on(&[TrainingSamples, Labels, Tokenizer, Predictions, Causality])
    .chart("Accuracy");
const SLOT_ACCURACY: Metric = Metric { name: "train.slot_*.accuracy", chart: None, ..ACCURACY }.detail();
pub const EXPERTS_IN_USE: Metric = Metric::new("train.experts_in_use", Unit::Number).chart("Experts in use");
pub const GRAD_NORM: Metric = Metric::new("train.grad_norm", Unit::Number).chart("Gradient norm");
pub const TOKENS: Metric = Metric::new("train.tokens", Unit::Count);
pub const METRICS: [Metric; 9] =
    [LOSS, TERM, LR, OPTIMIZER_LR, ACCURACY, SLOT_ACCURACY, EXPERTS_IN_USE, GRAD_NORM, TOKENS];

/// Reading scores synchronises with the device, so they stay there until the step ends or they have this many rows.
const MAX_HELD_ROWS: usize = 1 << 17;

pub type MicroBatches<'a> = dyn Iterator<Item = Result<MicroBatch>> + 'a;

/// Decides which passes a step makes.
pub trait StepPolicy {
    /// Accumulates the micro-batches' gradients. The caller then makes the step's final optimizer update.
    fn accumulate(&self, step: &mut Step, micro_batches: &mut MicroBatches) -> Result<()>;

    /// Its cost, in units of one forward and backward pass.
    fn passes(&self) -> f64 {
        1.0
    }

    /// Whether a step's result depends on how it is split into micro-batches.
    fn depends_on_split(&self) -> bool {
        false
    }
}

/// One pass over each micro-batch, on the data's own tokens.
pub struct TeacherForcing;

impl StepPolicy for TeacherForcing {
    fn accumulate(&self, step: &mut Step, micro_batches: &mut MicroBatches) -> Result<()> {
        for micro_batch in micro_batches {
            let micro_batch = &micro_batch?;
            let teacher = step.run_teacher(micro_batch)?;
            step.backward(micro_batch, &teacher, &PassOptions::default())?;
        }
        Ok(())
    }
}

/// A micro-batch with at least one token to predict.
pub struct MicroBatch {
    /// Its place among this rank's micro-batches.
    pub index: usize,
    pub batch: Batch,
    pub rows: Rows,
    pub draws: Draws,
}

/// How a pass differs from a plain one.
#[derive(Default)]
pub struct PassOptions<'a> {
    /// Pairs of a row and a token, which replaces the true token of that row in the input.
    pub guesses: &'a [(usize, u32)],
    /// For an extra pass: the name that its loss is logged under, and the weight of that loss.
    pub extra: Option<(&'static str, f64)>,
}

/// What all the steps of a run share.
#[derive(Clone, Copy)]
pub struct StepContext<'a> {
    pub model: &'a dyn Model,
    /// Present only if a loss term or the model needs it.
    pub teacher: Option<&'a dyn Teacher>,
    /// Whether each label is known to be the teacher's argmax.
    pub labels_are_argmax: bool,
    pub terms: &'a [NamedTerm],
    pub batch_size: usize,
    pub accumulate: usize,
    pub max_norm: Option<f64>,
    pub backend: &'a Backend,
    pub ranks: &'a Ranks,
    pub key: Key,
    pub monitor: &'a Monitor,
}

pub struct Step<'a, 'b> {
    pub context: StepContext<'b>,
    /// For its random draws.
    pub key: Key,
    /// What the next pass starts from.
    pub state: RecurrentState,
    optimizers: &'a mut Optimizers<'b>,
    ema: Option<&'a Ema>,
    lr_multiplier: f64,
    losses: Losses,
    normalisers: Normalisers,
    /// Scores that are still on the device, each with the name of its extra pass, or `None` for a main pass.
    scores: Vec<(Option<&'static str>, Scores)>,
    held_rows: usize,
    /// The sums of the scores that have been read.
    tallies: BTreeMap<Option<String>, Tally>,
    updates: Vec<Clipping>,
}

pub struct Outcome {
    pub metrics: Metrics,
    pub state: RecurrentState,
    /// Set if the loss or the gradient was not finite.
    pub divergence: Option<String>,
}

impl<'a, 'b> Step<'a, 'b> {
    /// `number` is the number of steps before this one.
    pub fn new(
        context: StepContext<'b>,
        number: u64,
        lr_multiplier: f64,
        optimizers: &'a mut Optimizers<'b>,
        ema: Option<&'a Ema>,
        state: RecurrentState,
    ) -> Self {
        Self {
            context,
            key: context.key.purpose("step").with(number as usize),
            state,
            optimizers,
            ema,
            lr_multiplier,
            losses: Losses::new(context.terms, context.key.purpose("loss").with(number as usize)),
            normalisers: Normalisers::default(),
            scores: Vec::new(),
            held_rows: 0,
            tallies: BTreeMap::new(),
            updates: Vec::new(),
        }
    }

    /// Runs the step. On a single rank a signal can abandon it between micro-batches, when only gradients have
    /// changed.
    pub fn take(mut self, policy: &dyn StepPolicy, data: &StepData) -> Result<Outcome> {
        let StepContext { model, terms, batch_size, ranks, monitor, .. } = self.context;
        ranks.check_stop(monitor)?;
        let key = self.key;
        let micro_batch = |index: usize| {
            let batch = data.get(index)?;
            let draws = Draws { key, first: (index * ranks.world_size + ranks.rank) * batch_size };
            Ok(MicroBatch { index, rows: model.rows(&batch, draws), batch, draws })
        };
        let mut tokens = 0;
        // The normalisers need every micro-batch. Only the first is kept, and the others are built again in turn.
        let mut first = None;
        let each = (0..data.len()).map(|index| {
            let own: MicroBatch = micro_batch(index)?;
            tokens += own.batch.tokens.len();
            let normalisers = Normalisers::of(terms, &own.rows);
            first.get_or_insert(own);
            Ok(normalisers)
        });
        let own = each.sum::<Result<Normalisers>>().map(|normalisers| (normalisers, tokens));
        let (normalisers, tokens): (Vec<_>, Vec<_>) = ranks.all_gather_results(own)?.into_iter().unzip();
        self.normalisers = normalisers.into_iter().sum();

        let mut metrics = self.learning_rates();
        metrics.extend([TOKENS.is(tokens.iter().sum::<usize>() as f64)]);
        if self.normalisers.weight == 0.0 {
            return Ok(Outcome { metrics, state: self.state, divergence: None });
        }
        let is_empty = |own: &Result<MicroBatch>| own.as_ref().is_ok_and(|own| own.rows.is_empty());
        let all = first.map(Ok).into_iter().chain((1..data.len()).map(micro_batch));
        policy.accumulate(&mut self, &mut all.filter(|own| !is_empty(own)))?;
        self.update()?;
        self.report(metrics)
    }

    pub fn run_teacher(&self, micro_batch: &MicroBatch) -> Result<TeacherOutputs<'b>> {
        let StepContext { model, teacher, monitor, .. } = self.context;
        monitor.check_stop()?;
        let MicroBatch { batch, rows, .. } = micro_batch;
        let layers = &model.drafting().target_layers;
        let mut outputs = TeacherOutputs::of(teacher, layers, self.losses.reads_teacher(), batch, rows)?;
        if let Some(predictions) = &mut outputs.predictions {
            predictions.labels_are_argmax = self.context.labels_are_argmax;
        }
        Ok(outputs)
    }

    /// The model's hidden states, with no gradient.
    pub fn predict(&self, micro_batch: &MicroBatch, teacher: &TeacherOutputs) -> Result<Tensor> {
        let MicroBatch { batch, rows, .. } = micro_batch;
        let pass = Pass {
            draws: None,
            batch,
            rows,
            features: teacher.features.as_ref(),
            guesses: &[],
            state: &self.state,
        };
        let tape = Tape::new(self.context.backend, false);
        Ok(self.context.model.forward(&tape, &pass)?.hidden_states.detach())
    }

    /// A forward and backward pass. It accumulates gradients and scores, updates the recurrent state, and returns
    /// the hidden states.
    pub fn backward(
        &mut self,
        micro_batch: &MicroBatch,
        teacher: &TeacherOutputs,
        options: &PassOptions,
    ) -> Result<Tensor> {
        let MicroBatch { batch, rows, .. } = micro_batch;
        let features = teacher.features.as_ref();
        let pass = Pass {
            draws: Some(micro_batch.draws),
            batch,
            rows,
            features,
            guesses: options.guesses,
            state: &self.state,
        };
        let model = self.context.model;
        let tape = Tape::new(self.context.backend, true);
        let predictions = model.forward(&tape, &pass)?;
        let losses = self.losses.scaled(options.extra.map_or(1.0, |(_, factor)| factor));
        let (scores, seeds) = losses.score(
            model.head(),
            &predictions,
            &pass,
            teacher.predictions.as_ref(),
            Some(&self.normalisers),
        )?;
        tape.backward(seeds, &[])?;
        self.scores.push((options.extra.map(|(name, _)| name), scores));
        // A batch's fixed overhead is about that of 64 rows.
        self.held_rows += rows.predicted.len() + 64;
        if self.held_rows > MAX_HELD_ROWS {
            self.read_scores()?;
        }
        self.state = predictions.state;
        Ok(predictions.hidden_states.detach())
    }

    /// Applies the gradients so far. All ranks must call it together.
    pub fn update(&mut self) -> Result<()> {
        let StepContext { ranks, max_norm, backend, .. } = self.context;
        self.updates.push(self.optimizers.step(ranks, self.lr_multiplier, max_norm)?);
        self.ema.map_or(Ok(()), |ema| ema.update(backend, self.optimizers.updates))
    }

    fn learning_rates(&self) -> Metrics {
        let groups = self.optimizers.groups;
        let mut metrics = Metrics::from([LR.is(self.lr_multiplier * groups[0].optimizer.lr())]);
        if groups.len() > 1 {
            for group in groups {
                metrics.insert(OPTIMIZER_LR.of(group.name), self.lr_multiplier * group.optimizer.lr());
            }
        }
        metrics
    }

    fn read_scores(&mut self) -> Result<()> {
        for (name, scores) in self.scores.drain(..) {
            self.tallies.entry(name.map(String::from)).or_default().add(&scores.read(self.context.backend)?);
        }
        self.held_rows = 0;
        Ok(())
    }

    /// The sums of all ranks' passes, by their names.
    fn tallies(&mut self) -> Result<BTreeMap<Option<String>, Tally>> {
        self.read_scores()?;
        let own = std::mem::take(&mut self.tallies);
        let mut all: BTreeMap<Option<String>, Tally> = BTreeMap::new();
        for (name, tally) in self.context.ranks.all_gather(own)?.into_iter().flatten() {
            all.entry(name).or_default().add(&tally);
        }
        Ok(all)
    }

    fn report(mut self, mut metrics: Metrics) -> Result<Outcome> {
        let terms = self.context.terms;
        let tallies = self.tallies()?;
        let mut total = 0.0;
        for (pass, tally) in &tallies {
            let loss: f64 = terms.iter().map(|(name, term)| term.weight() * tally.loss(name)).sum();
            metrics.insert(pass.as_ref().map_or(LOSS.name.into(), |pass| TERM.of(pass)), loss);
            total += loss;
        }
        let main = &tallies[&None];
        let norms: Vec<f64> =
            self.updates.iter().map(|update| update.norm(self.context.backend)).collect::<Result<_, _>>()?;
        metrics.extend([ACCURACY.is(main.accuracy()), GRAD_NORM.is(norms[0])]);
        metrics.extend(terms.iter().map(|(name, _)| (TERM.of(name), main.loss(name))));
        metrics.extend(main.accuracy_by_slot().map(|(slot, share)| (SLOT_ACCURACY.of_slot(slot), share)));
        metrics.extend(main.experts_in_use().map(|count| EXPERTS_IN_USE.is(count)));
        let norm: f64 = norms.iter().sum();
        let is_finite = total.is_finite() && norm.is_finite();
        let divergence = (!is_finite).then(|| format!("the loss is {total} and the gradient norm is {norm}"));
        Ok(Outcome { metrics, state: self.state, divergence })
    }
}
