//! The training and held-out data of a recipe: the stages that make samples of their files.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use serde_json::{Value, json};

use super::sources::Sources;
use crate::cost::{Cost, SampleShape};
use crate::data::audio::Clips;
use crate::data::{DataFile, DataKind, Dataset, Reader, tokenized};
use crate::error::Result;
use crate::flow::Flow;
use crate::graph::wiring::{Graph, Node, Output, Phase, Port, missing, once};
use crate::stages::{
    Answer, Labels, Random, Request, SampleCounts, Stage, States, StatesSpec, TokenFiles, Tokenize,
    TokenizeText, Transcribe,
};

/// Some files, and the stages that they pass through.
pub struct Input {
    pub table: String,
    pub files: Vec<DataFile>,
    pub chat_template: Option<DataFile>,
    /// The hashes of chat templates that the model's identity does not hold.
    templates: Vec<String>,
    stages: Vec<Rc<dyn Stage>>,
    /// The target's hidden states on its samples, if those can be stored, and the work that gives the samples.
    pub states: Option<(Rc<States>, Work<Dataset>)>,
}

type Work<T> = Rc<dyn Fn() -> Result<T>>;

impl Input {
    /// Adds the stages' nodes. The caller says what the last one gives, from the work that is returned.
    pub fn add_to(
        graph: &mut Graph,
        kind: &DataKind,
        request: Request,
        sources: &Sources,
        spec: Option<&Rc<StatesSpec>>,
    ) -> Result<(Self, Work<Dataset>)> {
        let table = request.table.clone();
        if let Some(flow) =
            kind.needs().into_iter().find(|flow| sources.offers.iter().all(|offer| offer.flow != *flow))
        {
            return Err(missing(&table, flow));
        }
        let mut input = Self {
            table: table.clone(),
            files: request.files.clone(),
            chat_template: request.chat_template.clone(),
            templates: Vec::new(),
            stages: Vec::new(),
            states: None,
        };
        let seq_len = request.seq_len;
        let states_of =
            |key: String| spec.map(|spec| Rc::new(States::new(spec.clone(), &json!([key, seq_len]))));
        let mut states = None;
        let port = |flow: Flow| Port { vocab: Some(request.vocab), ..flow.into() };
        let mut rows = |reader: Arc<dyn Reader>| -> Result<(String, Work<Dataset>)> {
            let needs = Vec::from_iter(reader.needs_tokenizer().then_some(Flow::Tokenizer));
            let stage = Tokenize::new(reader, request.clone())?;
            input.templates.clone_from(&stage.templates);
            let (stage, node) = input.add(graph, stage);
            node.requires_all(&needs, &sources.offers)?;
            Ok((stage.key(), once(move || stage.run())))
        };
        let samples = match kind {
            DataKind::Tokenized => rows(Arc::new(tokenized::Tokenized))?.1,
            DataKind::Chat(chat) => rows(Arc::new(chat.clone()))?.1,
            DataKind::Prompts(config) => {
                let (key, tokenize) = rows(Arc::new(config.clone()))?;
                let prompts = graph.last().gives(port(Flow::Prompts), tokenize);
                let server = sources.server.as_ref().map(Output::get).transpose()?;
                let (stage, node) =
                    input.add(graph, Answer { request, config: config.clone(), prompts: key, server });
                if let Some(server) = &sources.server {
                    node.reads(server);
                }
                let prompts = node.reads(&prompts);
                let engine = node.requires(sources.engine.as_ref(), Flow::TargetDecoding)?;
                states = states_of(stage.key());
                let states = states.clone();
                once(move || stage.run(&prompts.get()?, &*engine.work, states.as_deref()))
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
                once(move || stage.run(stage.recipe_files()))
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
            DataKind::None => {
                graph.add(table.clone(), Phase::Stage, "none".into());
                Rc::new(|| Ok(Dataset::new(Vec::new())))
            }
            DataKind::Random => {
                let (stage, _) = input.add(graph, Random(request));
                once(move || stage.run())
            }
        };
        let states = states.or_else(|| states_of(input.key()));
        let source = states.as_ref().map(|states| states.source);
        let samples: Work<Dataset> = Rc::new(move || {
            let samples = samples().map_err(|error| error.key(format!("{table}.path")))?;
            Ok(if let Some(source) = source { samples.with_ids(source) } else { samples })
        });
        input.states = states.map(|states| (states, samples.clone()));
        Ok((input, samples))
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

    /// Its contribution to the run's id.
    pub fn identity(&self, kind: &DataKind) -> Value {
        let hashes = Value::from_iter(self.files.iter().map(DataFile::contents));
        match kind {
            // In a manifest the column only finds the files, and in Parquet it chooses the clips.
            DataKind::Audio(audio) if Clips::any_in_parquet(&self.files) => {
                json!([hashes, audio.audio_column])
            }
            _ if self.templates.is_empty() => hashes,
            _ => json!([hashes, self.templates]),
        }
    }

    /// The cache folders of its stages.
    pub fn folders(&self) -> impl Iterator<Item = PathBuf> {
        let of_states = self.states.iter().flat_map(|(states, _)| states.folders());
        self.stages.iter().filter_map(|stage| stage.folder()).chain(of_states)
    }

    /// Identifies its samples.
    pub fn key(&self) -> String {
        self.stages.last().map(|stage| stage.key()).unwrap_or_default()
    }

    /// Identifies the samples of several inputs together.
    pub fn key_of(inputs: &[Self]) -> String {
        Vec::from_iter(inputs.iter().map(Self::key)).join(" ")
    }

    /// Its sample and token counts, as far as they are known without running anything.
    pub fn forecast(&self) -> Option<SampleCounts> {
        self.stages.iter().fold(None, |input, stage| stage.forecast(input))
    }

    /// About how many samples it has, even if they have not been read.
    pub fn rough_count(&self) -> Option<usize> {
        self.forecast().map(|counts| counts.samples).or_else(|| self.stages.first()?.rough_count())
    }

    /// Whether the target has yet to write its answers.
    pub fn awaits_answers(&self) -> bool {
        self.stages
            .last()
            .is_some_and(|stage| stage.name() == Answer::NAME && stage.is_cached() == Some(false))
    }

    /// The cost of its uncached stages and its downloads.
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

    /// Runs the quick checks that find bad input, and returns an upper bound on the number of samples.
    pub fn check(&self) -> Result<usize> {
        let mut most = 0;
        for stage in &self.stages {
            most = stage.check().map_err(|error| error.key(format!("{}.path", self.table)))?.unwrap_or(most);
        }
        Ok(most)
    }
}
