//! `kind = "dspark"`: DFlash's block, whose tokens are then chosen from left to right. A bigram head corrects the
//! logits at each position given the previous token, and a confidence head says when to stop (DSpark, by DeepSeek).

use std::rc::Rc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::blocks::{BlockFiller, Blocks, BlocksConfig, Method};
use super::layers::DraftLayers;
use super::network::{DEVIATION, DraftWeights, Network};
use super::settings::{DSPARK, Settings};
use crate::data::{Batch, Draws, Rows, Sample};
use crate::error::{Error, Result};
use crate::flow::NamedOutput;
use crate::models::checks::with_defaults;
use crate::models::decoding::{Choose, DraftRequest, Drafter, Features};
use crate::models::head::Head;
use crate::models::spec::{BuildContext, DraftMethod, ModelSpec};
use crate::models::traits::{CONFIDENCE, Drafting, Pass, Predictions};
use crate::nn::Params;
use crate::ops::{Activation, ParamSpec, Role, Tape, Value};

/// The bigram head's embedding of the previous token, and its projection to the logits.
const BIGRAM_IN: &str = "markov_head.markov_w1.weight";
const BIGRAM_OUT: &str = "markov_head.markov_w2.weight";
const CONFIDENCE_HEAD: &str = "confidence_head.proj";
const MAX_RANK: usize = 1 << 14;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct DsparkConfig {
    #[serde(flatten)]
    pub blocks: BlocksConfig,
    /// The rank of the bigram (Markov) head, by default 256.
    #[schemars(range(min = 1, max = 16384))]
    pub markov_rank: Option<usize>,
    /// The type of the bigram head. Only `vanilla` is implemented.
    pub markov_head_type: Option<MarkovHeadType>,
    /// Whether the draft has a confidence head, which `[loss.confidence]` trains. By default it does.
    pub enable_confidence_head: Option<bool>,
    /// Whether the confidence head also reads the bigram head's embedding of the previous token. By default it does.
    pub confidence_head_with_markov: Option<bool>,
    /// Whether the block's first position, the last known token, predicts the first draft token. By default it does.
    /// `false` is DFlash's layout, which proposes one token fewer.
    pub sample_from_anchor: Option<bool>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MarkovHeadType {
    Vanilla,
}

impl DsparkConfig {
    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        let mut settings = Settings::new(context, DSPARK, "qwen3", &self.blocks.sizes)?;
        settings.require(&json!({ "markov_head_type": "vanilla", "projector_type": "dspark" }))?;
        let is_new = settings.init_config.is_null();
        // The default of a missing key depends on the trainer that wrote the config.
        let is_speculators = !settings.init_config["transformer_layer_config"].is_null();
        let has_confidence_loss =
            settings.inherited::<f64>("confidence_head_alpha")?.is_some_and(|weight| weight > 0.0);
        let switch = |chosen: Option<bool>, key, default| {
            Ok::<_, Error>(chosen.or(settings.inherited(key)?).unwrap_or(default))
        };
        let sample_from_anchor = switch(self.sample_from_anchor, "sample_from_anchor", !is_speculators)?;
        let has_confidence = switch(
            self.enable_confidence_head,
            "enable_confidence_head",
            is_new || is_speculators || has_confidence_loss,
        )?;
        let with_markov = switch(
            self.confidence_head_with_markov,
            "confidence_head_with_markov",
            is_new || is_speculators,
        )?;
        let rank = self.markov_rank.or(settings.inherited("markov_rank")?).unwrap_or(256);
        if !(1..=MAX_RANK).contains(&rank) {
            return Err(Error::input(format!(
                "`markov_rank` is {rank}, but must be between 1 and {MAX_RANK}"
            ))
            .key("model.init"));
        }
        let blocks = self
            .blocks
            .plan(&mut settings, Method { default_size: 7, default_gamma: Some(4.0), sample_from_anchor })?;
        let own = json!({
            "markov_rank": rank, "markov_head_type": "vanilla", "sample_from_anchor": sample_from_anchor,
            "enable_confidence_head": has_confidence, "confidence_head_with_markov": with_markov,
        });
        let for_servers = json!({ "mask_token_id": blocks.mask, "target_layer_ids": blocks.layers });
        settings.config = with_defaults(&with_defaults(&own, for_servers), settings.config);
        let vocab_sizes = [settings.target.decoder.vocab_size, settings.vocabulary_size()];
        settings.finish(blocks.depth, Dspark { blocks, rank, vocab_sizes, has_confidence, with_markov, own })
    }
}

struct Dspark {
    blocks: Blocks,
    rank: usize,
    /// The sizes of the input vocabulary and of the output vocabulary.
    vocab_sizes: [usize; 2],
    has_confidence: bool,
    with_markov: bool,
    /// Its own keys, as the recipe and the export have them.
    own: serde_json::Value,
}

impl Dspark {
    fn embed_previous(draft: &DraftWeights, tape: &Tape, tokens: &[u32]) -> Result<Value> {
        Ok(tape.embedding(&Params::new(&draft.own).get(BIGRAM_IN), tokens)?)
    }

    /// The confidence logits, from the final hidden states and the embeddings of the previous tokens.
    fn confidence(&self, draft: &DraftWeights, tape: &Tape, parts: [&Value; 2]) -> Result<Value> {
        let input = if self.with_markov { tape.join(&parts, 1)? } else { parts[0].clone() };
        Ok(tape.linear(&input, &draft.linear(CONFIDENCE_HEAD))?)
    }
}

impl Network for Dspark {
    fn name(&self) -> &'static str {
        "DSpark"
    }

    fn method(&self) -> DraftMethod {
        DraftMethod::Dspark { block_size: self.blocks.size }
    }

    fn resolved(&self) -> serde_json::Value {
        with_defaults(&self.own, self.blocks.resolved())
    }

    fn tensors(&self, layers: &DraftLayers) -> Vec<ParamSpec> {
        let mut all = self.blocks.tensors(layers);
        let bigram = [BIGRAM_IN, BIGRAM_OUT].into_iter().zip(self.vocab_sizes);
        all.extend(bigram.map(|(name, rows)| ParamSpec::new(name, &[rows, self.rank], Role::Table)));
        if self.has_confidence {
            let width = layers.hidden_size() + if self.with_markov { self.rank } else { 0 };
            all.push(ParamSpec::new(format!("{CONFIDENCE_HEAD}.weight"), &[1, width], Role::Table));
            all.push(ParamSpec::new(format!("{CONFIDENCE_HEAD}.bias"), &[1], Role::Vector));
        }
        all
    }

    fn deviation(&self, name: &str) -> f64 {
        // If both low-rank factors started small, they would learn slowly.
        if name == BIGRAM_IN { 1.0 } else { DEVIATION }
    }

    fn head(&self, plain: Head, own: &Params) -> Head {
        plain.corrected_by(own.get(BIGRAM_OUT))
    }

    fn outputs(&self) -> Vec<NamedOutput> {
        Vec::from_iter(self.has_confidence.then_some(CONFIDENCE))
    }

    fn drafting(&self) -> Drafting {
        self.blocks.drafting()
    }

    fn chains(&self, labels: f64) -> f64 {
        self.blocks.chains(labels)
    }

    fn rows(&self, batch: &Batch, draws: Draws) -> Rows {
        self.blocks.rows(batch, draws).unbroken(batch)
    }

    fn forward(&self, draft: &Rc<DraftWeights>, tape: &Tape, pass: &Pass) -> Result<Predictions> {
        let states = self.blocks.forward(draft, tape, pass)?;
        let previous =
            Vec::from_iter(pass.rows.preceding().into_iter().map(|at| pass.batch.tokens[at as usize]));
        let parts = [&states, &Self::embed_previous(draft, tape, &previous)?];
        let mut predictions = Predictions::from(tape.join(&parts, 1)?);
        if self.has_confidence {
            predictions.outputs.insert(CONFIDENCE.name, self.confidence(draft, tape, parts)?);
        }
        Ok(predictions)
    }

    fn drafter<'a>(&'a self, draft: &'a DraftWeights, capacities: &[usize]) -> Result<Box<dyn Drafter + 'a>> {
        Ok(Box::new(DsparkDrafter {
            network: self,
            filler: BlockFiller::new(&self.blocks, draft, capacities)?,
        }))
    }
}

struct DsparkDrafter<'a> {
    network: &'a Dspark,
    filler: BlockFiller<'a>,
}

/// A request's progress through its block.
struct Cursor {
    owner: usize,
    /// The row of its next draft token, and the end of its rows.
    row: u32,
    end: u32,
    previous: u32,
    min_confidence: f32,
}

impl DsparkDrafter<'_> {
    /// Chooses the tokens of some requests from left to right. The LM head runs once, and only the bigram head runs
    /// for each position.
    fn choose_tokens(&self, mut cursors: Vec<Cursor>, states: &Value, choose: &mut Choose) -> Result<()> {
        let draft = self.filler.draft;
        let tape = Tape::new(&draft.backend, false);
        let exact = Tape::new(&draft.head.backend, false);
        let logits = draft.head.uncorrected().project(&exact, states)?;
        let inputs = |cursors: &[Cursor]| {
            let (rows, tokens): (Vec<u32>, Vec<u32>) =
                cursors.iter().map(|cursor| (cursor.row, cursor.previous)).unzip();
            Dspark::embed_previous(draft, &tape, &tokens).map(|previous| (rows, previous))
        };
        while !cursors.is_empty() {
            if self.network.has_confidence && cursors.iter().any(|cursor| cursor.min_confidence > 0.0) {
                let (rows, previous) = inputs(&cursors)?;
                let confidence =
                    self.network.confidence(draft, &tape, [&tape.select_rows(states, &rows)?, &previous])?;
                let probabilities =
                    draft.backend.widen(&tape.activate(&confidence, Activation::Sigmoid)?.detach())?;
                let mut probabilities = draft.backend.read::<f32>(&probabilities)?.into_iter();
                cursors.retain(|cursor| {
                    probabilities.next().is_some_and(|probability| probability >= cursor.min_confidence)
                });
                if cursors.is_empty() {
                    break;
                }
            }
            let (rows, previous) = inputs(&cursors)?;
            let head = draft.head.correcting(exact.select_rows(&logits, &rows)?.detach());
            let tokens = choose(
                &head,
                &previous.detach(),
                &Vec::from_iter(cursors.iter().map(|cursor| cursor.owner)),
            )?;
            for (cursor, token) in cursors.iter_mut().zip(tokens) {
                (cursor.row, cursor.previous) = (cursor.row + 1, token);
            }
            cursors.retain(|cursor| cursor.row < cursor.end);
        }
        Ok(())
    }
}

impl Drafter for DsparkDrafter<'_> {
    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()> {
        self.filler.restart(prompts);
        Ok(())
    }

    fn propose(&mut self, requests: &[DraftRequest], features: &Features, choose: &mut Choose) -> Result<()> {
        let states = self.filler.fill(requests, features)?;
        // Process the requests in groups whose logits are about one chunk.
        let groups = self.filler.draft.head.chunks(states.dim(0)?).count();
        let mut done = 0;
        for group in Vec::from_iter(requests.iter().enumerate()).chunks(requests.len().div_ceil(groups)) {
            let mut end = 0;
            let cursors = Vec::from_iter(group.iter().map(
                |&(owner, &DraftRequest { tokens, count, min_confidence, .. })| {
                    end += count as u32;
                    Cursor {
                        owner,
                        row: end - count as u32,
                        end,
                        previous: tokens[tokens.len() - 1],
                        min_confidence,
                    }
                },
            ));
            self.choose_tokens(cursors, &Value::constant(states.narrow(0, done, end as usize)?), choose)?;
            done += end as usize;
        }
        Ok(())
    }
}
