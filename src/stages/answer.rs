//! The stage in which the target answers prompts.

use std::sync::Arc;

use serde_json::json;

use super::shelf::Writer;
use super::{Entry, Tokenize};
use crate::data::{Answering, Dataset};
use crate::decode::Generator;
use crate::error::Result;
use crate::model::Repository;
use crate::monitor::Unit;
use crate::ops::Backend;
use crate::types::{Key, Sample};

#[derive(Clone)]
pub struct Answer {
    pub prompts: Tokenize,
    pub target: Arc<Repository>,
    pub settings: Answering,
    pub seed: u64,
    pub backend: Backend,
}

impl Answer {
    pub fn entry(&self) -> Entry {
        let identity = json!({
            "prompts": self.prompts.entry().key,
            "target": self.target.hash(),
            "settings": self.settings,
            "seed": (self.settings.temperature > 0.0).then_some(self.seed),
            "arithmetic": self.backend.arithmetic(),
        });
        Entry::new(&self.target.source.store, "answer", identity)
    }

    /// `prompts` are the output of `self.prompts`.
    pub fn run(&self, prompts: &Dataset) -> Result<Dataset> {
        Ok(self.entry().samples(|writer| self.fill(prompts, writer))?.0)
    }

    fn fill(&self, prompts: &Dataset, writer: &mut Writer) -> Result<()> {
        let (target, monitor) = (self.target.load(&self.backend)?, &self.target.source.store.monitor);
        let generator = Generator {
            target: &target,
            draft: None,
            max_new_tokens: self.settings.max_new_tokens,
            max_length: self.prompts.seq_len,
            temperature: self.settings.temperature as f32,
            stop_tokens: &self.target.stop_tokens,
            key: Key::new(self.seed).purpose("answer"),
            monitor,
        };
        let name = format!("answer {}", self.prompts.input());
        let task = monitor.task(name, Unit::Items, writer.counts.rows as u64, prompts.len() as u64);
        generator.answer_all(prompts, writer.counts.rows, &task, |batch: Vec<Sample>, completions| {
            for (mut sample, completion) in batch.into_iter().zip(completions) {
                // Padding slots that only the target has mean nothing to the model.
                let known =
                    completion.ids.iter().take_while(|&&token| (token as usize) < self.prompts.vocab).count();
                sample.push_answer(&completion.ids[..known]);
                writer.counts.rows += 1;
                if known > 0 {
                    writer.push(&sample);
                }
            }
            writer.commit()
        })
    }
}
