//! Nodes with typed ports, and the check that each need is met.

use std::fmt;

use serde::Serialize;

use crate::error::{Error, Result};
use crate::types::Flow;

impl Flow {
    /// Its name, and how a recipe provides it.
    fn words(self) -> (&'static str, &'static str) {
        const TARGET: &str = "add a [target] with its `source`";
        const HELD_OUT: &str = "set `data.holdout` or `eval.path`, or remove this table";
        match self {
            Self::Tokenizer => (
                "a tokenizer",
                "the model's folder needs a tokenizer.json; ids need none with `kind = \"tokenized\"`",
            ),
            Self::Prompts => ("prompts", "set `data.path`"),
            Self::Samples => ("samples", "set `data.path`"),
            Self::Transcripts => ("transcripts", "set `data.path`"),
            Self::AudioInput => ("audio input", "use a Voxtral as the target or the model"),
            Self::HeldOutSamples => ("held-out samples", HELD_OUT),
            Self::KeptLayers => ("the kept layers", "add a [prune]"),
            Self::TargetStates => ("the target's states", TARGET),
            Self::DraftVocabulary => ("the draft vocabulary", "set `model.draft_vocab_size`"),
            Self::TargetFeatures => ("the target's inner states", TARGET),
            Self::PredictedFeatures => (
                "states to compare with the target's",
                "make the [model] as wide as its [target], or remove this table",
            ),
            Self::TokenInputs => (
                "inputs that predictions can replace",
                "this kind of [model] reads only masks there; remove this table",
            ),
            Self::RouterStatistics => {
                ("router statistics", "only a [model] with experts has them; remove this table")
            }
            Self::TargetDecoding => ("the target's decoding", TARGET),
            Self::Predictions => ("predictions", "add a [model]"),
            Self::Gradients => {
                ("gradients", "add a term such as [loss.cross_entropy], or remove [loss] altogether")
            }
        }
    }
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Port {
    pub flow: Flow,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub width: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vocab: Option<usize>,
}

impl From<Flow> for Port {
    fn from(flow: Flow) -> Self {
        Self { flow, width: None, vocab: None }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = [("width", self.width), ("vocabulary", self.vocab)];
        let sizes: Vec<String> =
            sizes.iter().filter_map(|(name, size)| Some(format!("{name} {}", (*size)?))).collect();
        f.write_str(self.flow.words().0)?;
        if sizes.is_empty() { Ok(()) } else { write!(f, " ({})", sizes.join(", ")) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Source,
    Stage,
    Step,
    Evaluation,
}

#[derive(Debug, Clone, Serialize)]
pub struct Node {
    /// The recipe's table that it comes from, and after a space what it does there.
    pub name: String,
    pub phase: Phase,
    pub detail: String,
    /// For a stage, whether its output is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached: Option<bool>,
    pub needs: Vec<Edge>,
    pub gives: Vec<Port>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Edge {
    pub flow: Flow,
    pub from: String,
}

/// Nodes in the order in which they run.
#[derive(Default, Serialize)]
pub struct Wiring(pub Vec<Node>);

impl Wiring {
    /// Finds the nearest earlier node that gives each of a table's needs. Gradients come from all their givers.
    pub fn connect(&self, table: &str, needs: &[Flow]) -> Result<Vec<Edge>> {
        let mut edges = Vec::new();
        for &flow in needs {
            let givers: Vec<&Node> =
                self.0.iter().filter(|node| node.gives.iter().any(|port| port.flow == flow)).collect();
            if givers.is_empty() {
                let (what, mend) = flow.words();
                return Err(Error::input(format!(
                    "[{table}] needs {what}, which no part of the recipe gives"
                ))
                .hint(mend)
                .key(table));
            }
            let first = if flow == Flow::Gradients { 0 } else { givers.len() - 1 };
            edges.extend(givers[first..].iter().map(|node| Edge { flow, from: node.name.clone() }));
        }
        Ok(edges)
    }

    pub fn add(
        &mut self,
        name: &str,
        phase: Phase,
        detail: String,
        needs: &[Flow],
        gives: &[Port],
    ) -> Result<&mut Node> {
        let edges = self.connect(name.split(' ').next().unwrap_or(name), needs)?;
        Ok(self.0.push_mut(Node {
            name: name.into(),
            phase,
            detail,
            cached: None,
            needs: edges,
            gives: gives.into(),
        }))
    }

    /// Whether any node, or any of one phase, reads from `giver`.
    pub fn uses(&self, giver: &str, phase: Option<Phase>) -> bool {
        let mut readers = self.0.iter().filter(|node| phase.is_none_or(|phase| node.phase == phase));
        readers.any(|node| node.needs.iter().any(|edge| edge.from == giver))
    }
}
