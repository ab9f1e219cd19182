//! Reading a PEFT adapter, which is merged into its base model's matrices as those are read.

use std::collections::BTreeMap;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::io::weights::{self, Stored};
use crate::io::{ADAPTER_CONFIG, Source, torch};
use crate::models::decoder::DecoderSpec;
use crate::models::families::Family;

pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
const PICKLED: &str = "adapter_model.bin";
/// What PEFT puts before a module's name.
pub const PREFIX: &str = "base_model.model.";
const MERGE_HINT: &str = "merge it with PEFT's `merge_and_unload`, and use the merged model instead";

/// These keys have no effect beyond what the tensors show, or are checked against those. Any other key must be off.
const IGNORED_KEYS: [&str; 21] = [
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "task_type",
    "inference_mode",
    "peft_version",
    "r",
    "rank_pattern",
    "target_modules",
    "exclude_modules",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "fan_in_fan_out",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
    "ensure_weight_tying",
    "unsloth_fixed",
    "merge_weights",
];

#[derive(Deserialize)]
struct Config {
    peft_type: String,
    lora_alpha: Option<f64>,
    #[serde(default)]
    use_rslora: bool,
    #[serde(flatten)]
    others: Map<String, Value>,
}

fn is_implemented(key: &str, value: &Value) -> bool {
    match (key, value) {
        _ if IGNORED_KEYS.contains(&key) => true,
        // The other initializations, such as PiSSA, also change the base model's weights.
        ("init_lora_weights", Value::String(way)) => {
            ["gaussian", "eva", "orthogonal"].contains(&way.as_str())
        }
        ("init_lora_weights", _) => true,
        ("bias", _) => value == "none",
        (_, Value::Array(items)) => items.is_empty(),
        (_, Value::Object(items)) => items.is_empty(),
        _ => value.is_null() || value == false,
    }
}

/// Whether PEFT would put an adapter on this module. A list holds the ends of names, and a string is a regular
/// expression for a whole name. A value that cannot be evaluated here, such as a pattern with a lookahead, allows all.
fn is_targeted(target_modules: &Value, module: &str) -> bool {
    match target_modules {
        Value::Array(ends) => ends
            .iter()
            .filter_map(Value::as_str)
            .any(|end| module == end || module.ends_with(&format!(".{end}"))),
        Value::String(pattern) if !pattern.eq_ignore_ascii_case("all-linear") => {
            Regex::new(&format!("^(?:{pattern})$")).map_or(true, |pattern| pattern.is_match(module))
        }
        _ => true,
    }
}

impl Config {
    fn read(source: &Source) -> Result<Option<Self>> {
        let Some(config) = source.json::<Self>(ADAPTER_CONFIG)? else { return Ok(None) };
        let other = config.others.iter().find(|(key, value)| !is_implemented(key, value));
        let setting = match other {
            _ if config.peft_type != "LORA" => format!("`peft_type` = {:?}", config.peft_type),
            Some((key, value)) => format!("`{key}` = {value}"),
            None => return Ok(Some(config)),
        };
        Err(Error::input(format!(
            "{}/{ADAPTER_CONFIG} has {setting}, but only plain LoRA and rsLoRA are implemented",
            source.name
        ))
        .hint(MERGE_HINT))
    }
}

/// The names of the adapter's config and weight files, if the source has an adapter.
pub fn files(source: &Source) -> Result<Vec<&'static str>> {
    if Config::read(source)?.is_none() {
        return Ok(Vec::new());
    }
    let Some(weights) = [ADAPTER_WEIGHTS, PICKLED].into_iter().find(|file| source.has(file)) else {
        return Err(Error::input(format!(
            "{} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}",
            source.name
        ))
        .hint("copy the adapter again"));
    };
    Ok(vec![ADAPTER_CONFIG, weights])
}

fn have_same_rank(a: &Stored, b: &Stored) -> bool {
    match (&a.shape[..], &b.shape[..]) {
        (&[a_rank, _], &[_, b_rank]) => a_rank == b_rank && a_rank > 0,
        _ => false,
    }
}

/// Merges the source's adapter, if it has one, into `tensors`. The merge runs lazily, when a tensor is read.
pub fn apply(
    source: &Source,
    family: &dyn Family,
    decoder: &DecoderSpec,
    tensors: &mut BTreeMap<String, Stored>,
) -> Result<()> {
    let Some(config) = Config::read(source)? else { return Ok(()) };
    let file = files(source)?[1];
    let path = source.fetch(file)?;
    let mut own = match file {
        ADAPTER_WEIGHTS => weights::list(&path)?,
        _ => torch::state(&path, None)?.into_iter().map(|stored| (stored.name.clone(), stored)).collect(),
    };
    let refuse = |problem: String, hint: &str| {
        Err(Error::input(format!("{}/{file} {problem}", source.name)).hint(hint))
    };
    let modules =
        Vec::from_iter(own.keys().filter_map(|name| name.strip_suffix(".lora_A.weight")).map(String::from));
    for module in &modules {
        let [a, b] = ["A", "B"].map(|matrix| own.remove(&format!("{module}.lora_{matrix}.weight")));
        let module = module.trim_start_matches(PREFIX);
        let Some((a, b)) = a.zip(b).filter(|(a, b)| have_same_rank(a, b)) else {
            return refuse(
                format!("has no `lora_A` and `lora_B` of the same rank for {module}"),
                "copy the adapter again",
            );
        };
        // PEFT would skip these tensors, and so compute another model.
        if config.others.get("target_modules").is_some_and(|targets| !is_targeted(targets, module)) {
            return refuse(
                format!("adapts {module}, which `target_modules` in {ADAPTER_CONFIG} does not include"),
                "copy both files from the same run, or add the module to `target_modules`",
            );
        }
        let rank = a.shape[0] as f64;
        let has_one_rank =
            config.others.get("rank_pattern").and_then(Value::as_object).is_none_or(Map::is_empty);
        if let Some(declared) =
            config.others.get("r").and_then(Value::as_f64).filter(|r| has_one_rank && *r != rank)
        {
            return refuse(
                format!("has rank {rank} for {module}, but {ADAPTER_CONFIG} has `r` = {declared}"),
                "copy both files from the same run",
            );
        }
        let scale = config.lora_alpha.unwrap_or(8.0) / if config.use_rslora { rank.sqrt() } else { rank };
        // B has the same rows as the weight, so the family can split and rename it like the weight.
        let mut like_weight = if family.stores_transposed() { b.transposed() } else { b };
        like_weight.name = format!("{module}.weight");
        for (name, b) in family.unpack(like_weight, decoder) {
            let Some(weight) = tensors.remove(&name) else {
                return refuse(
                    format!("adapts {module}, which is not a linear layer of the base model"),
                    "adapters of experts and of a tied head are not implemented; otherwise, check that `base_model_name_or_path` names its own base model",
                );
            };
            if weight.shape != [b.shape[0], a.shape[1]] || b.shape[1] != a.shape[0] {
                return refuse(
                    format!(
                        "adapts {module} with shape {:?}, but the base model has {:?}",
                        [b.shape[0], a.shape[1]],
                        weight.shape
                    ),
                    "check that `base_model_name_or_path` names its own base model",
                );
            }
            tensors.insert(name, weight.adapted_by(a.clone(), b, scale));
        }
    }
    match own.keys().next() {
        Some(name) => refuse(
            format!("has {name}, but only `lora_A` and `lora_B` of linear layers are implemented"),
            MERGE_HINT,
        ),
        None if modules.is_empty() => refuse("has no tensors".into(), "save the adapter again"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn target_modules_match_as_in_peft() {
        let module = "model.layers.1.self_attn.q_proj";
        for (targets, expected) in [
            (json!(["v_proj", "q_proj"]), true),
            (json!([module]), true),
            (json!(["proj", "layers.0.self_attn.q_proj"]), false),
            (json!(r".*\.(q|v)_proj"), true),
            (json!("q_proj"), false),
            (json!("(?!vision).*"), true),
            (json!("all-linear"), true),
            (Value::Null, true),
        ] {
            assert_eq!(is_targeted(&targets, module), expected, "{targets}");
        }
    }
}
