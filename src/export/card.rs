//! The model card of an export: the `README.md` that the Hugging Face hub shows. Its readers do not know runner.

use std::path::Path;
use std::sync::Arc;

use super::servers::{Draft, SERVERS};
use crate::error::Result;
use crate::eval::acceptance::{
    ACCEPTANCE_LENGTH, SLOT_ACCEPTANCE, SPEEDUP, SPEEDUP_DRAFT_TOKENS, TIMED_ACCEPTANCE_LENGTH,
};
use crate::io::atomic;
use crate::models::{BaseModel, DraftMethod, ModelPlan};
use crate::redact;
use crate::results::{Summary, code};

const THIS_FOLDER: &str = "Download this model, and replace `THIS_FOLDER` below with the path of its folder.";

const DRAFT_TERMS: &str = "The *draft length* is the number of tokens that the draft proposes at a time. The \
    *acceptance length* is the mean number of tokens generated per forward pass of the target: 1 without a draft, and \
    higher is better. The values below come from held-out data, and will differ on other kinds of input.";

const METRIC_NAMES: &str = "`eval.*` metrics were measured on held-out data, `train.*` and `loss.*` at the last \
    training step, and `perf.*` on the machine that trained the model.";

pub struct Card<'a> {
    pub name: &'a str,
    pub model: &'a ModelPlan,
    pub target: Option<&'a Arc<BaseModel>>,
    pub step: u64,
    /// The metrics of exactly these weights, if they were measured.
    pub summary: Option<&'a Summary>,
}

impl Card<'_> {
    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut sections = vec![self.metadata(), format!("# {}", code(self.name)), self.introduction()];
        match self.target {
            Some(target) => sections.extend(self.draft_usage(target)),
            None => sections.extend(self.standalone_usage()),
        }
        if let Some(summary) = self.summary {
            sections.extend(self.evaluation(summary));
        }
        atomic::write(&folder.join("README.md"), sections.join("\n\n") + "\n")
    }

    fn is_transformers_model(&self) -> bool {
        self.model.spec.method() == DraftMethod::Standalone
    }

    /// The YAML header, from which the hub builds its filters, links and code snippets.
    fn metadata(&self) -> String {
        let files = self.model.spec.files();
        let mut header = String::from("---\n");
        if self.is_transformers_model() {
            header += "library_name: transformers\n";
        }
        if files.source.commit().is_some() && !files.is_from_scratch() {
            header += &format!("base_model: {}\n", files.source.name);
        }
        header += "tags:\n- runner\n";
        if self.target.is_some() {
            header += "- speculative-decoding\n";
        }
        header + "---"
    }

    fn introduction(&self) -> String {
        let files = self.model.spec.files();
        let purpose = match self.target {
            Some(target) => format!(
                "This is a draft model for speculative decoding with the target model {}. The draft proposes \
                 several tokens, and the target verifies them in one forward pass. This can speed up generation, and \
                 the target still decides the output.",
                code(&target.files.name)
            ),
            None if !files.is_from_scratch() => {
                format!("This model was fine-tuned from {}.", code(&files.name))
            }
            None if self.model.warm.is_some() => {
                "This language model was trained from an earlier checkpoint.".into()
            }
            None => "This language model was trained from scratch.".into(),
        };
        let plural = if self.step == 1 { "" } else { "s" };
        let mut text = format!(
            "{purpose}\n\n- **Model:** {}\n\
             - **Training:** {} step{plural} with runner, a command-line tool that trains models from TOML recipes",
            code(&self.model.spec.describe()),
            self.step
        );
        if self.model.spec.lora().is_some() {
            text += "\n- **LoRA:** the adapter is merged into these weights, so PEFT is not needed";
        }
        if let Some(size) = self.model.vocabulary_size {
            text +=
                &format!("\n- **Draft vocabulary:** the draft proposes only {size} of the target's tokens");
        }
        text
    }

    fn standalone_usage(&self) -> Vec<String> {
        let mut sections = vec!["## Usage".into(), THIS_FOLDER.into()];
        if self.is_transformers_model() {
            let config = self.model.spec.config();
            let is_identifier = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            let class =
                config["architectures"][0].as_str().filter(is_identifier).unwrap_or("AutoModelForCausalLM");
            sections.push(format!(
                "### transformers\n\n```python\nfrom transformers import {class}\n\n\
                 model = {class}.from_pretrained(\"THIS_FOLDER\")\n```"
            ));
        } else {
            sections.push("Only runner can load it: transformers does not have this architecture.".into());
        }
        sections.push(runner_usage("THIS_FOLDER", self.model.spec.base()));
        sections
    }

    fn draft_usage(&self, target: &Arc<BaseModel>) -> Vec<String> {
        let source = &target.files.source;
        let mut placeholders = String::from(THIS_FOLDER);
        // A hub id needs no quoting, and a local path would mean nothing to the reader.
        let target_argument = if source.commit().is_some() {
            &source.name
        } else {
            placeholders += " Replace `TARGET` with the path of the target model.";
            "TARGET"
        };
        let mut sections = vec!["## Usage".into(), placeholders, DRAFT_TERMS.into()];

        let draft_tokens = self
            .timed_draft_tokens()
            .or(self.evaluated_draft_tokens())
            .unwrap_or(self.model.spec.drafting().usual);
        let draft = Draft { model: self.model, draft_tokens, target, target_argument };
        let mut unsupported = Vec::new();
        for server in SERVERS {
            match server.usage(&draft) {
                Ok(usage) => sections.extend([
                    format!("### {}", server.name()),
                    usage,
                    self.acceptance_note(server.draft_tokens(&draft)),
                ]),
                Err(reason) => {
                    unsupported.push(format!("- {}: {}.", server.name(), redact::shown(&reason.to_string())))
                }
            }
        }

        let arguments = format!("{target_argument} --draft THIS_FOLDER --draft-tokens {draft_tokens}");
        sections.push(runner_usage(&arguments, Some(target)));
        let mut measured = self.acceptance_note(draft_tokens);
        if let Some(speedup) = self.metric(SPEEDUP.name) {
            measured += &format!(
                " On the machine that trained the draft, with a batch size of 1, generation was {speedup:.2}× as fast \
                 as with the target alone."
            );
        }
        sections.push(measured);
        if !unsupported.is_empty() {
            let heading = "## Not supported\n\nThese programs cannot use this draft:";
            sections.extend([heading.into(), unsupported.join("\n")]);
        }
        sections
    }

    fn evaluation(&self, summary: &Summary) -> [String; 3] {
        let mut legend = String::from(METRIC_NAMES);
        if !summary.metrics_before.is_empty() {
            legend += " The columns compare the model before and after training.";
        }
        if self.target.is_some() {
            legend += " A *slot* is a position among the proposed tokens: slot 1 is the first.";
        }
        ["## Evaluation".into(), legend, summary.markdown()]
    }

    fn metric(&self, name: &str) -> Option<f64> {
        self.summary?.metrics.get(name).copied()
    }

    /// The draft length of the evaluation.
    fn evaluated_draft_tokens(&self) -> Option<usize> {
        Some(self.summary?.by_slot(SLOT_ACCEPTANCE).len()).filter(|&count| count > 0)
    }

    /// The draft length that the speed-up was timed with.
    fn timed_draft_tokens(&self) -> Option<usize> {
        self.metric(SPEEDUP_DRAFT_TOKENS.name).map(|count| count as usize)
    }

    /// A sentence with the acceptance length at this draft length.
    fn acceptance_note(&self, draft_tokens: usize) -> String {
        let length = if self.evaluated_draft_tokens() == Some(draft_tokens) {
            self.metric(ACCEPTANCE_LENGTH.name)
        } else if self.timed_draft_tokens() == Some(draft_tokens) {
            self.metric(TIMED_ACCEPTANCE_LENGTH.name)
        } else {
            None
        };
        match length {
            Some(length) => {
                format!(
                    "At a draft length of {draft_tokens}, runner measured an acceptance length of {length:.2}."
                )
            }
            None => {
                format!("The acceptance length at a draft length of {draft_tokens} has not been measured.")
            }
        }
    }
}

/// The section with a `runner generate` command. `model` decides whether its input is text or audio.
fn runner_usage(arguments: &str, model: Option<&Arc<BaseModel>>) -> String {
    let (input, note) = if model.is_some_and(|model| model.audio.is_some()) {
        ("--audio CLIP", "Replace `CLIP` with the path of an audio file.\n\n")
    } else {
        ("--prompt \"...\"", "")
    };
    format!("### runner\n\n{note}```sh\nrunner generate {arguments} {input}\n```")
}
