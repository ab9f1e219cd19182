//! Shared code of the model kinds that start from random weights.

use serde_json::Value;

use crate::data::tokenizer;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::models::causal_lm::CausalLmSpec;
use crate::models::checks::drop_nulls;
use crate::models::loading::{BaseModel, Init};
use crate::models::spec::{BuildContext, ModelSpec};

pub fn deviation() -> f64 {
    0.02
}

/// Merges a config. The recipe's `own` keys come first, then those of `model.init`, then the `defaults`.
pub fn merge_config(mut own: Value, init_config: &Value, defaults: Value, context: &BuildContext) -> Value {
    for (key, default) in defaults.as_object().into_iter().flatten() {
        if own[key].is_null() && !["vocab_size", "n_inner"].contains(&key.as_str()) {
            // A file may write a whole number where a float is meant.
            let inherited = init_config[key]
                .as_f64()
                .filter(|_| default.is_f64())
                .map_or(init_config[key].clone(), Value::from);
            own[key] = if inherited.is_null() { default.clone() } else { inherited };
        }
    }
    if own["vocab_size"].is_null() && context.follows_init {
        own["vocab_size"] = init_config["vocab_size"].clone();
    }
    own
}

/// Inherits sizes that are normally derived from other keys, such as `head_dim`, where `model.init` has another value
/// than the `derived` one. Returns the resolved value of every key.
pub fn inherit_derived_sizes(
    config: &mut Value,
    init_config: &Value,
    derived: Value,
    context: &BuildContext,
) -> Value {
    let mut resolved = config.clone();
    for (key, derived) in derived.as_object().into_iter().flatten() {
        if config[key].is_null() && context.follows_init && init_config[key] != *derived {
            config[key] = init_config[key].clone();
        }
        resolved[key] = if config[key].is_null() { derived } else { &config[key] }.clone();
    }
    resolved
}

pub fn size(config: &Value, key: &str) -> Result<u64> {
    config[key].as_u64().filter(|&size| size > 0).ok_or_else(|| {
        Error::input(format!("`model.{key}` is missing")).hint("add it as a whole number ≥ 1").key("model")
    })
}

/// The spec of a decoder with this `config.json`. `resolved` also has the values of the keys that the config omits.
pub fn spec(
    mut config: Value,
    init: Init,
    mut resolved: Value,
    context: &BuildContext,
) -> Result<Box<dyn ModelSpec>> {
    let tokens = ScratchTokenizer::find(context)?;
    if config["vocab_size"].is_null() {
        let missing = || {
            Error::input("`model.vocab_size` is missing")
                .hint("set it, or give the recipe a tokenizer or a [target] to take it from")
                .key("model")
        };
        config["vocab_size"] = tokens.vocab_size.ok_or_else(missing)?.into();
    }
    resolved["vocab_size"] = config["vocab_size"].clone();
    // Dropout is a training setting, and stays out of the model's config.
    let dropout = config["dropout"].take().as_f64().unwrap_or(0.0);
    tokens.set_special_tokens(&mut config);
    let base = BaseModel::new(tokens.source, config, Some(init)).map_err(|error| error.key("model"))?;
    Ok(Box::new(CausalLmSpec::plan(base, None, resolved, dropout)?))
}

/// The tokenizer of a model that is trained from scratch.
pub struct ScratchTokenizer {
    /// Has the tokenizer, if there is one.
    pub source: Source,
    pub vocab_size: Option<usize>,
    end_token: Option<u32>,
}

impl ScratchTokenizer {
    /// The data's tokenizer, or else the target's, or else that of the `model.init` folder.
    pub fn find(context: &BuildContext) -> Result<Self> {
        context.refuse_pruning("a model from scratch")?;
        let BuildContext { store, target, tokenizer, init, .. } = *context;
        let folder = init.filter(|(_, config)| !config.is_null()).map(|(source, _)| source);
        let source = tokenizer.or(target.map(|target| &target.files.source)).or(folder);
        let source = source.cloned().unwrap_or_else(|| Source::empty(store));
        let opened = tokenizer::open(&source)?;
        let vocab_size =
            target.map(|target| target.decoder.vocab_size).or(opened.as_ref().map(|opened| opened.size()));
        Ok(Self { source, vocab_size, end_token: opened.and_then(|opened| opened.end_token()) })
    }

    /// Sets the BOS and EOS ids in a `config.json`. Without them, `transformers` would use its defaults for the
    /// family.
    pub fn set_special_tokens(&self, config: &mut Value) {
        drop_nulls(config);
        config["bos_token_id"] = Value::Null;
        config["eos_token_id"] = self.end_token.into();
    }
}
