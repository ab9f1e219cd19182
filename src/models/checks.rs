//! Checks on a `config.json` that several families share.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::ops::Heads;

const MAX_COUNT: usize = 4096;
const MAX_SIZE: usize = 1 << 22;

/// Refuses widths, and counts of layers or heads, that are 0 or beyond any real model's.
pub fn check_sizes(widths: &[(&str, usize)], counts: &[(&str, usize)]) -> Result<()> {
    for (sizes, limit) in [(widths, MAX_SIZE), (counts, MAX_COUNT)] {
        if let Some((key, size)) = sizes.iter().find(|(_, size)| !(1..=limit).contains(size)) {
            return Err(Error::input(format!("`{key}` is {size}, but must be between 1 and {limit}")));
        }
    }
    Ok(())
}

/// For attention with RoPE.
pub fn check_heads(Heads { query, kv, dim }: Heads) -> Result<()> {
    check_sizes(&[], &[("num_attention_heads", query), ("num_key_value_heads", kv), ("head_dim", dim)])?;
    if query.is_multiple_of(kv) && dim.is_multiple_of(2) {
        return Ok(());
    }
    Err(Error::input("`num_key_value_heads` must divide `num_attention_heads`, and `head_dim` must be even"))
}

/// `chosen` is the number of experts per token, with its config key.
pub fn check_experts(experts: usize, chosen: (&str, usize), intermediate_size: usize) -> Result<()> {
    check_sizes(&[("moe_intermediate_size", intermediate_size)], &[("num_experts", experts), chosen])?;
    if chosen.1 > experts {
        return Err(Error::input(format!(
            "`{}` is {}, but there are only {experts} experts",
            chosen.0, chosen.1
        )));
    }
    Ok(())
}

pub fn check_sliding_window(size: Option<usize>) -> Result<()> {
    if size == Some(0) {
        return Err(Error::input("`sliding_window` is 0").hint("write null for no window"));
    }
    Ok(())
}

pub fn check_positive(key: &str, value: f32) -> Result<()> {
    if value > 0.0 && value.is_finite() {
        Ok(())
    } else {
        Err(Error::input(format!("`{key}` is {value}, but must be positive")))
    }
}

/// Refuses a config whose class in `architectures` has none of these `endings`, such as a classifier.
pub fn check_architecture(config: &Value, endings: &[&str]) -> Result<()> {
    let mut names = config["architectures"].as_array().into_iter().flatten().filter_map(Value::as_str);
    match names.find(|name| !endings.iter().any(|ending| name.ends_with(ending))) {
        Some(other) => Err(Error::input(format!("the architecture {other} is not implemented"))
            .hint("use a causal language model")),
        None => Ok(()),
    }
}

/// Refuses the settings that no family with RoPE implements.
pub fn check_plain_decoder(config: &Value) -> Result<()> {
    let implemented = serde_json::json!({
        "rope_interleaved": false, "is_causal": true, "attn_logit_softcapping": null, "attention_chunk_size": null,
        "dual_chunk_attention_config": null,
    });
    check_implemented(config, &implemented)
}

/// 1 equals 1.0.
fn json_equal(a: &Value, b: &Value) -> bool {
    a == b || a.as_f64().is_some_and(|a| Some(a) == b.as_f64())
}

/// Refuses unsupported settings. `implemented` maps each key to its only supported value. A missing key passes.
pub fn check_implemented(config: &Value, implemented: &Value) -> Result<()> {
    for (key, only) in implemented.as_object().into_iter().flatten() {
        if !config[key].is_null() && !json_equal(&config[key], only) {
            return Err(Error::input(format!("`{key}` = {} is not implemented", config[key]))
                .hint("use a checkpoint without that setting"));
        }
    }
    Ok(())
}

/// A config, with what `transformers` assumes for the keys that it lacks.
pub fn with_defaults(config: &Value, defaults: Value) -> Value {
    let entries = defaults.as_object().into_iter().chain(config.as_object()).flatten();
    entries.map(|(key, value)| (key, value.clone())).collect()
}

pub fn drop_nulls(config: &mut Value) {
    if let Some(fields) = config.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
}
