//! The model card of an export.

use std::path::Path;

use super::servers::{Draft, SERVERS};
use crate::error::Result;
use crate::io::atomic;
use crate::models::{BaseModel, ModelPlan};
use crate::results::{Summary, code};

pub struct Card<'a> {
    pub name: &'a str,
    pub model: &'a ModelPlan,
    pub target: Option<&'a BaseModel>,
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

    fn usage(&self, target: &BaseModel) -> String {
        let source = &target.files.source;
        // A hub id needs no quoting, and a folder's path means nothing elsewhere.
        let target_argument = source.commit().map_or("TARGET", |_| &source.name);
        let input = if target.audio.is_some() { "--audio CLIP" } else { "--prompt \"...\"" };
        let mut text = format!(
            "\nIt is a draft for speculative decoding with {}:\n\n```sh\nrunner generate {target_argument} --draft THIS_FOLDER {input}\n```\n",
            code(&target.files.name)
        );
        let spec = &self.model.spec;
        let has_draft_vocabulary = self.model.vocabulary_size.is_some();
        let draft = Draft {
            method: spec.method(),
            drafting: spec.drafting(),
            has_draft_vocabulary,
            target,
            target_argument,
        };
        let mut refusals = String::new();
        for server in SERVERS {
            match server.usage(&draft) {
                Ok(usage) => text += &format!("\n## In {}\n\n{usage}\n", server.name()),
                Err(why) => refusals += &format!("- {}: {why}.\n", server.name()),
            }
        }
        text + "\n## Not for\n\n" + &refusals
    }
}
