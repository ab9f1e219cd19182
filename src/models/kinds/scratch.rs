//! What the kinds that start from random weights share.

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

/// The recipe's `own` keys, over those of the model that it starts from, over the `defaults`.
pub fn settle(mut own: Value, earlier: &Value, defaults: Value, context: &BuildContext) -> Value {
    for (key, default) in defaults.as_object().into_iter().flatten() {
        if own[key].is_null() && !["vocab_size", "n_inner"].contains(&key.as_str()) {
            // A file may write a whole number where a float is meant.
            let inherited =
                earlier[key].as_f64().filter(|_| default.is_f64()).map_or(earlier[key].clone(), Value::from);
            own[key] = if inherited.is_null() { default.clone() } else { inherited };
        }
    }
    if own["vocab_size"].is_null() && context.follows_init {
        own["vocab_size"] = earlier["vocab_size"].clone();
    }
    own
}

/// For sizes that are `usual`ly worked out from the others. It returns the value of every key.
pub fn inherit_sizes(config: &mut Value, earlier: &Value, usual: Value, context: &BuildContext) -> Value {
    let mut resolved = config.clone();
    for (key, usual) in usual.as_object().into_iter().flatten() {
        if config[key].is_null() && context.follows_init && earlier[key] != *usual {
            config[key] = earlier[key].clone();
        }
        resolved[key] = if config[key].is_null() { usual } else { &config[key] }.clone();
    }
    resolved
}

pub fn size(config: &Value, key: &str) -> Result<u64> {
    config[key].as_u64().filter(|&size| size > 0).ok_or_else(|| {
        Error::input(format!("`model.{key}` is missing")).hint("add it as a whole number ≥ 1").key("model")
    })
}

/// A decoder with this `config.json`. `resolved` has the values that its family takes for the keys that it lacks.
pub fn spec(
    mut config: Value,
    init: Init,
    mut resolved: Value,
    context: &BuildContext,
) -> Result<Box<dyn ModelSpec>> {
    let tokens = Tokens::find(context)?;
    if config["vocab_size"].is_null() {
        let missing = || {
            Error::input("`model.vocab_size` is missing")
                .hint("set it, or give the recipe a tokenizer or a [target] to take it from")
                .key("model")
        };
        config["vocab_size"] = tokens.vocab_size.ok_or_else(missing)?.into();
    }
    resolved["vocab_size"] = config["vocab_size"].clone();
    // It belongs to the training, and not to the model.
    let dropout = config["dropout"].take().as_f64().unwrap_or(0.0);
    tokens.complete(&mut config);
    let base = BaseModel::new(tokens.source, config, Some(init)).map_err(|error| error.key("model"))?;
    Ok(Box::new(CausalLmSpec::plan(base, None, resolved, dropout)?))
}

/// The tokens of a model from scratch.
pub struct Tokens {
    /// Has the tokenizer, if there is one.
    pub source: Source,
    pub vocab_size: Option<usize>,
    end_token: Option<u32>,
}

impl Tokens {
    /// The data's tokenizer, or else the target's, or that of the folder that the model starts from.
    pub fn find(context: &BuildContext) -> Result<Self> {
        context.refuse_pruning("a model from scratch")?;
        let BuildContext { store, target, tokenizer, init, .. } = *context;
        let folder = init.filter(|(_, config)| !config.is_null()).map(|(source, _)| source);
        let source = tokenizer.or(target.map(|target| &target.files.source)).or(folder);
        let source = source.cloned().unwrap_or_else(|| Source::empty(store));
        let words = tokenizer::open(&source)?;
        let vocab_size =
            target.map(|target| target.decoder.vocab_size).or(words.as_ref().map(|words| words.size()));
        Ok(Self { source, vocab_size, end_token: words.and_then(|words| words.end_token()) })
    }

    /// Gives a `config.json` their special ids. Left out, those would take the ids of another model's tokenizer.
    pub fn complete(&self, config: &mut Value) {
        drop_nulls(config);
        config["bos_token_id"] = Value::Null;
        config["eos_token_id"] = self.end_token.into();
    }
}
