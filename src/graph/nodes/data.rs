//! The training and held-out data of a recipe: their files, and the stages that make samples of them.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use serde_json::{Value, json};

use super::sources::Sources;
use crate::cost::{Cost, SampleShape};
use crate::data::audio::Clips;
use crate::data::{DataFile, DataKind, Dataset, Reader, Selection, tokenized};
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::graph::wiring::{Graph, Node, Phase, Port, missing, once};
use crate::io::Store;
use crate::recipe::Recipe;
use crate::stages::{
    Answer, Labels, Random, Request, SampleCounts, Stage, TokenFiles, Tokenize, TokenizeText, Transcribe,
};

/// The held-out samples of data that is made up, unless `[eval]` says how many.
const DRAWN_SAMPLES: usize = 8;

/// The files of `[data]` or of `[eval]`.
pub struct Files {
    pub table: &'static str,
    pub files: Vec<DataFile>,
    pub selection: Selection,
    /// Files whose documents must stay out of its token stream.
    pub held_out: Vec<DataFile>,
}

impl Files {
    /// Those for training, and those of `eval.path`.
    pub fn find(recipe: &Recipe, store: &Store) -> Result<(Self, Option<Self>)> {
        let Recipe { data, eval, .. } = recipe;
        if data.holdout.is_some() && eval.path.is_some() {
            return Err(Error::input("`data.holdout` and `eval.path` both name held-out data")
                .hint("keep one; `unset = [\"eval.path\"]` or `--unset` drops an inherited key")
                .key("data.holdout"));
        }
        let find = |table, path, sha256, selection| {
            let files = data
                .kind
                .files(store, path, sha256, selection)
                .map_err(|error| error.key(format!("{table}.path")))?;
            Ok::<_, Error>(Self { table, files, selection, held_out: Vec::new() })
        };
        let training = find("data", data.path.as_ref(), data.sha256.as_ref(), data.selection())?;
        let drawn =
            || eval.batches.map_or(DRAWN_SAMPLES, |batches| batches.saturating_mul(recipe.eval_batch_size()));
        let limit = eval.limit.or(data.kind.is_endless().then(drawn));
        let held_out = (eval.path.is_some() || data.kind.is_endless())
            .then(|| find("eval", eval.path.as_ref(), eval.sha256.as_ref(), Selection::first(limit)));
        Ok((training, held_out.transpose()?))
    }
}

/// Some files, and the stages that they pass through.
pub struct Input {
    pub table: &'static str,
    pub files: Vec<DataFile>,
    stages: Vec<Rc<dyn Stage>>,
}

type Work<T> = Rc<dyn Fn() -> Result<T>>;

impl Input {
    /// Adds the stages' nodes. The caller says what the last one gives, from the work that is returned.
    pub fn add_to(
        graph: &mut Graph,
        kind: &DataKind,
        request: Request,
        sources: &Sources,
    ) -> Result<(Self, Work<Dataset>)> {
        let table = request.table;
        if let Some(flow) =
            kind.needs().into_iter().find(|flow| sources.offers.iter().all(|offer| offer.flow != *flow))
        {
            return Err(missing(table, flow));
        }
        let mut input = Self { table, files: request.files.clone(), stages: Vec::new() };
        let port = |flow: Flow| Port { vocab: Some(request.vocab), ..flow.into() };
        let mut rows = |reader: Arc<dyn Reader>| -> Result<(String, Work<Dataset>)> {
            let needs = Vec::from_iter(reader.needs_tokenizer().then_some(Flow::Tokenizer));
            let (stage, node) = input.add(graph, Tokenize { reader, request: request.clone() });
            node.requires_all(&needs, &sources.offers)?;
            Ok((stage.key(), once(move || stage.run())))
        };
        let samples = match kind {
            DataKind::Tokenized => rows(Arc::new(tokenized::Tokenized))?.1,
            DataKind::Chat(chat) => rows(Arc::new(chat.clone()))?.1,
            DataKind::Prompts(config) => {
                let (key, tokenize) = rows(Arc::new(config.clone()))?;
                let prompts = graph.last().gives(port(Flow::Prompts), tokenize);
                let (stage, node) =
                    input.add(graph, Answer { request, config: config.clone(), prompts: key });
                let prompts = node.reads(&prompts);
                let engine = node.requires(sources.engine.as_ref(), Flow::TargetDecoding)?;
                once(move || stage.run(&prompts.get()?, &*engine.work))
            }
            DataKind::Audio(config) => {
                let (stage, node) = input.add(graph, Transcribe::new(config, request.clone())?);
                node.requires(sources.audio.as_ref(), Flow::AudioInput)?;
                let engine = node.requires(sources.engine.as_ref(), Flow::TargetDecoding)?;
                let key = stage.key();
                let transcripts = node.gives(port(Flow::Transcripts), once(move || stage.run(&*engine.work)));
                let (stage, node) = input.add(graph, Labels::new(request, Some(key)));
                let transcripts = node.reads(&transcripts);
                once(move || stage.run(transcripts.get()?))
            }
            DataKind::PseudoLabels => {
                let (stage, node) = input.add(graph, Labels::new(request, None));
                node.requires(sources.audio.as_ref(), Flow::AudioInput)?;
                once(move || stage.run(stage.own_files()))
            }
            DataKind::Text(config) => {
                let (stage, node) = input.add(graph, TokenizeText::new(config, request)?);
                node.requires_all(&kind.needs(), &sources.offers)?;
                once(move || stage.run())
            }
            DataKind::Tokens(config) => {
                let (stage, _) = input.add(graph, TokenFiles { config: config.clone(), request });
                once(move || stage.run())
            }
            DataKind::Random => {
                let (stage, _) = input.add(graph, Random(request));
                once(move || stage.run())
            }
        };
        Ok((input, Rc::new(move || samples().map_err(|error| error.key(format!("{table}.path"))))))
    }

    fn add<'a, S: Stage + 'static>(&mut self, graph: &'a mut Graph, stage: S) -> (Rc<S>, &'a mut Node) {
        let node = graph.add(format!("{} {}", self.table, stage.name()), Phase::Stage, stage.detail());
        node.cached = stage.is_cached();
        node.key = Some(stage.key());
        node.revision = stage.revision();
        let stage = Rc::new(stage);
        self.stages.push(stage.clone());
        (stage, node)
    }

    /// What a run's id holds of it.
    pub fn identity(&self, kind: &DataKind) -> Value {
        let hashes = json!(Vec::from_iter(self.files.iter().map(|file| &file.hash)));
        match kind {
            // In a manifest the column only finds the files, and in Parquet it chooses the clips.
            DataKind::Audio(audio) if Clips::any_in_parquet(&self.files) => {
                json!([hashes, audio.audio_column])
            }
            _ => hashes,
        }
    }

    /// Those of its stages in the cache.
    pub fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.stages.iter().filter_map(|stage| stage.folder())
    }

    /// Identifies its samples.
    pub fn key(&self) -> String {
        self.stages.last().map(|stage| stage.key()).unwrap_or_default()
    }

    /// What it will give, as far as that is known without running anything.
    pub fn forecast(&self) -> Option<SampleCounts> {
        self.stages.iter().fold(None, |input, stage| stage.forecast(input))
    }

    /// Of its stages that are not cached, and of its downloads.
    pub fn cost(&self, shape: SampleShape) -> Result<Cost> {
        let downloads: u64 = self.files.iter().map(DataFile::download_bytes).sum();
        let mut costs = vec![Cost { disk: downloads as f64, ..Cost::default() }];
        let mut input = None;
        for stage in &self.stages {
            costs.push(stage.cost(input, shape)?);
            input = stage.forecast(input);
        }
        Ok(costs.into_iter().sum())
    }

    /// Does what is quick and finds bad input, and gives the most samples that there can be.
    pub fn check(&self) -> Result<usize> {
        let mut most = 0;
        for stage in &self.stages {
            most = stage.check().map_err(|error| error.key(format!("{}.path", self.table)))?.unwrap_or(most);
        }
        Ok(most)
    }
}
