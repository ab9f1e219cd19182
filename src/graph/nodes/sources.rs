//! The target and the model of a recipe as far as their configs tell, and the nodes that they give.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use crate::data::{DataKind, tokenizer};
use crate::error::{Error, Result};
use crate::export::TrainedFormat;
use crate::flow::Flow;
use crate::generate::Engine;
use crate::graph::wiring::{Edge, Graph, Output, Phase, Port, missing};
use crate::io::server::ServerConfig;
use crate::io::{Source, Store};
use crate::models::{
    AudioSpec, BaseModel, BuildContext, HiddenLayer, LogitsSettings, ModelFiles, ModelPlan, WeightPrecision,
};
use crate::ops::Backend;
use crate::recipe::Recipe;
use crate::teacher::{LiveTeacher, Teacher};

pub const TARGET: &str = "target";

pub struct Models {
    pub target: Option<Arc<BaseModel>>,
    pub model: Rc<ModelPlan>,
    /// The tokenizer that the data names, and its files' hashes.
    pub tokenizer: Option<(Source, BTreeMap<String, String>)>,
}

/// What the target and the processor give, where the recipe has them.
#[derive(Default)]
pub struct Sources {
    /// The teacher with only the layers that the draft reads, and the teacher with all layers.
    pub features: Option<Output<Rc<dyn Teacher>>>,
    pub teacher: Option<Output<Rc<dyn Teacher>>>,
    pub engine: Option<Output<Rc<Engine>>>,
    pub server: Option<Output<ServerConfig>>,
    pub audio: Option<Output<AudioSpec>>,
    /// The edges of all these outputs, and of the tokenizer.
    pub offers: Vec<Edge>,
}

impl Models {
    pub fn open(recipe: &Recipe, store: &Store, tokenizer: Option<Source>) -> Result<Self> {
        let target = recipe.target.as_ref().map(|target| target.open(store)).transpose();
        let target = target.map_err(|error| error.key("target.source"))?;
        let model = recipe.model.plan(&BuildContext {
            prune: recipe.prune.as_ref(),
            lora: recipe.lora.as_ref(),
            precision: recipe.lora.as_ref().map(|lora| lora.base_precision).unwrap_or_default(),
            tokenizer: tokenizer.as_ref(),
            seed: recipe.seed,
            seq_len: recipe.data.sources().iter().map(|source| source.seq_len).max().flatten(),
            released_defaults: &recipe.released_defaults(),
            ..BuildContext::new(store, target.as_ref())
        })?;
        let tokenizer =
            tokenizer.map(|source| tokenizer::hashes(&source).map(|hashes| (source, hashes))).transpose()?;
        let models = Self { target, model: model.into(), tokenizer };
        models.check_tokenizer()?;
        models.check_weights(false)?;
        Ok(models)
    }

    /// `data.tokenizer` must match the tokenizer that the initial weights were trained with.
    fn check_tokenizer(&self) -> Result<()> {
        let Some((source, _)) = &self.tokenizer else { return Ok(()) };
        let ModelPlan { spec, warm, .. } = &*self.model;
        let own = if spec.files().is_from_scratch() {
            warm.as_ref().and_then(|warm| warm.folder()).map(tokenizer::open).transpose()?.flatten()
        } else {
            spec.files().tokenizer()?
        };
        let Some((own, named)) = own.zip(tokenizer::open(source)?) else { return Ok(()) };
        tokenizer::first_difference(&*own, &*named, spec.dimensions().vocab_size).map_or(
            Ok(()),
            |difference| {
                Err(Error::input(format!("[model] and [data] have different tokenizers: {difference}"))
                    .hint("remove `data.tokenizer`")
                    .key("data.tokenizer"))
            },
        )
    }

    /// Checks the tensors' headers against the configs, downloading the weights only if told to.
    pub fn check_weights(&self, download: bool) -> Result<()> {
        if let Some(target) = self.target.as_ref().filter(|target| download || !target.files.needs_download())
        {
            target.stored().map_err(|error| error.key("target.source"))?;
        }
        if let Some(report) = self.model.check_weights(download)? {
            self.model.spec.files().source.store.monitor.note(report);
        }
        Ok(())
    }

    /// The model whose tokenizer and audio input prepare the samples. That is the target if it has them,
    /// since a draft must read its target's prompts.
    pub fn processor(&self) -> (&Arc<ModelFiles>, Option<&AudioSpec>) {
        let spec = &self.model.spec;
        match self
            .target
            .as_ref()
            .filter(|target| tokenizer::exists(&target.files.source) || target.audio.is_some())
        {
            Some(target) => (&target.files, target.audio.as_ref()),
            None => (spec.files(), spec.base().and_then(|base| base.audio.as_ref())),
        }
    }

    /// The bytes of weights that have yet to be downloaded, by their source.
    pub fn downloads(&self) -> BTreeMap<String, u64> {
        let files = self.target.iter().map(|target| &target.files).chain([self.model.spec.files()]);
        let weights = files
            .filter(|files| !files.is_from_scratch())
            .map(|files| (files.source.name.clone(), files.download_bytes()));
        weights
            .chain(self.model.warm.iter().map(|warm| (warm.source.name.clone(), warm.download_bytes())))
            .collect()
    }

    /// The source that holds the samples' tokenizer, if they have one.
    pub fn tokenizer_source(&self) -> &Source {
        self.tokenizer.as_ref().map_or(&self.processor().0.source, |(source, _)| source)
    }

    pub fn open_tokenizer(&self) -> Result<Option<Arc<dyn tokenizer::Tokenizer>>> {
        match &self.tokenizer {
            Some((source, _)) if !self.model.spec.files().is_from_scratch() => tokenizer::open(source),
            Some(_) => self.model.spec.files().tokenizer(),
            None => self.processor().0.tokenizer(),
        }
    }

    /// The data's own chat template, which replaces the model's.
    pub fn chat_template(recipe: &Recipe) -> Option<&Path> {
        recipe.data.kinds().find_map(DataKind::chat_template)
    }

    /// The tokenizer for generating text with the trained model, with the data's chat template if there is
    /// one.
    pub fn generation_tokenizer(&self, recipe: &Recipe) -> Result<Arc<dyn tokenizer::Tokenizer>> {
        let own = tokenizer::open_with(self.tokenizer_source(), Self::chat_template(recipe))?;
        own.ok_or_else(|| missing("eval", Flow::Tokenizer))
    }

    /// Writes the defaults that depend on the models into the recipe, so that they are part of the run's id.
    pub fn resolve_defaults(&self, recipe: &mut Recipe) {
        recipe.model.settle(&*self.model.spec);
        // An `alpha` that equals its default trains the same adapter, and so must give the same id.
        if let Some(lora) = &mut recipe.lora {
            lora.alpha = lora.alpha.filter(|&alpha| alpha != lora.rank as f64);
        }
        let is_open =
            recipe.data.seq_len.is_none() && !recipe.released_defaults().contains(&"data.seq_len".into());
        let target = self.target.as_ref().map(|target| target.decoder.max_positions);
        if is_open {
            recipe.data.seq_len = target.filter(|&context| context < self.seq_len(recipe));
        }
    }

    /// The logits processors for wherever the target generates text.
    pub fn logits(&self, recipe: &Recipe) -> Result<LogitsSettings> {
        let decodes = recipe.data.needs(Flow::TargetDecoding) || recipe.eval.speculative.is_some();
        let is_on = recipe.target.as_ref().is_some_and(|target| target.generation_config != Some(false));
        let own = match self.target.as_ref().filter(|_| decodes && is_on) {
            Some(target) => target.generation.logits_settings("`target.generation_config = false`"),
            None => Ok(LogitsSettings::default()),
        };
        let own = own.map_err(|error| error.key("target.source"))?;
        Ok(match recipe.data.prompts().next() {
            Some(data) => own.overridden(data.top_p, data.top_k, data.repetition_penalty),
            None => own,
        })
    }

    /// The sequence length. For a mixture, the longest of its sources'.
    pub fn seq_len(&self, recipe: &Recipe) -> usize {
        let usual = recipe.data.seq_len.unwrap_or(self.model.spec.dimensions().max_positions);
        recipe.data.sources().iter().map(|source| source.seq_len.unwrap_or(usual)).max().unwrap_or(usual)
    }

    /// The chat template and stop tokens that training teaches the model. A draft keeps its target's stop
    /// tokens.
    pub fn trained_format(&self, recipe: &Recipe) -> Result<TrainedFormat> {
        let template = Self::chat_template(recipe);
        let mut format =
            TrainedFormat { chat_template: template.map(PathBuf::from), stop_tokens: Vec::new() };
        for kind in recipe.data.kinds().filter(|_| self.target.is_none()) {
            format.stop_tokens.extend(match kind {
                DataKind::Chat(_) => tokenizer::open_with(self.tokenizer_source(), template)?
                    .map(|own| own.end_markers())
                    .unwrap_or_default(),
                DataKind::Text(_) | DataKind::Tokenized => {
                    Vec::from_iter(self.open_tokenizer()?.and_then(|own| own.end_token()))
                }
                _ => Vec::new(),
            });
        }
        format.stop_tokens.retain(|&id| (id as usize) < self.model.vocab);
        Ok(format)
    }

    pub fn add_to(
        &self,
        graph: &mut Graph,
        recipe: &Recipe,
        backend: &Backend,
        logits: &LogitsSettings,
    ) -> Sources {
        let mut sources = Sources::default();
        if let Some(target) = &self.target {
            let decoder = &target.decoder;
            let depth = decoder.layers.len();
            let held = if target.precision == WeightPrecision::Int8 { "frozen in int8" } else { "frozen" };
            let node =
                graph.add(TARGET, Phase::Source, format!("{}, {depth} layers, {held}", target.files.name));
            node.revision = target.revision();
            let rounds =
                recipe.target.as_ref().is_some_and(|target| backend.bf16 || target.states_dtype.is_some());
            let teacher = |depth: usize| -> Rc<dyn Fn() -> Result<Rc<dyn Teacher>>> {
                let (target, backend) = (target.clone(), backend.clone());
                Rc::new(move || {
                    Ok(Rc::new(LiveTeacher { target: target.load_first(depth, &backend)?, rounds }))
                })
            };
            let read = self.model.spec.drafting().target_layers;
            if !read.is_empty() {
                let port =
                    Port { width: Some(read.len() * decoder.hidden_size), ..Flow::TargetFeatures.into() };
                sources.features = Some(node.gives(port, teacher(HiddenLayer::depth(&read, depth))));
            }
            let port = Port {
                flow: Flow::TargetStates,
                width: Some(decoder.hidden_size),
                vocab: Some(decoder.vocab_size),
            };
            sources.teacher = Some(node.gives(port, teacher(depth)));
            let (target, backend, logits) = (target.clone(), backend.clone(), logits.clone());
            let engine = move || {
                Ok(Rc::new(Engine::new(
                    Rc::new(target.load(&backend)?),
                    &target.generation.stop_tokens,
                    logits.clone(),
                )))
            };
            sources.engine = Some(node.gives(Flow::TargetDecoding, Rc::new(engine)));
        }
        if let Some(config) = recipe.server().cloned() {
            let node = graph.add(
                "target.server",
                Phase::Source,
                config.model.clone().unwrap_or("the server's only model".into()),
            );
            sources.server = Some(node.gives(Flow::ServerAnswers, Rc::new(move || Ok(config.clone()))));
        }
        let (files, audio) = self.processor();
        let has_tokenizer = tokenizer::exists(&files.source);
        if has_tokenizer || audio.is_some() {
            let node = graph.add("processor", Phase::Source, files.name.clone());
            if has_tokenizer {
                node.offers(Flow::Tokenizer);
            }
            sources.audio = audio.cloned().map(|audio| {
                let port = Port { width: Some(audio.output_shape()[1]), ..Flow::AudioInput.into() };
                node.gives(port, Rc::new(move || Ok(audio.clone())))
            });
        }
        for node in &graph.0 {
            sources
                .offers
                .extend(node.gives.iter().map(|port| Edge { flow: port.flow, from: node.name.clone() }));
        }
        sources
    }
}
