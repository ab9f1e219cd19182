//! The stages that supply training and held-out samples.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Models;
use super::wiring::{Flow, Phase, Port, Wiring};
use crate::data::{DataFile, DataPath, Dataset, EXTENSIONS, Sha256s};
use crate::error::{Error, Result};
use crate::model::Repository;
use crate::ops::Backend;
use crate::recipe::Recipe;
use crate::stages::{Answer, Counts, Tokenize};
use crate::types::Need;

/// Files, and the stages that make samples of them.
pub struct Supply {
    /// `data` or `eval`.
    table: &'static str,
    pub tokenize: Tokenize,
    answer: Option<Answer>,
}

/// Which files a supply reads.
pub struct Input<'a> {
    pub table: &'static str,
    pub path: &'a DataPath,
    pub sha256: Option<&'a Sha256s>,
    pub limit: Option<usize>,
    /// What its prompts are called, and then its samples.
    pub gives: (Flow, &'a [Flow]),
}

impl Supply {
    pub fn wire(
        input: &Input,
        recipe: &Recipe,
        models: &Models,
        backend: &Backend,
        wiring: &mut Wiring,
    ) -> Result<Self> {
        let Input { table, path, sha256, limit, gives: (prompts, samples) } = *input;
        let (reader, repository) = (recipe.data.kind.reader(), models.tokenizer_source().clone());
        let dimensions = models.blueprint.dimensions();
        let seq_len = recipe.data.seq_len.unwrap_or(dimensions.max_positions);
        if seq_len > dimensions.max_positions && table == "data" {
            let limit = dimensions.max_positions;
            repository
                .source
                .store
                .monitor
                .warn(format!("`seq_len` is {seq_len}, and the model was made for {limit} positions"));
        }
        let vocab =
            models.target.iter().fold(dimensions.vocab, |vocab, target| vocab.min(target.decoder.vocab));
        let files = path
            .resolve(&repository.source.store, sha256, &EXTENSIONS)
            .map_err(|error| error.key(format!("{table}.path")))?;
        let tokenize = Tokenize { reader: reader.clone(), files, repository, vocab, seq_len, limit };

        let port = |&flow: &Flow| Port { vocab: Some(vocab), ..flow.into() };
        let samples: Vec<Port> = samples.iter().map(port).collect();
        let gives = if reader.answering().is_some() { &[port(&prompts)] } else { &samples[..] };
        let needs = Vec::from_iter(reader.needs_tokenizer().then_some(Flow::Tokenizer));
        let detail = format!("{} rows of {}", reader.name(), tokenize.input());
        wiring.add(&format!("{table} tokenize"), Phase::Stage, detail, &needs, gives)?.cached =
            Some(tokenize.entry().counts().is_some());

        let mut answer = None;
        if let Some(settings) = reader.answering() {
            let (detail, needs) = (
                format!("up to {} new tokens", settings.max_new_tokens),
                [prompts, Need::TargetDecoding.into()],
            );
            let node = wiring.add(&format!("{table} answer"), Phase::Stage, detail, &needs, &samples)?;
            let target: Arc<Repository> = models.target.clone().expect("its need was met");
            let stage = Answer {
                prompts: tokenize.clone(),
                target,
                settings,
                seed: recipe.seed,
                backend: backend.clone(),
            };
            node.cached = Some(answer.insert(stage).entry().counts().is_some());
        }
        Ok(Self { table, tokenize, answer })
    }

    pub fn files(&self) -> &[DataFile] {
        &self.tokenize.files
    }

    pub fn identity(&self) -> Value {
        json!(Vec::from_iter(self.files().iter().map(|file| &file.hash)))
    }

    /// Identifies its samples.
    pub fn key(&self) -> String {
        self.answer.as_ref().map_or_else(|| self.tokenize.entry(), Answer::entry).key
    }

    /// What it gives, if that is cached. Until the answers are, each is taken to be as long as it may be.
    pub fn forecast(&self) -> Option<Counts> {
        let prompts = self.tokenize.entry().counts().filter(|counts| counts.samples > 0)?;
        let Some(answer) = &self.answer else { return Some(prompts) };
        let room = self
            .tokenize
            .seq_len
            .saturating_sub(prompts.tokens / prompts.samples)
            .min(answer.settings.max_new_tokens);
        let labels = prompts.samples * room;
        answer.entry().counts().or(Some(Counts {
            tokens: prompts.tokens + labels,
            labels,
            longest: prompts.longest + room,
            ..prompts
        }))
    }

    pub fn has_answers_to_write(&self) -> bool {
        self.answer.as_ref().is_some_and(|answer| answer.entry().counts().is_none())
    }

    /// The quick first stage, which finds any bad row, and gives the number of samples.
    pub fn read(&self) -> Result<Dataset> {
        self.tokenize.run().map_err(|error| error.key(format!("{}.path", self.table)))
    }

    /// The rest of the stages, on what [`Supply::read`] gave.
    pub fn complete(&self, read: Dataset) -> Result<Dataset> {
        let samples = self.answer.as_ref().map_or(Ok(read.clone()), |answer| answer.run(&read))?;
        if samples.len() == 0 {
            return Err(
                Error::input("the target's answers hold no token that the model knows").key(self.table)
            );
        }
        Ok(samples)
    }
}
