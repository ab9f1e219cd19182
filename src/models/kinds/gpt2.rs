//! `kind = "gpt2"`: a GPT-2 from random weights. Its keys are those of the family's `config.json`.

use serde_json::json;

use super::scratch;
use crate::error::Result;
use crate::models::families::gpt2::{ARCHITECTURE, Gpt2Config};
use crate::models::loading::Init;
use crate::models::spec::{BuildContext, ModelSpec};

impl Gpt2Config {
    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        let mut config = json!(self);
        config["model_type"] = "gpt2".into();
        config["architectures"] = json!([ARCHITECTURE]);
        for dropout in ["attn_pdrop", "embd_pdrop", "resid_pdrop"] {
            config[dropout] = 0.0.into();
        }
        let deviation = self.initializer_range;
        let residual_deviation = deviation / (2.0 * self.n_layer as f64).sqrt();
        scratch::spec(
            config,
            Init { seed: context.seed, deviation, residual_deviation },
            json!({ "n_inner": self.n_embd.saturating_mul(4) }),
            context,
        )
    }
}
