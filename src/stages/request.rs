//! The inputs that the stages of one data table are planned from.

use std::sync::Arc;

use serde_json::{Value, json};

use super::counts::SampleCounts;
use crate::data::{DataFile, Selection};
use crate::distributed::Ranks;
use crate::error::{Error, Result};
use crate::io::{Source, Store};
use crate::models::{AudioSpec, BaseModel, LogitsSettings, ModelFiles};
use crate::ops::Backend;

/// Data files, and the models that their samples are for.
#[derive(Clone)]
pub struct Request {
    /// `data`, `data.mix.0` and so on, or `eval`.
    pub table: String,
    pub store: Store,
    pub files: Vec<DataFile>,
    pub selection: Selection,
    /// Files whose documents must stay out of a token stream.
    pub held_out: Vec<DataFile>,
    /// The byte offset at which the held-out text starts, if a tokenizer is trained on the text before it.
    pub holdout_start: Option<usize>,
    /// Overrides the model's chat template.
    pub chat_template: Option<DataFile>,
    pub seq_len: usize,
    pub vocab: usize,
    pub seed: u64,
    pub backend: Backend,
    pub ranks: Ranks,
    /// The files of the model whose tokenizer the samples use.
    pub model_files: Arc<ModelFiles>,
    /// How that model takes audio, if it does.
    pub audio: Option<AudioSpec>,
    pub target: Option<Arc<BaseModel>>,
    /// The logits processors that apply when the target generates.
    pub logits: LogitsSettings,
    /// The tokenizer that the data names.
    pub tokenizer: Option<Source>,
}

impl Request {
    /// A short name for the files, for messages.
    pub(super) fn input(&self) -> String {
        let name = self.files.first().and_then(|file| file.name.rsplit('/').next()).unwrap_or("the data");
        if self.files.len() <= 1 { name.into() } else { format!("{name} and {} more", self.files.len() - 1) }
    }

    pub(super) fn contents(&self) -> Vec<Value> {
        self.files.iter().map(DataFile::identity).collect()
    }

    pub(super) fn target(&self) -> &Arc<BaseModel> {
        self.target.as_ref().expect("the graph supplies what a kind of data needs")
    }

    /// Identifies the target's answers at this temperature. The model family's revision and the logits settings are
    /// included only where they matter, so that existing caches stay valid.
    pub(super) fn target_identity(&self, temperature: f64) -> Value {
        let target = self.target();
        if let Some(logits) = self.logits.in_effect(temperature) {
            json!([target.output_identity(), target.revision(), logits])
        } else if target.revision() > 1 {
            json!([target.output_identity(), target.revision()])
        } else {
            json!(target.output_identity())
        }
    }

    pub(super) fn audio(&self) -> &AudioSpec {
        self.audio.as_ref().expect("the graph supplies what a kind of data needs")
    }

    /// The recipe's `limit` on rows or windows.
    pub(super) fn limit(&self) -> Option<usize> {
        if let Selection::First(limit) = self.selection { Some(limit) } else { None }
    }

    /// Warns about skipped and truncated rows, and fails if no sample is left.
    pub(super) fn report(&self, counts: &SampleCounts) -> Result<()> {
        let SampleCounts {
            rows, samples, cut, too_long, longest_prompt, longest_skipped, unlabelled, ..
        } = *counts;
        let (input, seq_len) = (self.input(), self.seq_len);
        let mut advice = format!(
            "prompts of up to {longest_prompt} tokens need a `seq_len` of {} or more",
            longest_prompt + 1
        );
        if longest_skipped > longest_prompt {
            advice += &format!(", and {longest_skipped} keeps their answers whole");
        }
        if samples == 0 && too_long > 0 {
            let message = format!(
                "{input}: no label is left, since {too_long} prompts fill the whole `seq_len` of {seq_len}"
            );
            return Err(Error::input(message).hint(advice).key("data.seq_len"));
        } else if samples == 0 {
            return Err(Error::input(format!("{input}: none of its {rows} rows has a label"))
                .hint("a row needs an answer, or a 1 in its `loss_mask` after the first token"));
        }
        for (count, what) in [
            (
                too_long,
                format!("are skipped, since their prompts fill the whole `seq_len` of {seq_len}; {advice}"),
            ),
            (unlabelled, "are skipped, since they have no label".into()),
            (cut, format!("are cut to the `seq_len` of {seq_len}")),
        ] {
            if count > 0 {
                self.store.monitor.warn(format!("{input}: {count} of {rows} rows {what}"));
            }
        }
        Ok(())
    }

    pub(super) fn check_ids(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().position(|&token| token as usize >= self.vocab) {
            Some(at) => Err(Error::input(format!(
                "token {at} has the id {}, outside the vocabulary of {}",
                tokens[at], self.vocab
            ))
            .hint("the data must be tokenized with this model's tokenizer")),
            None => Ok(()),
        }
    }
}
