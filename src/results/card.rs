//! The model card of an export.

use std::path::Path;

use super::Summary;
use super::summary::code;
use crate::error::Result;
use crate::store::atomic;

pub struct Card<'a> {
    pub name: &'a str,
    pub model: String,
    pub step: u64,
    /// The hub id of the checkpoint that it was made from.
    pub base: Option<&'a str>,
    /// The hub id or folder name of the model that it drafts for.
    pub target: Option<String>,
    /// The figures of exactly these weights, if they were measured.
    pub summary: Option<&'a Summary>,
}

impl Card<'_> {
    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut page = String::from("---\nlibrary_name: transformers\n");
        page.extend(self.base.map(|base| format!("base_model: {base}\n")));
        page += &format!(
            "---\n\n# {}\n\n{}, after {} steps of training with runner.\n",
            code(self.name),
            code(&self.model),
            self.step
        );
        if let Some(target) = &self.target {
            page += &format!(
                "\nIt is a draft for speculative decoding with {}. Pass it to `generate` in transformers as \
                 `assistant_model`, or run:\n\n```sh\nrunner generate TARGET --draft THIS_FOLDER --prompt \"...\"\n```\n",
                code(target)
            );
        }
        if let Some(summary) = self.summary {
            page += &format!("\n## Measured\n\n{}\n", summary.markdown_table());
            page.extend(summary.verdict().map(|verdict| format!("\n{verdict}\n")));
        }
        atomic::write(&folder.join("README.md"), page)
    }
}
