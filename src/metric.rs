//! What a metric is. The part that measures one declares it, and nothing else reads meaning into its name.

use std::collections::BTreeMap;

/// Values by their metrics' dotted names.
pub type Metrics = BTreeMap<String, f64>;

/// Whether a task or a mixture's source may have this name, which becomes part of metric names such as
/// `eval.NAME.loss`. `ema` and `slot_...` are taken by the averaged weights and the draft positions.
pub fn is_valid_scope(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
        && name != "ema"
        && !name.starts_with("slot_")
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Unit {
    Number,
    /// From 0 to 1, and shown as a percentage.
    Fraction,
    Count,
    Bytes,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Better {
    Lower,
    Higher,
}

/// Something that two runs must share for their values of a metric to be comparable.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Basis {
    HeldOutSamples,
    /// The samples' labels: where they are truncated, and how the target generated them.
    Labels,
    TrainingSamples,
    Tokenizer,
    DraftVocabulary,
    /// Which tokens the model predicts, and what it sees of the text.
    Predictions,
    /// Whether the model sees the tokens that it predicts.
    Causality,
    /// All the loss terms with their weights.
    Objective,
    /// Only the loss term that the metric is named after, without its weight.
    OwnTerm,
    /// The loss weights of the draft positions, and scheduled sampling.
    SlotWeights,
    Target,
    /// How a draft proposes and its target answers.
    Decoding,
    DraftTokens,
    /// The rows and the settings of the task that the metric is named after.
    Task,
}

impl Basis {
    /// Completes the sentence "the runs ..." for runs that differ in this.
    pub fn difference(self) -> &'static str {
        match self {
            Self::HeldOutSamples => "hold out different samples",
            Self::Labels => "truncate their samples or generate their answers differently",
            Self::TrainingSamples => "train on different samples",
            Self::Tokenizer => "have different tokenizers",
            Self::DraftVocabulary => "have different draft vocabularies",
            Self::Predictions => "predict different draft positions",
            Self::Causality => "are not all causal",
            Self::Objective | Self::OwnTerm => "have different loss terms",
            Self::SlotWeights => "differ in their draft positions' weights or in scheduled sampling",
            Self::Target => "have different targets",
            Self::Decoding => "decode differently",
            Self::Task => "ask different questions in that task",
            Self::DraftTokens => "propose different numbers of tokens",
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Metric {
    /// A `*` stands for a draft position, or for the name of a loss term or an optimizer.
    pub name: &'static str,
    pub unit: Unit,
    pub better: Option<Better>,
    /// Whether it is a timing. Timings vary between identical runs, so verdicts ignore them.
    pub is_timing: bool,
    pub depends_on: &'static [Basis],
    /// The title of the report's chart that shows it.
    pub chart: Option<&'static str>,
    /// Tables leave it out unless it is asked for by name.
    pub is_detail: bool,
}

impl Metric {
    pub const fn new(name: &'static str, unit: Unit) -> Self {
        Self { name, unit, better: None, is_timing: false, depends_on: &[], chart: None, is_detail: false }
    }

    pub const fn better(self, better: Better) -> Self {
        Self { better: Some(better), ..self }
    }

    pub const fn timing(self) -> Self {
        Self { is_timing: true, ..self }
    }

    pub const fn depends_on(self, bases: &'static [Basis]) -> Self {
        Self { depends_on: bases, ..self }
    }

    pub const fn chart(self, title: &'static str) -> Self {
        Self { chart: Some(title), ..self }
    }

    pub const fn detail(self) -> Self {
        Self { is_detail: true, ..self }
    }

    /// An entry of [`Metrics`].
    pub fn is(&self, value: f64) -> (String, f64) {
        (self.name.into(), value)
    }

    /// Its name for one loss term or optimizer.
    pub fn of(&self, part: &str) -> String {
        self.name.replace('*', part)
    }

    /// Its name for one draft position, counted from 0. Position 0 gives `eval.slot_01.accuracy`.
    pub fn of_slot(&self, slot: usize) -> String {
        self.of(&format!("{:02}", slot + 1))
    }

    pub fn matches(&self, name: &str) -> bool {
        match self.name.split_once('*') {
            Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => self.name == name,
        }
    }

    /// Formats a value for display.
    pub fn show(&self, value: f64) -> String {
        match self.unit {
            Unit::Bytes => indicatif::DecimalBytes(value as u64).to_string(),
            Unit::Fraction => format!("{:.1}%", value * 100.0),
            Unit::Count => format!("{value:.0}"),
            Unit::Number if value != 0.0 && !(1e-2..1e6).contains(&value.abs()) => format!("{value:.2e}"),
            Unit::Number if value.abs() >= 100.0 => format!("{value:.0}"),
            Unit::Number => format!("{value:.3}"),
        }
    }

    /// A warning for a recipe that asks for the worst value of the metric called `name`.
    pub fn warn_of_direction(&self, name: &str, asked: Better) -> Option<String> {
        let (word, key) = match self.better.filter(|&better| better != asked)? {
            Better::Lower => ("lower", "minimize"),
            Better::Higher => ("higher", "maximize"),
        };
        Some(format!("`{name}` is better when {word}, so this chooses the worst; `{key}` chooses the best"))
    }
}
