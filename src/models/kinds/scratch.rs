//! What the kinds that start from random weights share.

use serde_json::Value;

use crate::data::tokenizer;
use crate::error::{Error, Result};
use crate::io::Source;
use crate::models::causal_lm::CausalLmSpec;
use crate::models::checks::drop_nulls;
use crate::models::loading::{BaseModel, Init};
use crate::models::spec::{BuildContext, ModelSpec};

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
                .hint("add it; only a tokenizer or a target can stand in for it")
                .key("model")
        };
        config["vocab_size"] = tokens.vocab_size.ok_or_else(missing)?.into();
    }
    resolved["vocab_size"] = config["vocab_size"].clone();
    tokens.complete(&mut config);
    let base = BaseModel::new(tokens.source, config, Some(init)).map_err(|error| error.key("model"))?;
    CausalLmSpec::plan(base, None, resolved)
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
