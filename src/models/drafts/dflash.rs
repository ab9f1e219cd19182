//! `kind = "dflash"`: proposes a whole block from one pass, each token without knowing the others (DFlash, by Chen,
//! Liang and Liu).

use std::rc::Rc;

use super::blocks::{BlockFiller, Blocks, BlocksConfig, Method};
use super::layers::DraftLayers;
use super::network::{DraftWeights, Network};
use super::settings::{DFLASH, Settings};
use crate::data::{Batch, Draws, Rows, Sample};
use crate::error::Result;
use crate::models::decoding::{Choose, DraftRequest, Drafter, Features};
use crate::models::spec::{BuildContext, DraftMethod, ModelSpec};
use crate::models::traits::{Drafting, Pass, Predictions};
use crate::ops::{ParamSpec, Tape};

pub fn plan(config: &BlocksConfig, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
    let mut settings = Settings::new(context, DFLASH, "qwen3", &config.sizes)?;
    settings.require(&serde_json::json!({ "sample_from_anchor": false, "projector_type": null }))?;
    let blocks = config
        .plan(&mut settings, Method { default_size: 16, default_gamma: None, sample_from_anchor: false })?;
    settings.finish(blocks.depth, Dflash(blocks))
}

struct Dflash(Blocks);

impl Network for Dflash {
    fn name(&self) -> &'static str {
        "DFlash"
    }

    fn method(&self) -> DraftMethod {
        DraftMethod::Dflash { block_size: self.0.size }
    }

    fn resolved(&self) -> serde_json::Value {
        self.0.resolved()
    }

    fn tensors(&self, layers: &DraftLayers) -> Vec<ParamSpec> {
        self.0.tensors(layers)
    }

    fn drafting(&self) -> Drafting {
        self.0.drafting()
    }

    fn chains(&self, labels: f64) -> f64 {
        self.0.chains(labels)
    }

    fn rows(&self, batch: &Batch, draws: Draws) -> Rows {
        self.0.rows(batch, draws)
    }

    fn forward(&self, draft: &Rc<DraftWeights>, tape: &Tape, pass: &Pass) -> Result<Predictions> {
        self.0.forward(draft, tape, pass).map(Into::into)
    }

    fn drafter<'a>(&'a self, draft: &'a DraftWeights, capacities: &[usize]) -> Result<Box<dyn Drafter + 'a>> {
        Ok(Box::new(DflashDrafter(BlockFiller::new(&self.0, draft, capacities)?)))
    }
}

struct DflashDrafter<'a>(BlockFiller<'a>);

impl Drafter for DflashDrafter<'_> {
    fn restart(&mut self, prompts: &[(usize, &Sample)]) -> Result<()> {
        self.0.restart(prompts);
        Ok(())
    }

    fn propose(&mut self, requests: &[DraftRequest], features: &Features, choose: &mut Choose) -> Result<()> {
        let owners = requests
            .iter()
            .enumerate()
            .flat_map(|(owner, request)| std::iter::repeat_n(owner, request.count));
        choose(&self.0.draft.head, &self.0.fill(requests, features)?, &Vec::from_iter(owners)).map(drop)
    }
}
