//! `samples/`: the text that the model generated at each evaluation.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::io::folder::entries;
use crate::io::{atomic, text};

pub const FOLDER: &str = "samples";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Text {
    pub prompt: String,
    pub text: String,
}

#[derive(Serialize, Deserialize)]
pub struct Texts {
    format: u32,
    pub step: u64,
    pub samples: Vec<Text>,
}

pub(super) fn write(run: &Path, step: u64, samples: Vec<Text>) -> Result<()> {
    atomic::write_json(
        &run.join(FOLDER).join(format!("step-{step:06}.json")),
        &Texts { format: FORMAT, step, samples },
    )
}

/// All of a run's texts, sorted by step.
pub fn read(run: &Path) -> Vec<Texts> {
    let mut all = Vec::from_iter(
        entries(&run.join(FOLDER))
            .iter()
            .filter_map(|file| text::read_stored::<Texts>(file, FORMAT).ok()?.ok()),
    );
    all.sort_by_key(|texts| texts.step);
    all
}
