//! The types of the edges in the graph: what one part passes to another.

use serde::Serialize;

/// What an edge carries. Parts declare the flows that they need, so the target is loaded only if one does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Flow {
    Tokenizer,
    /// A model's way of taking audio embeddings in its prompts.
    AudioInput,
    Prompts,
    Transcripts,
    Samples,
    HeldOutSamples,
    /// A task's rows, as tokens.
    Questions,
    KeptLayers,
    DraftVocabulary,
    /// The target's residual stream at some layers, or its final state, at every token.
    TargetFeatures,
    /// The target's final states at the predicted positions, and its head.
    TargetStates,
    TargetDecoding,
    /// Answers that a server writes in the target's place.
    ServerAnswers,
    Predictions,
    /// Hidden states that are as wide as the target's, and so can be compared with them.
    PredictedFeatures,
    /// A model's way of reading its own predictions in place of the data's tokens.
    TokenInputs,
    Gradients,
    #[serde(untagged)]
    Output(NamedOutput),
}

/// Something that a model gives beside its predictions, for a loss term to ask for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub struct NamedOutput {
    pub name: &'static str,
    #[serde(skip)]
    pub description: &'static str,
    /// The hint to show when a recipe needs this output and its model lacks it.
    #[serde(skip)]
    pub hint: &'static str,
}

impl Flow {
    /// Its description for `plan` and for errors, and a hint that says how a recipe can provide it.
    pub fn description_and_hint(self) -> (&'static str, &'static str) {
        const TARGET: &str = "add a [target] with its `source`";
        const HELD_OUT: &str = "set `data.holdout` or `eval.path`, or remove this table";
        match self {
            Self::Tokenizer => (
                "a tokenizer",
                "the model's folder needs a tokenizer.json; or give token ids with `kind = \"tokenized\"`",
            ),
            Self::Prompts => ("prompts", "set `data.path`"),
            Self::Samples => ("samples", "set `data.path`"),
            Self::Transcripts => ("transcripts", "set `data.path`"),
            Self::AudioInput => ("audio input", "use a Whisper or Voxtral model as the target or the model"),
            Self::HeldOutSamples => ("held-out samples", HELD_OUT),
            Self::Questions => ("questions", "set the task's `path`"),
            Self::KeptLayers => ("the kept layers", "add a [prune] table"),
            Self::TargetStates => ("the target's final hidden states", TARGET),
            Self::DraftVocabulary => ("the draft vocabulary", "set `model.draft_vocab_size`"),
            Self::TargetFeatures => ("the target's intermediate hidden states", TARGET),
            Self::PredictedFeatures => (
                "hidden states to compare with the target's",
                "give the [model] the same hidden size as its [target], or remove this table",
            ),
            Self::TokenInputs => (
                "inputs that predictions can replace",
                "this kind of [model] reads mask tokens, not its own predictions; remove this table",
            ),
            Self::Output(output) => (output.description, output.hint),
            Self::TargetDecoding => ("text generation by the target", TARGET),
            Self::ServerAnswers => ("a server's answers", "add a [target.server] with its `url`"),
            Self::Predictions => ("predictions", "add a [model]"),
            Self::Gradients => {
                ("gradients", "add a term such as [loss.cross_entropy], or remove [loss] altogether")
            }
        }
    }
}
