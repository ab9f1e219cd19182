//! What all drafts share: their spec, their weights and their export.

use std::rc::Rc;
use std::sync::Arc;

use candle_core::DType;
use serde_json::{Value as Json, json};

use super::layers::DraftLayers;
use super::network::{DraftLayer, DraftWeights, Network};
use crate::cost::{Footprint, SampleShape};
use crate::data::{Batch, Draws, Rows, Sample};
use crate::error::Result;
use crate::flow::NamedOutput;
use crate::io::hash;
use crate::io::weights::Stored;
use crate::models::build::BuildOptions;
use crate::models::checks::with_defaults;
use crate::models::decoder::{EMBEDDING, HEAD};
use crate::models::decoding::Drafter;
use crate::models::head::Head;
use crate::models::loading::{BaseModel, GenerationConfig, Init, ModelFiles};
use crate::models::spec::{Dimensions, DraftMethod, ModelSpec};
use crate::models::state_dict::{StateDict, pending};
use crate::models::traits::{Drafting, Model, Pass, Predictions};
use crate::nn::{LayerSpec, Params};
use crate::ops::{Param, ParamSpec, Role, Tape};

/// Config keys: a scale on the input embeddings, and a soft cap on the logits.
pub const EMBEDDING_SCALE: &str = "input_embedding_scale";
pub const SOFTCAP: &str = "final_logit_softcapping";

#[derive(Clone)]
pub struct DraftSpec {
    pub network: Rc<dyn Network>,
    pub target: Arc<BaseModel>,
    /// The settings that decide what it computes. Its identity hashes them, and its export starts from a copy.
    pub architecture: Json,
    pub layers: DraftLayers,
    pub seed: u64,
}

impl ModelSpec for DraftSpec {
    fn describe(&self) -> String {
        let depth = self.layers.layers.len();
        let plural = if depth == 1 { "" } else { "s" };
        format!("{} for {}, {depth} layer{plural}", self.network.name(), self.target.files.name)
    }

    fn tensors(&self) -> Vec<ParamSpec> {
        self.network.tensors(&self.layers)
    }

    fn dimensions(&self) -> Dimensions {
        Dimensions {
            max_positions: self.layers.max_positions,
            learned_positions: false,
            ..(&self.target.decoder).into()
        }
    }

    fn files(&self) -> &Arc<ModelFiles> {
        &self.target.files
    }

    fn generation(&self) -> &GenerationConfig {
        &self.target.generation
    }

    fn base(&self) -> Option<&Arc<BaseModel>> {
        Some(&self.target)
    }

    fn identity(&self) -> String {
        hash::of_json(&json!([self.target.identity(), self.architecture]))
    }

    fn seed(&self) -> Option<u64> {
        Some(self.seed)
    }

    fn config(&self) -> Json {
        let mut config = self.architecture.clone();
        self.network.record_training(&mut config);
        config
    }

    fn method(&self) -> DraftMethod {
        self.network.method()
    }

    fn resolved(&self) -> Json {
        let (attention, mlp) = &self.layers.layers[0];
        let heads = attention.projections.heads;
        let sizes = json!({
            "intermediate_size": mlp.up.out_features, "num_attention_heads": heads.query,
            "num_key_value_heads": heads.kv, "head_dim": heads.dim, "num_hidden_layers": self.layers.layers.len(),
        });
        with_defaults(&self.network.resolved(), sizes)
    }

    fn layers(&self) -> Vec<LayerSpec> {
        (0..self.layers.layers.len()).map(|index| self.layers.layer(index)).collect()
    }

    fn drafting(&self) -> Drafting {
        self.network.drafting()
    }

    fn outputs(&self) -> Vec<NamedOutput> {
        self.network.outputs()
    }

    fn footprint(&self, SampleShape { labels, .. }: SampleShape) -> Footprint {
        let rows = self.network.chains(labels) * (self.drafting().slots as f64).min(labels);
        let matrices = self.tensors().into_iter().filter(|spec| spec.role == Role::Matrix);
        Footprint {
            rows,
            outputs: rows,
            layers: self.layers.layers.len(),
            hidden_size: self.layers.hidden_size(),
            multiply_adds: rows * matrices.map(|spec| spec.count() as f64).sum::<f64>(),
            saved_per_layer: self.layers.layer(0).saved_floats(rows),
        }
    }

    fn unpack(&self, stored: Stored) -> Vec<(String, Stored)> {
        vec![(
            stored.name.trim_start_matches("model.").replacen("layers.0.", &self.network.prefix(0), 1),
            stored,
        )]
    }

    fn ignores(&self, name: &str) -> bool {
        [EMBEDDING, HEAD].contains(&name)
    }

    fn build(&self, options: &BuildOptions) -> Result<Box<dyn Model>> {
        let target = &self.target;
        let target_head = target.decoder.head_name();
        let initial = |spec: &ParamSpec| {
            if spec.name != HEAD || !self.network.copies_head() {
                let deviation = self.network.deviation(&spec.name);
                return Init { seed: self.seed, deviation, residual_deviation: deviation }.draw(spec);
            }
            let table = target.read(&target.decoder.table(target_head))?;
            options.vocabulary.map_or(Ok(table.clone()), |vocabulary| vocabulary.rows_of(&table))
        };
        let own = self.tensors().into_iter().map(|spec| options.param(&spec, || initial(&spec)));
        let own: Vec<Param> = own.collect::<Result<_>>()?;
        let params = Params::new(&own);
        let borrow = |name: &str| target.shared(&target.decoder.table(name), options.backend);
        let head = params.find(HEAD).map_or_else(|| borrow(target_head), Ok)?;
        let layers = self.layers.layers.iter().enumerate().map(|(index, (attention, mlp))| {
            let params = params.under(&self.network.prefix(index));
            Rc::new(DraftLayer { attention: attention.build(&params), mlp: mlp.build(&params) })
        });
        let table = target.decoder.table(EMBEDDING);
        let own_embedding = (!options.keeps_source_weight(&table))
            .then(|| options.param(&table, || target.read(&table)))
            .transpose()?;
        let has_own_embedding = own_embedding.is_some();
        let number = |key: &str| self.architecture[key].as_f64().map(|value| value as f32);
        let weights = DraftWeights {
            layers: layers.collect(),
            own: own.clone(),
            embedding: own_embedding.map_or_else(|| borrow(EMBEDDING), Ok)?,
            embedding_scale: number(EMBEDDING_SCALE).unwrap_or(1.0),
            head: self.network.head(
                Head::new(head, options.backend).capped(number(SOFTCAP)).over(options.vocabulary)?,
                &params,
            ),
            norm: self.layers.norm.clone(),
            backend: options.backend.clone(),
            recompute: options.recompute,
        };
        Ok(Box::new(Draft { spec: self.clone(), weights: weights.into(), has_own_embedding }))
    }
}

struct Draft {
    spec: DraftSpec,
    weights: Rc<DraftWeights>,
    has_own_embedding: bool,
}

impl Model for Draft {
    fn params(&self) -> Vec<Param> {
        self.weights.own.clone()
    }

    fn rows(&self, batch: &Batch, draws: Draws) -> Rows {
        self.spec.network.rows(batch, draws.purpose("anchors"))
    }

    fn forward(&self, tape: &Tape, pass: &Pass) -> Result<Predictions> {
        self.spec.network.forward(&self.weights, tape, pass)
    }

    fn head(&self) -> &Head {
        &self.weights.head
    }

    fn drafting(&self) -> Drafting {
        self.spec.drafting()
    }

    fn drafter<'a>(&'a self, _: &[Sample], capacities: &[usize]) -> Result<Box<dyn Drafter + 'a>> {
        self.spec.network.drafter(&self.weights, capacities)
    }

    fn state_dict(&self, dtype: Option<DType>) -> Result<StateDict<'_>> {
        let DraftWeights { own, head, embedding, .. } = &*self.weights;
        let target = &self.spec.target;
        let dtype = dtype.map_or_else(|| target.dtype(), Ok)?;
        let mut config = self.spec.config();
        let mut tensors = Vec::from_iter(own.iter().map(|param| pending(param.name(), param, dtype)));
        if self.has_own_embedding {
            tensors.push(pending(EMBEDDING, embedding, dtype));
        }
        // vLLM refuses these tensors when the vocabulary is whole.
        if let Some(vocabulary) = &head.vocabulary {
            if own.iter().all(|param| param.name() != HEAD) {
                tensors.push(pending(HEAD, head.weight(), dtype));
            }
            tensors.extend(vocabulary.tensors(target.decoder.vocab_size)?);
            config["draft_vocab_size"] = vocabulary.len().into();
        }
        Ok(StateDict {
            config,
            generation_config: None,
            dtype,
            tensors,
            vocabulary: None,
            source: &target.files.source,
        })
    }
}
