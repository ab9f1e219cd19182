//! `kind = "eagle_lite"`: predicts the target's next final hidden state from its last one, the next token and a
//! window of recent tokens. It attends only to its own draft tokens, so it needs no KV cache of the context.

use std::rc::Rc;

use candle_core::{DType, Device, Tensor};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::layers::DraftLayers;
use super::network::{DraftWeights, Network};
use super::settings::{EAGLE_LITE, Settings, Sizes};
use crate::data::{Batch, Draws, Rows, Sample};
use crate::error::{Error, Result};
use crate::models::checks::check_sizes;
use crate::models::decoding::{Choose, DraftRequest, Drafter, Features, HiddenLayer};
use crate::models::spec::{BuildContext, DraftMethod, ModelSpec};
use crate::models::traits::{Drafting, Pass, Predictions};
use crate::nn::{KvCache, LayerInput, Positions};
use crate::ops::{ParamSpec, Role, Tape, Value};

const FORMAT: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EagleLiteConfig {
    /// How many tokens ahead the draft predicts from each anchor in training, by default 32.
    #[schemars(range(min = 1, max = 256))]
    pub chain: Option<usize>,
    /// The number of anchors per training sample. An anchor is a position that the draft starts predicting from.
    #[schemars(range(min = 1, max = 65_536))]
    pub anchors: usize,
    /// How many recent tokens each prediction reads, by default 8.
    #[schemars(range(min = 1, max = 256))]
    pub window: Option<usize>,
    /// The size that the embedding of each of those tokens is projected to, by default 32.
    #[schemars(range(min = 1, max = 4096))]
    pub window_rank: Option<usize>,
    #[serde(flatten)]
    pub sizes: Sizes,
}

impl Default for EagleLiteConfig {
    fn default() -> Self {
        Self { chain: None, anchors: 8, window: None, window_rank: None, sizes: Sizes::default() }
    }
}

impl EagleLiteConfig {
    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        let mut settings = Settings::new(context, EAGLE_LITE, "llama", &self.sizes)?;
        settings.share_target_embedding_and_head()?;
        if let Some(format) = settings.inherited::<u32>("format")?.filter(|&format| format != FORMAT) {
            return Err(Error::input(format!(
                "the draft's format is {format}, but this version of runner reads format {FORMAT}"
            ))
            .hint("upgrade runner")
            .key("model.init"));
        }
        let chain = self.chain.or(settings.inherited("chain")?).unwrap_or(32);
        let window = self.window.or(settings.inherited("window")?).unwrap_or(8);
        let rank = self.window_rank.or(settings.inherited("window_rank")?).unwrap_or(32);
        check_sizes(&[], &[("chain", chain), ("window", window), ("window_rank", rank)])
            .map_err(|error| error.key("model.init"))?;
        settings.config["eagle_lite_config"] =
            json!({ "format": FORMAT, "chain": chain, "window": window, "window_rank": rank });
        settings.finish(1, EagleLite { chain, anchors: self.anchors, window, rank })
    }
}

struct EagleLite {
    chain: usize,
    anchors: usize,
    window: usize,
    rank: usize,
}

impl EagleLite {
    /// The last `window` tokens of `before` followed by `after`, padded on the left with `None`.
    fn window<'a>(&self, before: &'a [u32], after: &'a [u32]) -> impl Iterator<Item = Option<u32>> + use<'a> {
        let length = before.len() + after.len();
        let text = before.iter().chain(after).copied().map(Some);
        std::iter::repeat_n(None, self.window.saturating_sub(length))
            .chain(text.skip(length.saturating_sub(self.window)))
    }

    /// The output at each draft position, from its input hidden state and its window, which ends with its own token.
    fn slots(
        &self,
        draft: &DraftWeights,
        tape: &Tape,
        states: &Value,
        windows: &[Option<u32>],
        positions: Positions,
        cache: Option<KvCache>,
    ) -> Result<Value> {
        let ids = Vec::from_iter(windows.iter().map(|token| token.unwrap_or(0)));
        let mut recent = tape.linear(&draft.embed(tape, &ids)?, &draft.linear("window_proj"))?;
        let absent =
            Vec::from_iter((0..).zip(windows).filter(|(_, token)| token.is_none()).map(|(row, _)| row));
        if !absent.is_empty() {
            let zeros = Tensor::zeros((absent.len(), self.rank), DType::F32, &Device::Cpu)?;
            recent = tape.replace_rows(&recent, &absent, &zeros)?;
        }
        let own = Vec::from_iter(ids.chunks(self.window).map(|window| window[self.window - 1]));
        let input = [states, &draft.embed(tape, &own)?, &tape.reshape(&recent, self.window * self.rank)?];
        let x = tape.linear(&tape.join(&input, 1)?, &draft.linear("fc"))?;
        let layer = draft.layers[0].clone();
        let input = LayerInput::new(positions);
        let forward = move |tape: &Tape, x: &[Value]| {
            Ok(vec![
                layer
                    .mlp
                    .add_to(tape, &layer.attention.forward_with(tape, &x[0], &input, cache.as_ref())?)?,
            ])
        };
        let x = tape.recompute_if(draft.recompute, &[&x], &draft.layers[0].params(), forward)?;
        Ok(tape.norm(&x[0], &draft.norm("norm"))?)
    }
}

impl Network for EagleLite {
    fn name(&self) -> &'static str {
        "EAGLE-lite"
    }

    fn method(&self) -> DraftMethod {
        DraftMethod::Own
    }

    fn resolved(&self) -> serde_json::Value {
        json!({ "chain": self.chain, "window": self.window, "window_rank": self.rank })
    }

    fn tensors(&self, layers: &DraftLayers) -> Vec<ParamSpec> {
        let matrix = |name, shape: [usize; 2]| ParamSpec::new(name, &shape, Role::Matrix);
        let fc =
            matrix("fc.weight", [layers.hidden_size(), 2 * layers.hidden_size() + self.window * self.rank]);
        [
            vec![matrix("window_proj.weight", [self.rank, layers.hidden_size()]), fc],
            layers.tensors(|layer| self.prefix(layer)),
        ]
        .concat()
    }

    fn drafting(&self) -> Drafting {
        Drafting { target_layers: vec![HiddenLayer::Final], slots: self.chain, ..Drafting::default() }
    }

    fn chains(&self, _: f64) -> f64 {
        self.anchors as f64
    }

    fn rows(&self, batch: &Batch, draws: Draws) -> Rows {
        let anchors = draws.samples(batch).flat_map(|(span, key)| {
            let mut all =
                Vec::from_iter((span.start + 1..span.end - 1).filter(|&at| batch.labelled[at as usize + 1]));
            // In a fully labelled sample that is long enough, use only anchors with a full window and a full chain.
            let whole = span.start + self.window as u32..span.end.saturating_sub(self.chain as u32 + 1);
            if span.skip(1).all(|at| batch.labelled[at as usize]) && !whole.is_empty() {
                all = whole.collect();
            }
            let mut drawn = Vec::from_iter(
                (0..self.anchors).filter_map(|draw| all.get(key.with(draw).below(all.len())).copied()),
            );
            drawn.sort_unstable();
            drawn
        });
        Rows::chains(batch, anchors, &vec![1.0; self.chain])
    }

    fn forward(&self, draft: &Rc<DraftWeights>, tape: &Tape, pass: &Pass) -> Result<Predictions> {
        let Pass { batch, rows, .. } = *pass;
        let mut lengths = vec![0; rows.anchors.len()];
        rows.chains_and_slots().for_each(|(chain, slot)| lengths[chain] = lengths[chain].max(slot + 1));
        let mut starts = Vec::new();
        let mut sources = Vec::new();
        let mut positions = Vec::new();
        let mut windows = Vec::new();
        for ((&anchor, length), tokens) in rows.anchors.iter().zip(lengths).zip(pass.chain_tokens(self.chain))
        {
            let before = &batch.tokens[(anchor - batch.positions[anchor as usize]) as usize..anchor as usize];
            starts.push(sources.len());
            sources.extend((anchor - 1..).take(length));
            positions.extend(0..length as u32);
            windows.extend((1..=length).flat_map(|end| self.window(before, &tokens[..end])));
        }
        let states = tape.select_rows(&Value::constant(pass.features().clone()), &sources)?;
        let wanted =
            Vec::from_iter(rows.chains_and_slots().map(|(chain, slot)| (starts[chain] + slot) as u32));
        Ok(tape
            .select_rows(
                &self.slots(draft, tape, &states, &windows, Positions::packed(&positions), None)?,
                &wanted,
            )?
            .into())
    }

    fn drafter<'a>(&'a self, draft: &'a DraftWeights, _: &[usize]) -> Result<Box<dyn Drafter + 'a>> {
        Ok(Box::new(EagleLiteDrafter { network: self, draft }))
    }
}

struct EagleLiteDrafter<'a> {
    network: &'a EagleLite,
    draft: &'a DraftWeights,
}

impl Drafter for EagleLiteDrafter<'_> {
    fn restart(&mut self, _: &[(usize, &Sample)]) -> Result<()> {
        Ok(())
    }

    fn propose(&mut self, requests: &[DraftRequest], features: &Features, choose: &mut Choose) -> Result<()> {
        let Self { network, draft } = self;
        let max_count = requests.iter().map(|request| request.count).max().unwrap_or(0);
        let cache = draft.caches(vec![max_count; requests.len()])?.remove(0);
        let last = requests
            .iter()
            .map(|request| (request.sequence, request.tokens.len() - 2..request.tokens.len() - 1));
        let tape = Tape::new(&draft.backend, false);
        let mut states = Value::constant(features(&Vec::from_iter(last))?);
        let mut owners = Vec::from_iter(0..requests.len());
        let mut drafted = vec![Vec::new(); requests.len()];
        for slot in 0..max_count {
            let active = Vec::from_iter(
                (0..owners.len() as u32).filter(|&row| slot < requests[owners[row as usize]].count),
            );
            owners = active.iter().map(|&row| owners[row as usize]).collect();
            let windows = Vec::from_iter(
                owners.iter().flat_map(|&owner| network.window(requests[owner].tokens, &drafted[owner])),
            );
            let position_ids =
                owners.iter().map(|&owner| (slot as u32, cache.layout.row(owner, slot))).collect();
            states = network.slots(
                draft,
                &tape,
                &tape.select_rows(&states, &active)?,
                &windows,
                position_ids,
                Some(cache.clone()),
            )?;
            for (&owner, token) in owners.iter().zip(choose(&draft.head, &states.detach(), &owners)?) {
                drafted[owner].push(token);
            }
        }
        Ok(())
    }
}
