//! `kind = "dflash"`: fills a block of masked tokens in one pass, with the target's states as extra
//! keys and values (DFlash, by Chen, Liang and Liu).

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use candle_core::Tensor;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::layers::DraftLayers;
use super::network::{DraftWeights, Network};
use super::settings::{DFLASH, Settings, Sizes};
use crate::data::{Batch, Draws, Rows, Sample};
use crate::error::{Error, Result};
use crate::models::decoding::{Choose, DraftRequest, Drafter, Features, HiddenLayer};
use crate::models::spec::{BuildContext, DraftMethod, ModelSpec};
use crate::models::traits::{Drafting, Pass};
use crate::nn::{HeldTokens, KvCache, Positions};
use crate::ops::{ParamSpec, Role, Segment, Tape, Value};

const MAX_BLOCK: usize = 256;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DflashConfig {
    /// Its depth, by default 5.
    #[schemars(range(min = 1, max = 4096))]
    pub num_hidden_layers: Option<usize>,
    /// The tokens in a block, by default 16. The first is known, and the rest are proposed.
    #[schemars(range(min = 2, max = 256))]
    pub block_size: Option<usize>,
    /// The most blocks that a sample trains.
    #[schemars(range(min = 1))]
    pub anchors: usize,
    /// Weighs the k-th proposed token by exp(−(k − 1) / γ). Without it, all weigh the same.
    #[schemars(extend("exclusiveMinimum" = 0))]
    pub slot_decay_gamma: Option<f64>,
    /// The target layers whose outputs it reads, counted from 0. By default one for each of its own
    /// layers, spread from 1 to the third from last; or, in a shallow target, distinct ones.
    #[schemars(length(min = 1, max = 256))]
    pub target_layers: Option<Vec<usize>>,
    /// The token that fills a block. The data should never hold it. By default the last id.
    pub mask_token_id: Option<u32>,
    #[serde(flatten)]
    pub sizes: Sizes,
}

impl Default for DflashConfig {
    fn default() -> Self {
        let (num_hidden_layers, block_size, slot_decay_gamma, target_layers, mask_token_id, sizes) =
            Default::default();
        Self {
            num_hidden_layers,
            block_size,
            anchors: 512,
            slot_decay_gamma,
            target_layers,
            mask_token_id,
            sizes,
        }
    }
}

fn usual_layers(count: usize, depth: usize) -> Vec<f64> {
    let spread =
        |index: usize| (1.0 + index as f64 * (depth as f64 - 4.0) / (count - 1) as f64).round_ties_even();
    if count == 1 { vec![(depth / 2) as f64] } else { (0..count).map(spread).collect() }
}

impl DflashConfig {
    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        let mut settings = Settings::new(context, DFLASH, "qwen3", &self.sizes)?;
        settings.borrow_tables()?;
        let (vocab, target_depth) =
            (settings.target.decoder.vocab_size, settings.target.decoder.layers.len());
        let depth = self.num_hidden_layers.or(settings.inherited("num_hidden_layers")?).unwrap_or(5);
        let block = self.block_size.or(settings.inherited("block_size")?).unwrap_or(16);
        let mask = self.mask_token_id.or(settings.inherited("mask_token_id")?).unwrap_or(vocab as u32 - 1);
        let (inherited, usual) =
            (settings.inherited("target_layer_ids")?, usual_layers(depth.min(4096), target_depth));
        let layers =
            settings.layers(&self.target_layers, inherited, "aux_hidden_state_layer_ids", usual, 1)?;
        if mask as usize >= vocab {
            return Err(Error::input(format!(
                "the mask token {mask} lies outside the target's vocabulary of {vocab}"
            ))
            .key("model.mask_token_id"));
        } else if !(2..=MAX_BLOCK).contains(&block) || !settings.config["sliding_window"].is_null() {
            return Err(Error::input(format!(
                "DFlash is implemented for blocks of 2 to {MAX_BLOCK} tokens, with no `sliding_window`"
            ))
            .hint("use another draft")
            .key("model.init"));
        }
        let config = &mut settings.config;
        config["model_type"] = "qwen3".into();
        config["block_size"] = block.into();
        config["num_target_layers"] = target_depth.into();
        config["dflash_config"] = json!({ "mask_token_id": mask, "target_layer_ids": layers });
        let weights = (0..block - 1)
            .map(|slot| self.slot_decay_gamma.map_or(1.0, |gamma| (-(slot as f64) / gamma).exp()) as f32);
        settings
            .finish(depth, Dflash { block, mask, anchors: self.anchors, weights: weights.collect(), layers })
    }
}

struct Dflash {
    block: usize,
    mask: u32,
    anchors: usize,
    /// Of the slots after the anchor.
    weights: Vec<f32>,
    layers: Vec<usize>,
}

struct Anchor {
    token: u32,
    position: u32,
    /// Among the context's keys.
    key_row: u32,
}

/// The target's states of some tokens, and where those stand.
struct Context<'a> {
    features: &'a Tensor,
    position_ids: Positions,
    /// The keys and values of earlier tokens, to which these are added.
    caches: Option<&'a [KvCache]>,
}

impl Dflash {
    /// The final states of the wanted slots, as (block, slot after the anchor).
    fn fill(
        &self,
        draft: &DraftWeights,
        tape: &Tape,
        context: Context,
        anchors: &[Anchor],
        wanted: impl Iterator<Item = (usize, usize)>,
    ) -> Result<Value> {
        let size = self.block as u32;
        let rows =
            || (0..).zip(anchors).flat_map(|(block, anchor)| (0..size).map(move |k| (block, anchor, k)));
        let tokens =
            Vec::from_iter(rows().map(|(_, anchor, k)| if k == 0 { anchor.token } else { self.mask }));
        let position_ids =
            Positions::from_iter(rows().map(|(block, anchor, k)| (anchor.position + k, block * size + k)));
        let before: Arc<[Range<u32>]> =
            rows().map(|(_, anchor, _)| anchor.key_row - anchor.position..anchor.key_row).collect();
        let own: Arc<[Range<u32>]> = rows().map(|(block, ..)| block * size..(block + 1) * size).collect();

        let fused = tape.linear(&Value::constant(context.features.clone()), &draft.linear("fc"))?;
        let fused = tape.norm(&fused, &draft.norm("hidden_norm"))?;
        let mut x = draft.embed(tape, &tokens)?;
        for (index, layer) in draft.layers.iter().enumerate() {
            let cache = context.caches.map(|caches| caches[index].clone());
            let held = (
                layer.clone(),
                context.position_ids.clone(),
                position_ids.clone(),
                before.clone(),
                own.clone(),
            );
            let forward = move |tape: &Tape, inputs: &[Value]| {
                let (layer, past_positions, position_ids, before, own) = &held;
                let [mut keys, mut values] =
                    layer.attention.keys_and_values(tape, &inputs[1], past_positions)?;
                if let Some(cache) = &cache {
                    [keys, values] = cache.update(tape, past_positions, [keys, values])?;
                }
                let past = Segment { keys, values, bounds: before.clone() };
                let [queries, keys, values] = layer.attention.project(
                    tape,
                    &tape.norm(&inputs[0], &layer.attention.norm)?,
                    position_ids,
                )?;
                Ok(vec![layer.finish(
                    tape,
                    &inputs[0],
                    &queries,
                    &[past, Segment { keys, values, bounds: own.clone() }],
                )?])
            };
            x = tape.recompute_if(draft.recompute, &[&x, &fused], &layer.params(), forward)?.remove(0);
        }
        let wanted = Vec::from_iter(wanted.map(|(block, slot)| (block * self.block + 1 + slot) as u32));
        Ok(tape.norm(&tape.select_rows(&x, &wanted)?, &draft.norm("norm"))?)
    }
}

impl Network for Dflash {
    fn name(&self) -> &'static str {
        "DFlash"
    }

    fn method(&self) -> DraftMethod {
        DraftMethod::Dflash { block_size: self.block }
    }

    fn resolved(&self) -> serde_json::Value {
        json!({ "block_size": self.block, "mask_token_id": self.mask, "target_layers": self.layers })
    }

    fn tensors(&self, layers: &DraftLayers) -> Vec<ParamSpec> {
        let fc = ParamSpec::new(
            "fc.weight",
            &[layers.hidden_size(), self.layers.len() * layers.hidden_size()],
            Role::Matrix,
        );
        [vec![fc], layers.norm.named("hidden_norm").tensors(), layers.tensors(|layer| self.prefix(layer))]
            .concat()
    }

    fn drafting(&self) -> Drafting {
        let (target_layers, slots) =
            (self.layers.iter().copied().map(HiddenLayer::After).collect(), self.block - 1);
        let weighs_slots = self.weights.iter().any(|&weight| weight != 1.0);
        Drafting { target_layers, slots, weighs_slots, usual: slots, most: slots, reads_predictions: false }
    }

    fn chains(&self, labels: f64) -> f64 {
        labels.min(self.anchors as f64)
    }

    fn rows(&self, batch: &Batch, draws: Draws) -> Rows {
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
        Rows::chains(batch, anchors, &self.weights)
    }

    fn forward(&self, draft: &Rc<DraftWeights>, tape: &Tape, pass: &Pass) -> Result<Value> {
        let Batch { tokens, positions, .. } = pass.batch;
        let anchor =
            |&at: &u32| Anchor { token: tokens[at as usize], position: positions[at as usize], key_row: at };
        let position_ids = Positions::packed(positions);
        let context = Context { features: pass.features(), position_ids, caches: None };
        self.fill(
            draft,
            tape,
            context,
            &Vec::from_iter(pass.rows.anchors.iter().map(anchor)),
            pass.rows.chains_and_slots(),
        )
    }

    fn drafter<'a>(&'a self, draft: &'a DraftWeights, capacities: &[usize]) -> Result<Box<dyn Drafter + 'a>> {
        let caches = draft.caches(capacities.iter().copied())?;
        Ok(Box::new(DflashDrafter { network: self, draft, caches, held: HeldTokens::new(capacities.len()) }))
    }
}

/// Caches only the context's keys and values.
struct DflashDrafter<'a> {
    network: &'a Dflash,
    draft: &'a DraftWeights,
    caches: Vec<KvCache>,
    held: HeldTokens,
}

impl Drafter for DflashDrafter<'_> {
    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()> {
        prompts.iter().for_each(|(sequence, _)| self.held.truncate(*sequence, 0));
        Ok(())
    }

    fn propose(&mut self, requests: &[DraftRequest], features: &Features, choose: &mut Choose) -> Result<()> {
        let (mut new, mut anchors) = (Vec::new(), Vec::new());
        for &DraftRequest { sequence, tokens, .. } in requests {
            let pending = tokens.len() - 1;
            new.push((sequence, self.held.replace(sequence, &tokens[..pending]).min(pending - 1)..pending));
            anchors.push(Anchor {
                token: tokens[pending],
                position: pending as u32,
                key_row: self.caches[0].layout.row(sequence, pending),
            });
        }
        let position_ids = self.caches[0].layout.positions(&new);
        let context = Context { features: &features(&new)?, position_ids, caches: Some(&self.caches) };
        let slots = || {
            requests
                .iter()
                .enumerate()
                .flat_map(|(owner, request)| (0..request.count).map(move |slot| (owner, slot)))
        };
        let states = self.network.fill(
            self.draft,
            &Tape::new(&self.draft.backend, false),
            context,
            &anchors,
            slots(),
        )?;
        choose(&self.draft.head, &states.detach(), &Vec::from_iter(slots().map(|(owner, _)| owner))).map(drop)
    }
}

#[cfg(test)]
#[test]
fn the_usual_layers_are_the_published_ones() {
    assert_eq!([usual_layers(5, 30), usual_layers(1, 30)], [vec![1.0, 8.0, 14.0, 20.0, 27.0], vec![15.0]]);
}
