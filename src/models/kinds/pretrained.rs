//! `kind = "pretrained"`: a checkpoint, whole or with some of its layers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::io::Source;
use crate::models::causal_lm::CausalLmSpec;
use crate::models::loading::{BaseModel, SourceName};
use crate::models::spec::{BuildContext, ModelSpec};

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct PretrainedConfig {
    /// The checkpoint to load: a folder, a hub id, a run, a sweep or a recipe. By default the target.
    pub source: Option<SourceName>,
    /// A branch, tag or commit of a hub source.
    #[schemars(extend("x-outside-id" = true))]
    pub revision: Option<String>,
}

impl PretrainedConfig {
    pub fn plan(&self, context: &BuildContext) -> Result<Box<dyn ModelSpec>> {
        let base = match (&self.source, context.target) {
            (Some(source), target) => {
                let own = Source::open(context.store, &source.0, self.revision.as_deref())
                    .and_then(BaseModel::open);
                let own = own.map_err(|error| error.key("model.source"))?;
                // One base model lets the two models share their frozen weights.
                target.filter(|target| target.identity() == own.identity()).cloned().unwrap_or(own)
            }
            (None, Some(_)) if self.revision.is_some() => {
                return Err(Error::input("`model.revision` is set, but `model.source` is not")
                    .hint("set `target.revision` instead, since the model is loaded from the target")
                    .key("model.revision"));
            }
            (None, Some(target)) => target.clone(),
            (None, None) => {
                return Err(Error::input("the model has no source")
                    .hint("set `model.source`, or `target.source` to train a draft of a target")
                    .key("model"));
            }
        };
        let spec = CausalLmSpec::plan(
            base.in_precision(context.precision),
            context.prune,
            serde_json::Value::Null,
            0.0,
        )?;
        Ok(Box::new(spec.with_lora(context.lora, context.seed)?))
    }
}
