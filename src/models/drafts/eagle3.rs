//! `kind = "eagle3"`: one layer that reads the hidden states of three target layers, and trains on its own outputs
//! for several steps (EAGLE-3, by Li, Wei, Zhang and Zhang).

use std::rc::Rc;
use std::sync::Arc;

use candle_core::Tensor;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::layers::DraftLayers;
use super::network::{DraftWeights, Network};
use super::settings::{EAGLE3, Settings, Sizes};
use crate::data::{Batch, Draws, Rows, Sample};
use crate::error::{Error, Result};
use crate::models::decoder::HEAD;
use crate::models::decoding::{Choose, DraftRequest, Drafter, Features, HiddenLayer};
use crate::models::spec::{BuildContext, DraftMethod, ModelSpec};
use crate::models::traits::{Drafting, Pass, Predictions};
use crate::nn::{CachedTokens, KvCache, Positions};
use crate::ops::{ParamSpec, Role, Segment, Tape, Value};

/// At the top level of a config, vLLM reads this key with the embedding as layer 0. Inside `eagle_config`, SGLang
/// reads it with the first decoder layer as 0.
const LAYERS: &str = "eagle_aux_hidden_state_layer_ids";

/// The depth, under the name that SpecForge gives it.
const DEPTH: &str = "ttt_length";
const DEFAULT_DEPTH: usize = 7;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Eagle3Config {
    /// The target layers whose hidden states the draft reads, counted from 0. For a target with L layers, by default
    /// 1, ⌊L/2⌋ − 1 and L − 4. For a target with few layers, they are spread so that none repeats. EAGLE-3 as
    /// published reads three layers, and llama.cpp loads no other number.
    #[schemars(length(min = 1, max = 256))]
    pub target_layers: Option<Vec<usize>>,
    /// How many tokens ahead the draft predicts in training: SpecForge's `ttt_length`. By default that of the `init`
    /// draft, or else 7.
    #[schemars(range(min = 1, max = 64))]
    pub depth: Option<usize>,
    /// The loss at each depth is weighted by this factor relative to the depth before.
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    pub depth_decay: f64,
    /// Initializes the draft's LM head as a copy of the target's, rather than at random.
    pub head_from_target: bool,
    /// Applies a separate RMS norm to each target layer's hidden state. Without it, the large hidden states of a
    /// target's deep layers can dominate the output of the draft's own layer until late in training. Off by default.
    pub fc_norm: Option<bool>,
    #[serde(flatten)]
    pub sizes: Sizes,
}

impl Default for Eagle3Config {
    fn default() -> Self {
        Self {
            target_layers: None,
            depth: None,
            depth_decay: 0.8,
            head_from_target: false,
            fc_norm: None,
            sizes: Sizes::default(),
        }
    }
}

impl Eagle3Config {
    /// An inherited depth is part of a run's id, as one that the recipe sets is.
    pub fn settle_depth(&mut self, depth: usize) {
        if depth != DEFAULT_DEPTH {
            self.depth = Some(depth);
        }
    }

    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        let mut settings = Settings::new(context, EAGLE3, "llama", &self.sizes)?;
        settings.require(
            &json!({ "final_logit_softcapping": null, "input_embedding_scale": 1, "projector_type": null }),
        )?;
        let width = settings.target.decoder.hidden_size;
        let depth = settings.target.decoder.layers.len() as f64;
        let inherited = settings.init_config["eagle_config"]
            .get(LAYERS)
            .map(|_| settings.inherited(LAYERS))
            .transpose()?;
        let default = vec![1.0, (depth / 2.0).floor() - 1.0, depth - 4.0];
        let layers = settings.layers(&self.target_layers, inherited.flatten(), LAYERS, default, 3)?;
        let attention = settings.target.decoder.layers.iter().find_map(|layer| layer.attention());
        let target_heads = attention.map(|attention| attention.projections.heads.query);
        if self
            .sizes
            .num_attention_heads
            .is_some_and(|heads| !width.is_multiple_of(heads) && Some(heads) != target_heads)
        {
            return Err(Error::input(format!(
                "`num_attention_heads` must divide the hidden size, {width}, for servers to load the draft"
            ))
            .key("model.num_attention_heads"));
        } else if settings.inherited::<usize>("num_hidden_layers")?.is_some_and(|layers| layers != 1) {
            return Err(Error::input("only EAGLE-3 drafts with one layer are supported")
                .hint("use another draft")
                .key("model.init"));
        }
        let mut switch = |key: &str, chosen: Option<bool>| {
            let on = chosen.or(settings.inherited(key)?) == Some(true);
            settings.config[key] = json!(on.then_some(true));
            Ok::<_, Error>(on)
        };
        let variant = Variant {
            fc_norm: switch("fc_norm", self.fc_norm)?,
            norm_before_fc: switch("norm_before_fc", None)?,
            norm_before_residual: switch("norm_before_residual", None)?,
            norm_output: switch("norm_output", None)?,
        };
        let slots = self.depth.or(settings.inherited(DEPTH)?).unwrap_or(DEFAULT_DEPTH).clamp(1, 64);
        let outputs = settings.vocabulary_size();
        let config = &mut settings.config;
        config["draft_vocab_size"] = outputs.into();
        config[LAYERS] = layers.iter().map(|layer| layer + 1).collect();
        config["eagle_config"] = json!({ LAYERS: layers, "use_aux_hidden_state": true });
        let weights = (0..slots as i32).map(|depth| self.depth_decay.powi(depth) as f32).collect();
        settings.finish(1, Eagle3 { layers, weights, outputs, variant, copies_head: self.head_from_target })
    }
}

struct Eagle3 {
    layers: Vec<usize>,
    /// The loss weight of each depth.
    weights: Vec<f32>,
    outputs: usize,
    variant: Variant,
    copies_head: bool,
}

/// Architecture flags of the config. A recipe can set only `fc_norm`; the others come from other trainers' drafts.
#[derive(Clone, Copy)]
struct Variant {
    fc_norm: bool,
    norm_before_fc: bool,
    norm_before_residual: bool,
    norm_output: bool,
}

type TensorResult<T> = candle_core::Result<T>;

impl Variant {
    fn fuse(self, draft: &DraftWeights, tape: &Tape, features: Tensor) -> TensorResult<Value> {
        let mut features = Value::constant(features);
        if self.norm_before_fc {
            features = tape.norm(&features, &draft.norm("input_norm"))?;
        }
        if self.fc_norm {
            let width = draft.norm.size as u32;
            let joined = draft.linear("fc").weight.spec().shape[1] as u32;
            let each = (0..joined / width).map(|state| {
                let own =
                    tape.select_columns(&features, &Vec::from_iter(state * width..(state + 1) * width))?;
                tape.norm(&own, &draft.norm(&format!("fc_norm.{state}")))
            });
            features = tape.join(&Vec::from_iter(&each.collect::<TensorResult<Vec<_>>>()?), 1)?;
        }
        tape.linear(&features, &draft.linear("fc"))
    }

    /// The attention's input, and the residual stream that its output is added to.
    fn layer_input(
        self,
        draft: &DraftWeights,
        tape: &Tape,
        states: &Value,
        tokens: &[u32],
    ) -> TensorResult<[Value; 2]> {
        let embedded = tape.norm(&draft.embed(tape, tokens)?, &draft.layers[0].attention.norm)?;
        let normed = tape.norm(states, &draft.norm("midlayer.hidden_norm"))?;
        Ok([
            tape.join(&[&embedded, &normed], 1)?,
            if self.norm_before_residual { normed } else { states.clone() },
        ])
    }

    /// The input of the LM head, and the hidden states for the next depth.
    fn layer_output(
        self,
        draft: &DraftWeights,
        tape: &Tape,
        residual: &Value,
        queries: &Value,
        segments: &[Segment],
    ) -> TensorResult<[Value; 2]> {
        let states = draft.layers[0].finish(tape, residual, queries, segments)?;
        let normed = tape.norm(&states, &draft.norm("norm"))?;
        Ok([normed.clone(), if self.norm_output { normed } else { states }])
    }

    /// Depth 0: computes keys and values for all rows, but outputs only for `query_rows`.
    fn first_depth(
        self,
        draft: &DraftWeights,
        tape: &Tape,
        [input, residual]: [Value; 2],
        (position_ids, query_rows): (&Positions, &[u32]),
        cache: Option<&KvCache>,
    ) -> Result<(Segment, [Value; 2])> {
        let attention = &draft.layers[0].attention;
        let [mut keys, mut values] = attention.keys_and_values(tape, &input, position_ids)?;
        if let Some(cache) = cache {
            [keys, values] = cache.update(tape, position_ids, [keys, values])?;
        }
        let own = position_ids.select(query_rows);
        let segments = [Segment { keys, values, bounds: own.bounds(attention.mask) }];
        let queries = attention.queries(tape, &tape.select_rows(&input, query_rows)?, &own)?;
        let outputs =
            self.layer_output(draft, tape, &tape.select_rows(&residual, query_rows)?, &queries, &segments)?;
        let [context] = segments;
        Ok((context, outputs))
    }
}

impl Network for Eagle3 {
    fn name(&self) -> &'static str {
        "EAGLE-3"
    }

    fn method(&self) -> DraftMethod {
        DraftMethod::Eagle3 { norm_before_residual: self.variant.norm_before_residual }
    }

    fn resolved(&self) -> serde_json::Value {
        json!({ "target_layers": self.layers, "fc_norm": self.variant.fc_norm, "depth": self.weights.len() })
    }

    fn record_training(&self, config: &mut serde_json::Value) {
        config[DEPTH] = self.weights.len().into();
    }

    /// The attention's input is a token embedding and a hidden state, concatenated.
    fn adapt(&self, layers: &mut DraftLayers) {
        let projections = &mut layers.layers[0].0.projections;
        for linear in [&mut projections.query, &mut projections.key, &mut projections.value] {
            linear.in_features *= 2;
        }
    }

    fn tensors(&self, layers: &DraftLayers) -> Vec<ParamSpec> {
        let width = layers.hidden_size();
        let joined = self.layers.len() * layers.hidden_size();
        let own = [
            ParamSpec::new("fc.weight", &[width, joined], Role::Matrix),
            ParamSpec::new("midlayer.hidden_norm.weight", &[width], Role::Vector),
        ];
        let input_norm =
            self.variant.norm_before_fc.then(|| ParamSpec::new("input_norm.weight", &[joined], Role::Vector));
        let states = (0..self.layers.len()).filter(|_| self.variant.fc_norm);
        let state_norms =
            states.map(|state| ParamSpec::new(format!("fc_norm.{state}.weight"), &[width], Role::Vector));
        let mut specs = Vec::from_iter(input_norm.into_iter().chain(state_norms).chain(own));
        specs.extend(layers.tensors(|layer| self.prefix(layer)));
        specs.push(ParamSpec::new(HEAD, &[self.outputs, width], Role::Table));
        specs
    }

    fn prefix(&self, _: usize) -> String {
        "midlayer.".into()
    }

    fn copies_head(&self) -> bool {
        self.copies_head
    }

    fn drafting(&self) -> Drafting {
        Drafting {
            target_layers: self.layers.iter().copied().map(HiddenLayer::After).collect(),
            slots: self.weights.len(),
            weighs_slots: self.weights.iter().any(|&weight| weight != 1.0),
            ..Drafting::default()
        }
    }

    fn chains(&self, labels: f64) -> f64 {
        labels
    }

    fn rows(&self, batch: &Batch, _: Draws) -> Rows {
        Rows::chains(batch, batch.samples().flat_map(|span| span.skip(1)), &self.weights)
    }

    /// A chain starts from the hidden states of the token before its anchor. Each depth attends to the keys of depth
    /// 0 up to that token, and to the earlier depths of its own chain.
    fn forward(&self, draft: &Rc<DraftWeights>, tape: &Tape, pass: &Pass) -> Result<Predictions> {
        let variant = self.variant;
        let Pass { batch, rows, .. } = *pass;
        let starts = Vec::from_iter(rows.anchors.iter().map(|anchor| anchor - 1));
        let next_tokens = Vec::from_iter(batch.tokens.iter().skip(1).copied().chain([0]));
        let input = variant.layer_input(
            draft,
            tape,
            &variant.fuse(draft, tape, pass.features().clone())?,
            &next_tokens,
        )?;
        let position_ids = Positions::packed(&batch.positions);
        let (context, [output, mut states]) =
            variant.first_depth(draft, tape, input, (&position_ids, &starts), None)?;

        let tokens = pass.chain_tokens(self.weights.len());
        let mut outputs = vec![output];
        let mut keys_and_values = vec![context.keys, context.values];
        let own: Arc<[_]> = (0..starts.len() as u32).map(|chain| chain..chain + 1).collect();
        for depth in 1..=rows.slots.iter().copied().max().unwrap_or(0) {
            let tokens = Vec::from_iter(tokens.iter().map(|chain| chain[depth as usize]));
            let position_ids = Positions::from_iter(
                starts.iter().map(|&start| batch.positions[start as usize] + depth).zip(0..),
            );
            let draft_weights = draft.clone();
            let before = context.bounds.clone();
            let own = own.clone();
            let forward = move |tape: &Tape, inputs: &[Value]| {
                let [input, residual] = variant.layer_input(&draft_weights, tape, &inputs[0], &tokens)?;
                let [queries, keys, values] =
                    draft_weights.layers[0].attention.project(tape, &input, &position_ids)?;
                let new = [keys, values];
                let segments =
                    inputs[1..].chunks(2).chain([&new[..]]).enumerate().map(|(depth, pair)| Segment {
                        keys: pair[0].clone(),
                        values: pair[1].clone(),
                        bounds: if depth == 0 { before.clone() } else { own.clone() },
                    });
                Ok([
                    variant.layer_output(
                        &draft_weights,
                        tape,
                        &residual,
                        &queries,
                        &Vec::from_iter(segments),
                    )?,
                    new,
                ]
                .concat())
            };
            let inputs = Vec::from_iter([&states].into_iter().chain(&keys_and_values));
            let results =
                tape.recompute_if(draft.recompute, &inputs, &Vec::from_iter(&draft.own), forward)?;
            let [output, next_states, keys, values] = results.try_into().expect("a depth gives four values");
            keys_and_values.extend([keys, values]);
            states = next_states;
            outputs.push(output);
        }
        let wanted = Vec::from_iter(
            rows.chains_and_slots().map(|(chain, depth)| (depth * starts.len() + chain) as u32),
        );
        Ok(tape.select_rows(&tape.join(&Vec::from_iter(&outputs), 0)?, &wanted)?.into())
    }

    fn drafter<'a>(&'a self, draft: &'a DraftWeights, capacities: &[usize]) -> Result<Box<dyn Drafter + 'a>> {
        let cache = draft.caches(capacities.iter().copied())?.remove(0);
        Ok(Box::new(Eagle3Drafter {
            variant: self.variant,
            draft,
            cache,
            cached_tokens: CachedTokens::new(capacities.len()),
        }))
    }
}

/// Row t of the cache comes from the target's hidden states at t and the token at t + 1. The rows of draft tokens
/// follow, and the next round overwrites them.
struct Eagle3Drafter<'a> {
    variant: Variant,
    draft: &'a DraftWeights,
    cache: KvCache,
    cached_tokens: CachedTokens,
}

impl Drafter for Eagle3Drafter<'_> {
    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()> {
        prompts.iter().for_each(|(sequence, _)| self.cached_tokens.truncate(*sequence, 0));
        Ok(())
    }

    fn propose(&mut self, requests: &[DraftRequest], features: &Features, choose: &mut Choose) -> Result<()> {
        let Self { variant, draft, cache, cached_tokens } = self;
        let mut new = Vec::new();
        let mut tokens = Vec::new();
        let mut query_rows = Vec::new();
        for request in requests {
            let pending = request.tokens.len() - 1;
            let kept = cached_tokens.replace(request.sequence, request.tokens).clamp(1, pending) - 1;
            new.push((request.sequence, kept..pending));
            tokens.extend(&request.tokens[kept + 1..]);
            query_rows.push(tokens.len() as u32 - 1);
        }
        let tape = Tape::new(&draft.backend, false);
        let mut position_ids = cache.layout.positions(&new);
        let mut states = variant.fuse(draft, &tape, features(&new)?)?;
        let mut owners = Vec::from_iter(0..requests.len());
        for depth in 1.. {
            let input = variant.layer_input(draft, &tape, &states, &tokens)?;
            let (_, [output, next]) =
                variant.first_depth(draft, &tape, input, (&position_ids, &query_rows), Some(cache))?;
            let chosen = choose(&draft.head, &output.detach(), &owners)?;
            let active = Vec::from_iter(
                (0..owners.len() as u32).filter(|&row| depth < requests[owners[row as usize]].count),
            );
            if active.is_empty() {
                break;
            }
            let last = active.iter().map(|&row| query_rows[row as usize] as usize);
            position_ids =
                last.map(|row| (position_ids.ids[row] + 1, position_ids.key_rows[row] + 1)).collect();
            (owners, tokens) = active.iter().map(|&row| (owners[row as usize], chosen[row as usize])).unzip();
            (states, query_rows) = (tape.select_rows(&next, &active)?, (0..active.len() as u32).collect());
        }
        Ok(())
    }
}
