//! What DFlash and DSpark share: layers that predict a block of masked tokens in one pass, with the target's hidden
//! states as extra keys and values.

use candle_core::Tensor;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::block_masks::{Anchor, BlockMask};
use super::layers::DraftLayers;
use super::network::DraftWeights;
use super::settings::{Settings, Sizes};
use crate::data::{Batch, Draws, Rows, Sample, SlotWeighting};
use crate::error::{Error, Result};
use crate::models::decoding::{DraftRequest, Features, HiddenLayer};
use crate::models::traits::{Drafting, Pass};
use crate::nn::{CachedTokens, KvCache, Mask, Positions};
use crate::ops::{ParamSpec, Role, Tape, Value};

const MAX_BLOCK: usize = 256;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct BlocksConfig {
    /// The number of draft layers, by default 5.
    #[schemars(range(min = 1, max = 4096))]
    pub num_hidden_layers: Option<usize>,
    /// The number of tokens in a block, whose first token is already known. By default DFlash has 16 and proposes 15,
    /// and DSpark has 7 and proposes 7.
    #[schemars(range(min = 2, max = 256))]
    pub block_size: Option<usize>,
    /// The maximum number of blocks per training sample.
    #[schemars(range(min = 1))]
    pub anchors: usize,
    /// How the loss weights the positions (slots) of a block. `decay` uses `slot_decay_gamma`. `dpace` weights each
    /// by how much it adds to the block's expected acceptance length, which costs one more pass through the LM head.
    pub slot_weighting: SlotWeighting,
    /// Weights the loss of the k-th draft token by exp(−(k − 1) / γ). By default DFlash weights all tokens equally,
    /// and DSpark uses γ = 4.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub slot_decay_gamma: Option<f64>,
    /// Each token attends to only this many positions, ending with its own. Attention within a block is then causal.
    #[schemars(range(min = 2))]
    pub sliding_window: Option<usize>,
    /// The target layers whose hidden states the draft reads, counted from 0. By default one for each draft layer,
    /// spread evenly from layer 1 to the third from last. For a target with few layers, they are spread so that none
    /// repeats.
    #[schemars(length(min = 1, max = 256))]
    pub target_layers: Option<Vec<usize>>,
    /// The token that fills a block's unknown positions. It should never occur in the data. By default the last token
    /// id.
    pub mask_token_id: Option<u32>,
    #[serde(flatten)]
    pub sizes: Sizes,
}

impl Default for BlocksConfig {
    fn default() -> Self {
        Self {
            num_hidden_layers: None,
            block_size: None,
            anchors: 512,
            slot_weighting: SlotWeighting::Decay,
            slot_decay_gamma: None,
            sliding_window: None,
            target_layers: None,
            mask_token_id: None,
            sizes: Sizes::default(),
        }
    }
}

/// Where the methods differ.
pub struct Method {
    pub default_size: usize,
    pub default_gamma: Option<f64>,
    /// Whether the anchor's position predicts the first draft token. If not, each mask predicts the token at its own
    /// position.
    pub sample_from_anchor: bool,
}

fn default_layers(count: usize, depth: usize) -> Vec<f64> {
    let spread =
        |index: usize| (1.0 + index as f64 * (depth as f64 - 4.0) / (count - 1) as f64).round_ties_even();
    if count == 1 { vec![(depth / 2) as f64] } else { (0..count).map(spread).collect() }
}

impl BlocksConfig {
    /// Resolves the defaults, and writes them into `settings.config`.
    pub fn plan(&self, settings: &mut Settings, method: Method) -> Result<Blocks> {
        settings.share_target_embedding_and_head()?;
        let vocab = settings.target.decoder.vocab_size;
        let target_depth = settings.target.decoder.layers.len();
        let depth = self.num_hidden_layers.or(settings.inherited("num_hidden_layers")?).unwrap_or(5);
        let size = self.block_size.or(settings.inherited("block_size")?).unwrap_or(method.default_size);
        let mask = self.mask_token_id.or(settings.inherited("mask_token_id")?).unwrap_or(vocab as u32 - 1);
        let inherited = settings.inherited("target_layer_ids")?;
        let default = default_layers(depth.min(4096), target_depth);
        let layers =
            settings.layers(&self.target_layers, inherited, "aux_hidden_state_layer_ids", default, 1)?;
        let is_dpace = self.slot_weighting == SlotWeighting::Dpace;
        if mask as usize >= vocab {
            return Err(Error::input(format!(
                "the mask token {mask} is outside the target's vocabulary of {vocab} tokens"
            ))
            .key("model.mask_token_id"));
        } else if !(2..=MAX_BLOCK).contains(&size) {
            return Err(Error::input(format!(
                "`block_size` is {size}, but only blocks of 2 to {MAX_BLOCK} tokens are supported"
            ))
            .hint("use another draft")
            .key("model.init"));
        } else if is_dpace && self.slot_decay_gamma.is_some() {
            return Err(Error::input(
                "`slot_weighting = \"dpace\"` cannot be combined with `slot_decay_gamma`",
            )
            .hint("remove `slot_decay_gamma`")
            .key("model.slot_decay_gamma"));
        }
        let causal = self.plan_window(settings, depth, size)?;
        let config = &mut settings.config;
        config["model_type"] = "qwen3".into();
        config["block_size"] = size.into();
        config["num_target_layers"] = target_depth.into();
        config["dflash_config"] = json!({ "mask_token_id": mask, "target_layer_ids": layers });
        if let Some(causal) = causal {
            config["dflash_config"]["causal"] = causal.into();
        }
        let first = if method.sample_from_anchor { 0 } else { 1 };
        let gamma = self.slot_decay_gamma.or(method.default_gamma).filter(|_| !is_dpace);
        let weights = (0..size - first)
            .map(|slot| gamma.map_or(1.0, |gamma| (-(slot as f64) / gamma).exp()) as f32)
            .collect();
        let anchors = self.anchors;
        let weighting = self.slot_weighting;
        Ok(Blocks { depth, size, first, mask, anchors, gamma, weights, weighting, layers, causal })
    }

    /// Sets up the sliding window. Returns the `causal` flag of the config: whether attention within a block is
    /// causal in all layers. `None` means the default, in which only sliding-window layers are causal.
    fn plan_window(&self, settings: &mut Settings, depth: usize, size: usize) -> Result<Option<bool>> {
        let is_non_causal = settings.inherited("sliding_window_non_causal")? == Some(true);
        let declared = settings.inherited("is_causal")?.or(settings.inherited("causal")?);
        let causal = declared.or(is_non_causal.then_some(false));
        let config = &mut settings.config;
        if let Some(window) = self.sliding_window {
            if config["sliding_window"].is_null() {
                config["layer_types"] = vec!["sliding_attention"; depth].into();
            }
            config["sliding_window"] = window.into();
        }
        let Some(window) = config["sliding_window"].as_u64() else {
            return Ok(causal.filter(|&causal| causal));
        };
        if (window as usize) < size {
            return Err(Error::input(format!(
                "`sliding_window` is {window}, which is shorter than a block of {size} tokens"
            ))
            .hint("raise `sliding_window`")
            .key("model.sliding_window"));
        }
        config["use_sliding_window"] = true.into();
        let all_slide =
            config["layer_types"].as_array().is_some_and(|types| !types.contains(&json!("full_attention")));
        Ok(causal.or(all_slide.then_some(true)))
    }
}

pub struct Blocks {
    pub depth: usize,
    pub size: usize,
    /// The position in a block that predicts its first draft token.
    first: usize,
    pub mask: u32,
    anchors: usize,
    gamma: Option<f64>,
    /// The loss weight of each draft position.
    weights: Vec<f32>,
    weighting: SlotWeighting,
    pub layers: Vec<usize>,
    /// If this is not set, only the layers with a window are causal within a block.
    causal: Option<bool>,
}

/// The target's hidden states of the context tokens, with their positions.
struct Context<'a> {
    features: &'a Tensor,
    position_ids: Positions,
    /// The KV caches of earlier context tokens, which these extend.
    caches: Option<&'a [KvCache]>,
}

impl Blocks {
    /// The final hidden states of the `wanted` (block, draft position) pairs.
    fn fill(
        &self,
        draft: &DraftWeights,
        tape: &Tape,
        context: Context,
        anchors: &[Anchor],
        wanted: impl Iterator<Item = (usize, usize)>,
    ) -> Result<Value> {
        let size = self.size as u32;
        let rows =
            || (0..).zip(anchors).flat_map(|(block, anchor)| (0..size).map(move |k| (block, anchor, k)));
        let tokens =
            Vec::from_iter(rows().map(|(_, anchor, k)| if k == 0 { anchor.token } else { self.mask }));
        let position_ids =
            Positions::from_iter(rows().map(|(block, anchor, k)| (anchor.position + k, block * size + k)));

        let fused = tape.linear(&Value::constant(context.features.clone()), &draft.linear("fc"))?;
        let fused = tape.norm(&fused, &draft.norm("hidden_norm"))?;
        let mut x = draft.embed(tape, &tokens)?;
        for (index, layer) in draft.layers.iter().enumerate() {
            let cache = context.caches.map(|caches| caches[index].clone());
            let window = if let Mask::Causal { window } = layer.attention.mask { window } else { None };
            let mask = BlockMask::new(anchors, size, window, self.causal.unwrap_or(window.is_some()));
            let captured = (layer.clone(), context.position_ids.clone(), position_ids.clone());
            let forward = move |tape: &Tape, inputs: &[Value]| {
                let (layer, past_positions, position_ids) = &captured;
                let mut past = layer.attention.keys_and_values(tape, &inputs[1], past_positions)?;
                if let Some(cache) = &cache {
                    past = cache.update(tape, past_positions, past)?;
                }
                let normed = tape.norm(&inputs[0], &layer.attention.norm)?;
                let [queries, keys, values] = layer.attention.project(tape, &normed, position_ids)?;
                Ok(vec![layer.finish(
                    tape,
                    &inputs[0],
                    &queries,
                    &mask.segments(tape, past, [keys, values])?,
                )?])
            };
            x = tape.recompute_if(draft.recompute, &[&x, &fused], &layer.params(), forward)?.remove(0);
        }
        let wanted =
            Vec::from_iter(wanted.map(|(block, slot)| (block * self.size + self.first + slot) as u32));
        Ok(tape.norm(&tape.select_rows(&x, &wanted)?, &draft.norm("norm"))?)
    }

    pub fn resolved(&self) -> serde_json::Value {
        json!({ "block_size": self.size, "mask_token_id": self.mask, "target_layers": self.layers, "slot_decay_gamma": self.gamma })
    }

    pub fn tensors(&self, layers: &DraftLayers) -> Vec<ParamSpec> {
        let width = layers.hidden_size();
        let fc = ParamSpec::new("fc.weight", &[width, self.layers.len() * width], Role::Matrix);
        [
            vec![fc],
            layers.norm.named("hidden_norm").tensors(),
            layers.tensors(|layer| format!("layers.{layer}.")),
        ]
        .concat()
    }

    pub fn drafting(&self) -> Drafting {
        let target_layers = self.layers.iter().copied().map(HiddenLayer::After).collect();
        let slots = self.weights.len();
        let weighs_slots = self.weights.iter().any(|&weight| weight != 1.0);
        Drafting { target_layers, slots, weighs_slots, usual: slots, most: slots, reads_predictions: false }
    }

    pub fn chains(&self, labels: f64) -> f64 {
        labels.min(self.anchors as f64)
    }

    pub fn rows(&self, batch: &Batch, draws: Draws) -> Rows {
        let anchors = draws.samples(batch).flat_map(|(span, key)| {
            let all = Vec::from_iter(
                (span.start..span.end - 1).filter(|&at| batch.labelled[at as usize..][..2] == [true; 2]),
            );
            let mut drawn = Vec::from_iter(
                (0..self.anchors.min(all.len())).map(|draw| all[key.permute(draw, all.len())]),
            );
            drawn.sort_unstable();
            drawn
        });
        Rows { weighting: self.weighting, ..Rows::chains(batch, anchors, &self.weights) }
    }

    /// The final hidden state of each predicted row.
    pub fn forward(&self, draft: &DraftWeights, tape: &Tape, pass: &Pass) -> Result<Value> {
        let Batch { tokens, positions, .. } = pass.batch;
        let anchor =
            |&at: &u32| Anchor { token: tokens[at as usize], position: positions[at as usize], key_row: at };
        let context =
            Context { features: pass.features(), position_ids: Positions::packed(positions), caches: None };
        let anchors = Vec::from_iter(pass.rows.anchors.iter().map(anchor));
        self.fill(draft, tape, context, &anchors, pass.rows.chains_and_slots())
    }
}

/// Runs the blocks during decoding. It caches only the context's keys and values.
pub struct BlockFiller<'a> {
    blocks: &'a Blocks,
    pub draft: &'a DraftWeights,
    caches: Vec<KvCache>,
    cached: CachedTokens,
}

impl<'a> BlockFiller<'a> {
    pub fn new(blocks: &'a Blocks, draft: &'a DraftWeights, capacities: &[usize]) -> Result<Self> {
        Ok(Self {
            blocks,
            draft,
            caches: draft.caches(capacities.iter().copied())?,
            cached: CachedTokens::new(capacities.len()),
        })
    }

    pub fn restart(&mut self, prompts: &[(usize, &Sample)]) {
        prompts.iter().for_each(|(sequence, _)| self.cached.truncate(*sequence, 0));
    }

    /// The final hidden states of each request's draft positions, concatenated by rows.
    pub fn fill(&mut self, requests: &[DraftRequest], features: &Features) -> Result<Tensor> {
        let mut new = Vec::new();
        let mut anchors = Vec::new();
        for &DraftRequest { sequence, tokens, .. } in requests {
            let pending = tokens.len() - 1;
            new.push((sequence, self.cached.replace(sequence, &tokens[..pending]).min(pending - 1)..pending));
            let key_row = self.caches[0].layout.row(sequence, pending);
            anchors.push(Anchor { token: tokens[pending], position: pending as u32, key_row });
        }
        let position_ids = self.caches[0].layout.positions(&new);
        let context = Context { features: &features(&new)?, position_ids, caches: Some(&self.caches) };
        let slots = requests
            .iter()
            .enumerate()
            .flat_map(|(owner, request)| (0..request.count).map(move |slot| (owner, slot)));
        Ok(self
            .blocks
            .fill(self.draft, &Tape::new(&self.draft.backend, false), context, &anchors, slots)?
            .detach())
    }
}

#[cfg(test)]
#[test]
fn the_usual_layers_are_the_published_ones() {
    assert_eq!(
        [default_layers(5, 30), default_layers(1, 30)],
        [vec![1.0, 8.0, 14.0, 20.0, 27.0], vec![15.0]]
    );
}
