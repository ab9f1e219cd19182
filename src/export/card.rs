//! The model card of an export.

use std::path::Path;
use std::sync::Arc;

use super::servers::{Draft, SERVERS};
use crate::error::Result;
use crate::eval::acceptance::{
    ACCEPTANCE_LENGTH, SLOT_ACCEPTANCE, SPEEDUP, SPEEDUP_DRAFT_TOKENS, TIMED_ACCEPTANCE_LENGTH,
};
use crate::io::atomic;
use crate::models::{BaseModel, ModelPlan};
use crate::redact;
use crate::results::{Summary, code};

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
        let files = self.model.spec.files();
        let mut page = String::from("---\nlibrary_name: transformers\n");
        if files.source.commit().is_some() && !files.is_from_scratch() {
            page += &format!("base_model: {}\n", files.source.name);
        }
        let title = code(self.name);
        let model = code(&self.model.spec.describe());
        page += &format!("---\n\n# {title}\n\n{model}, after {} steps of training with runner.\n", self.step);
        page.extend(self.target.map(|target| self.usage(target)));
        page.extend(self.summary.map(|summary| format!("\n## Measured\n\n{}\n", summary.markdown())));
        atomic::write(&folder.join("README.md"), page)
    }

    fn measured(&self, metric: &str) -> Option<f64> {
        self.summary?.metrics.get(metric).copied()
    }

    /// The draft tokens of the evaluation, and those that the speed-up was timed with.
    fn measured_counts(&self) -> [Option<usize>; 2] {
        let evaluated =
            self.summary.map(|summary| summary.by_slot(SLOT_ACCEPTANCE).len()).filter(|&count| count > 0);
        [evaluated, self.measured(SPEEDUP_DRAFT_TOKENS.name).map(|count| count as usize)]
    }

    /// What a command with so many draft tokens gives on the held-out prompts.
    fn promise(&self, count: usize) -> String {
        let mut lengths =
            self.measured_counts().into_iter().zip([ACCEPTANCE_LENGTH, TIMED_ACCEPTANCE_LENGTH]);
        match lengths.find(|(own, _)| *own == Some(count)).and_then(|(_, metric)| self.measured(metric.name))
        {
            Some(length) => format!("Proposing {count} a round, its acceptance length is {length:.2}."),
            None => format!("Its acceptance length at {count} a round has not been measured."),
        }
    }

    fn usage(&self, target: &Arc<BaseModel>) -> String {
        let source = &target.files.source;
        // A hub id needs no quoting, and a folder's path means nothing elsewhere.
        let target_argument = source.commit().map_or("TARGET", |_| &source.name);
        let input = if target.audio.is_some() { "--audio CLIP" } else { "--prompt \"...\"" };
        let spec = &self.model.spec;
        let [evaluated, timed] = self.measured_counts();
        let draft_tokens = timed.or(evaluated).unwrap_or(spec.drafting().usual);
        let mut text = format!(
            "\nIt is a draft for speculative decoding with {}:\n\n```sh\nrunner generate {target_argument} --draft THIS_FOLDER \
             --draft-tokens {draft_tokens} {input}\n```\n\n{}",
            code(&target.files.name),
            self.promise(draft_tokens)
        );
        if let Some(speedup) = self.measured(SPEEDUP.name) {
            text += &format!(" On the machine that trained it, this ran at {speedup:.2}× the plain speed.");
        }
        text += "\n";
        let draft = Draft { model: self.model, draft_tokens, target, target_argument };
        let mut refusals = String::new();
        for server in SERVERS {
            match server.usage(&draft) {
                Ok(usage) => {
                    text += &format!(
                        "\n## In {}\n\n{usage}\n\n{}\n",
                        server.name(),
                        self.promise(server.draft_tokens(&draft))
                    )
                }
                Err(why) => {
                    refusals += &format!("- {}: {}.\n", server.name(), redact::shown(&why.to_string()))
                }
            }
        }
        if refusals.is_empty() { text } else { text + "\n## Not for\n\n" + &refusals }
    }
}
