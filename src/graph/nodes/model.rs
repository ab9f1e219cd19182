//! The nodes of `[model]` and `[prune]`.

use std::rc::Rc;

use serde_json::json;

use super::sources::{Models, Sources};
use super::split::SplitOutputs;
use crate::error::{Error, Result};
use crate::flow::Flow;
use crate::graph::wiring::{Edge, Graph, Output, Phase, Port, once};
use crate::io::Store;
use crate::models::{BuildOptions, Model, ModelSpec, Pruning, Vocabulary};
use crate::ops::Backend;
use crate::recipe::Recipe;
use crate::stages::{LayerImportance, TokenCounts};
use crate::train::checkpoint::Checkpoint;

pub struct ModelOutputs {
    /// The source's layers that it keeps.
    pub layers: Rc<dyn Fn() -> Result<Vec<usize>>>,
    pub vocabulary: Option<Output<Vocabulary>>,
    pub model: Output<Rc<dyn Model>>,
    /// Its predictions, and what else a step may read of it.
    pub offers: Vec<Edge>,
}

/// What the model's nodes are made from.
pub struct ModelInputs<'a> {
    pub recipe: &'a Recipe,
    pub models: &'a Models,
    pub sources: &'a Sources,
    /// Identifies the samples before their split.
    pub data: &'a str,
    pub split: &'a SplitOutputs,
    pub from: Option<&'a Checkpoint>,
    pub store: &'a Store,
    pub backend: &'a Backend,
}

impl ModelInputs<'_> {
    pub fn add_to(&self, graph: &mut Graph) -> Result<ModelOutputs> {
        let Self { recipe, models, sources, .. } = *self;
        let plan = models.model.clone();
        let spec = &models.model.spec;
        let ranked = self.rank_layers(graph);
        let vocabulary = self.choose_vocabulary(graph);

        let node = graph.add("model", Phase::Step, spec.describe());
        node.revision = plan.revision();
        node.reads(&self.split.samples);
        let layers: Rc<dyn Fn() -> Result<Vec<usize>>> = match (ranked, spec.pruning()) {
            (Some(ranked), _) => node.reads(&ranked).work,
            (None, Pruning::Listed(layers)) => Rc::new(move || Ok(layers.clone())),
            (None, Pruning::Ranked { .. }) => unreachable!("only a base model's layers are ranked"),
        };
        let vocabulary = vocabulary.map(|vocabulary| node.reads(&vocabulary));
        if !spec.drafting().target_layers.is_empty() {
            node.requires(sources.features.as_ref(), Flow::TargetFeatures)?;
        }
        if recipe.data.needs(Flow::AudioInput) {
            check_audio(&**spec, &node.requires(sources.audio.as_ref(), Flow::AudioInput)?)?;
        }
        let attends = spec.has_cross_attention()
            || models.target.as_ref().is_some_and(|target| target.decoder.has_cross_attention());
        if attends && recipe.data.kinds().any(|kind| !kind.needs().contains(&Flow::AudioInput)) {
            return Err(Error::input("a Whisper model needs audio, and this kind of [data] has none")
                .hint("set `kind = \"audio\"`")
                .key("data.kind"));
        }

        let build = {
            let (layers, vocabulary) = (layers.clone(), vocabulary.clone());
            let (backend, recompute) = (self.backend.clone(), recipe.train.recompute);
            move || {
                let vocabulary = vocabulary.as_ref().map(Output::get).transpose()?;
                let layers = layers()?;
                let options = BuildOptions {
                    recompute,
                    vocabulary: vocabulary.as_ref(),
                    ..BuildOptions::frozen(&backend, &layers)
                };
                plan.build(options).map(Rc::from)
            }
        };
        let width = Some(spec.dimensions().hidden_size);
        let vocab = models.model.vocabulary_size.or(Some(spec.dimensions().vocab_size));
        let model = node.gives(Port { flow: Flow::Predictions, width, vocab }, Rc::new(build));
        let mut offers = vec![model.edge.clone()];
        // Optional outputs are declared only if the recipe uses them, to keep `plan` short.
        let is_compared =
            recipe.loss.parts().iter().any(|(_, term)| term.needs().contains(&Flow::PredictedFeatures));
        if is_compared && sources.teacher.as_ref().is_some_and(|teacher| teacher.port.width == width) {
            offers.push(node.offers(Port { width, ..Flow::PredictedFeatures.into() }));
        }
        offers.extend(spec.outputs().into_iter().map(|output| node.offers(Flow::Output(output))));
        if recipe.train.scheduled_sampling.is_some() && spec.drafting().reads_predictions {
            offers.push(node.offers(Flow::TokenInputs));
        }
        Ok(ModelOutputs { layers, vocabulary, model, offers })
    }

    fn rank_layers(&self, graph: &mut Graph) -> Option<Output<Vec<usize>>> {
        let spec = &self.models.model.spec;
        let Pruning::Ranked { keep, samples } = spec.pruning() else { return None };
        let data = self.split.identify(json!([self.data, self.recipe.data.holdout]));
        let stage = LayerImportance {
            model: spec.base()?.clone(),
            data,
            samples,
            keep,
            backend: self.backend.clone(),
        };
        let kept = stage.cached();
        let detail = kept.as_ref().map_or(format!("by importance, on {samples} samples"), |kept| {
            format!("by importance: {kept:?}")
        });
        let node = graph.add("prune rank", Phase::Stage, detail);
        node.cached = Some(kept.is_some());
        node.key = Some(stage.entry().key);
        node.revision = LayerImportance::REVISION;
        let samples = node.reads(&self.split.samples);
        Some(node.gives(Flow::KeptLayers, once(move || stage.run(&samples.get()?))))
    }

    /// The draft vocabulary. Weights from `init` or `train.from` keep the one that they were trained with.
    fn choose_vocabulary(&self, graph: &mut Graph) -> Option<Output<Vocabulary>> {
        let plan = self.models.model.clone();
        let size = plan.vocabulary_size?;
        let stage = TokenCounts::new(
            self.store,
            self.split.identify(json!([self.data, self.recipe.identity()["data"]])),
            plan.vocab,
        );
        let inherits = self.from.is_some() || plan.warm.is_some();
        let detail = if inherits {
            "that of the initial weights, if they have one"
        } else {
            "the most frequent label tokens"
        };
        let node = graph.add("model vocabulary", Phase::Stage, detail.into());
        node.cached = (!inherits).then(|| stage.is_cached());
        node.key = Some(stage.entry.key.clone());
        node.revision = TokenCounts::REVISION;
        let samples = node.reads(&self.split.samples);
        let resumed =
            self.from.and_then(|from| from.state.origin.vocabulary.clone()).filter(|kept| kept.len() == size);
        let work = move || match resumed.clone().or(plan.inherited_vocabulary()?) {
            Some(kept) => Ok(kept),
            None => stage.run(&samples.get()?, size),
        };
        Some(node.gives(Port { vocab: Some(size), ..Flow::DraftVocabulary.into() }, once(work)))
    }
}

/// The model must be able to read what the processor makes of a clip.
fn check_audio(spec: &dyn ModelSpec, audio: &Output<crate::models::AudioSpec>) -> Result<()> {
    spec.check_audio(&audio.get()?)
        .map_err(|error| error.key(if spec.is_recurrent() { "model.kind" } else { "model.source" }))
}
