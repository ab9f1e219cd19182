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
    pub drafts_for: Option<Usage>,
    /// The figures of exactly these weights, if they were measured.
    pub summary: Option<&'a Summary>,
}

pub struct Usage {
    /// The target's hub id, or its folder's name.
    pub name: String,
    /// What stands for it in a command.
    pub argument: String,
    /// How other programs use the draft, in Markdown.
    pub elsewhere: String,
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
        if let Some(Usage { name, argument, elsewhere }) = &self.drafts_for {
            page += &format!(
                "\nIt is a draft for speculative decoding with {}:\n\n```sh\nrunner generate {argument} --draft THIS_FOLDER \
                 --prompt \"...\"\n```\n\n{elsewhere}",
                code(name)
            );
        }
        page.extend(self.summary.map(|summary| format!("\n## Measured\n\n{}\n", summary.markdown())));
        atomic::write(&folder.join("README.md"), page)
    }
}
