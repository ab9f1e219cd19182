//! Maps a model to one of llama.cpp's architectures, and to the metadata keys that describe it.

use serde_json::json;

use crate::error::{Error, Result};
use crate::io::gguf::{Metadata, Value};
use crate::models::{BaseModel, DraftMethod, HiddenLayer, ModelPlan, vocabulary};
use crate::nn::{AttentionSpec, NormKind, Rope};
use crate::ops::{Activation, Gelu, Heads};

/// For each `model_type`: its llama.cpp architecture, and whether that exposes hidden states to a draft.
const FAMILIES: [(&str, &str, bool); 5] = [
    ("llama", "llama", true),
    ("mistral", "llama", true),
    ("qwen2", "qwen2", false),
    ("qwen3", "qwen3", true),
    ("gpt2", "gpt2", false),
];

/// The llama.cpp architecture of a config, and whether that exposes hidden states to a draft.
fn family(config: &serde_json::Value) -> Result<(&'static str, bool)> {
    let found = FAMILIES.iter().find(|(model_type, ..)| config["model_type"] == *model_type);
    found.map(|&(_, name, exposes)| (name, exposes)).ok_or_else(|| {
        let known = FAMILIES.map(|(model_type, ..)| model_type).join(", ");
        Error::input(format!("`model_type` = {} cannot be exported to GGUF", config["model_type"]))
            .hint(format!("the supported types are {known}"))
    })
}

fn exposes_hidden_states(target: &BaseModel) -> Result<bool> {
    Ok(family(&target.config).map_err(|error| error.within("the target").key("target.source"))?.1)
}

pub struct Architecture {
    pub name: &'static str,
    pub metadata: Metadata,
    pub heads: Heads,
    /// The divisor of each RoPE frequency, for a scaling that llama.cpp takes as a tensor.
    pub rope_factors: Option<Vec<f32>>,
}

fn not_implemented(what: impl std::fmt::Display) -> Error {
    Error::input(format!("it does not implement {what}"))
}

fn name_of(model: &ModelPlan) -> Result<&'static str> {
    let config = model.spec.config();
    let has_vocabulary = model.vocabulary_size.is_some() || model.spec.files().source.has(vocabulary::FILE);
    match model.spec.method() {
        DraftMethod::Standalone if has_vocabulary => {
            Err(not_implemented("a draft vocabulary for a pruned draft")
                .hint("train the draft without `draft_vocab_size`")
                .key("model.draft_vocab_size"))
        }
        DraftMethod::Standalone => Ok(family(&config)?.0),
        DraftMethod::Eagle3 { .. } if model.spec.drafting().target_layers.len() != 3 => {
            Err(Error::input("its EAGLE-3 needs exactly three target layers").key("model.target_layers"))
        }
        DraftMethod::Eagle3 { .. } => {
            match ["fc_norm", "norm_output"].into_iter().find(|key| config[key] == true) {
                Some(key) => Err(not_implemented(format!("`{key}`"))
                    .hint(format!("train the draft without `{key}`"))
                    .key(format!("model.{key}"))),
                None => Ok("eagle3"),
            }
        }
        DraftMethod::Dspark { .. }
            if config["enable_confidence_head"] == true && config["confidence_head_with_markov"] == false =>
        {
            Err(not_implemented("`confidence_head_with_markov = false`")
                .key("model.confidence_head_with_markov"))
        }
        DraftMethod::Dflash { .. } | DraftMethod::Dspark { .. } => Ok("dflash"),
        DraftMethod::Own => {
            Err(not_implemented("this kind of model").hint("only runner can load it").key("model.kind"))
        }
    }
}

/// Refuses attention settings that this llama.cpp architecture lacks.
fn check_attention(name: &str, attention: &AttentionSpec, context: usize) -> Result<()> {
    let projections = &attention.projections;
    if name != "dflash" && attention.window().is_some_and(|size| size < context) {
        Err(not_implemented(format!("a `sliding_window` in its {name} architecture")))
    } else if name == "qwen3" && projections.output.bias {
        Err(not_implemented("`attention_bias` in Qwen3"))
    } else if name == "qwen2" && projections.query.out_features != projections.query.in_features {
        Err(not_implemented("a Qwen2 whose `head_dim` is not `hidden_size / num_attention_heads`"))
    } else if name == "eagle3" && attention.qk_norms.is_some() {
        Err(not_implemented("QK norms in EAGLE-3"))
    } else {
        Ok(())
    }
}

type Keys = Vec<(&'static str, Value)>;

/// The RoPE keys, and the frequency divisors if llama.cpp takes the scaling as a tensor.
fn describe_rope(name: &str, rope: &Rope, head_dim: usize) -> Result<(Keys, Option<Vec<f32>>)> {
    let parameters = &rope.parameters;
    let number = |key: &str| parameters[key].as_f64().map(|value| value as f32);
    let base = number("rope_theta").unwrap_or(10_000.0);
    let mut keys = vec![("rope.freq_base", Value::F32(base)), ("rope.dimension_count", head_dim.into())];
    let kind = parameters["rope_type"].as_str().unwrap_or_default();
    match (kind, number("factor")) {
        ("default", _) => {}
        ("llama3", _) if !name.starts_with("qwen") => {
            let plain = |pair: usize| 1.0 / base.powf((2 * pair) as f32 / head_dim as f32);
            let factors = rope.frequencies.iter().enumerate().map(|(pair, scaled)| plain(pair) / scaled);
            return Ok((keys, Some(factors.collect())));
        }
        ("linear" | "yarn", Some(factor)) => {
            // For these architectures llama.cpp reads no other YaRN settings, and assumes these values.
            let assumed = json!({
                "attention_factor": null, "mscale": null, "mscale_all_dim": null, "truncate": true, "beta_fast": 32, "beta_slow": 1,
            });
            let differs = |(key, usual): &(&String, &serde_json::Value)| {
                parameters
                    .get(key)
                    .is_some_and(|own| own != *usual && (!own.is_number() || own.as_f64() != usual.as_f64()))
            };
            if let Some((key, _)) = assumed.as_object().into_iter().flatten().find(differs) {
                return Err(not_implemented(format!("YaRN's `{key}` as transformers does")));
            }
            keys.extend([("rope.scaling.type", kind.into()), ("rope.scaling.factor", Value::F32(factor))]);
            if kind == "yarn" {
                let original_context = (rope.scaled_context as f32 / factor).round() as usize;
                keys.push(("rope.scaling.original_context_length", original_context.into()));
            }
        }
        _ => return Err(not_implemented(format!("this `{kind}` RoPE in its {name} architecture"))),
    }
    Ok((keys, None))
}

fn describe_blocks(model: &ModelPlan, block_size: usize) -> Result<Keys> {
    let config = model.spec.config();
    let mut keys: Keys = vec![("block_size", block_size.into())];
    let causal = config["dflash_config"]["causal"].as_bool();
    let windows = Vec::from_iter(model.spec.layers().iter().map(|layer| layer.attention()?.window()));
    if let Some(&window) = windows.iter().flatten().next() {
        if causal.is_none() {
            return Err(not_implemented("a draft block that is causal in only some layers").key("model.init"));
        }
        let pattern = windows.iter().map(|own| Value::Bool(own.is_some())).collect();
        keys.extend([
            ("attention.sliding_window", window.into()),
            ("attention.sliding_window_pattern", Value::List(pattern)),
        ]);
    }
    let switches = [
        ("attention.causal", causal),
        ("sample_from_anchor", config["sample_from_anchor"].as_bool()),
        ("has_confidence_head", config["enable_confidence_head"].as_bool()),
    ];
    keys.extend(switches.into_iter().filter_map(|(key, on)| Some((key, Value::Bool(on?)))));
    Ok(keys)
}

/// The keys of a draft that reads hidden states. llama.cpp counts the embedding as layer 0.
fn describe_draft(model: &ModelPlan) -> Result<Keys> {
    let layers = model.spec.drafting().target_layers;
    let Some(target) = model.spec.base().filter(|_| !layers.is_empty()) else { return Ok(Vec::new()) };
    if !exposes_hidden_states(target)? {
        return Err(Error::input(format!(
            "it cannot pass the hidden states of a {} target to a draft",
            target.config["model_type"]
        ))
        .hint("use a pruned draft for this target")
        .key("target.source"));
    }
    let inputs = layers.into_iter().map(|layer| match layer {
        HiddenLayer::After(layer) if layer + 1 < target.decoder.layers.len() => {
            Ok(Value::I32(layer as i32 + 1))
        }
        _ => Err(Error::input("it cannot pass the output of the target's last layer to a draft")
            .hint("train the draft on earlier layers")
            .key("model.target_layers")),
    });
    let mut keys = vec![("target_layers", Value::List(inputs.collect::<Result<_>>()?))];
    let config = model.spec.config();
    for (ours, theirs) in
        [("input_embedding_scale", "embedding_scale"), ("final_logit_softcapping", "final_logit_softcapping")]
    {
        if let Some(value) = config[ours].as_f64() {
            keys.push((theirs, Value::F32(value as f32)));
        }
    }
    match model.spec.method() {
        DraftMethod::Dflash { block_size } | DraftMethod::Dspark { block_size } => {
            keys.extend(describe_blocks(model, block_size)?)
        }
        _ => {
            keys.push(("target_hidden_size", target.decoder.hidden_size.into()));
            keys.extend(
                ["norm_before_residual", "norm_before_fc"].map(|key| (key, Value::Bool(config[key] == true))),
            );
        }
    }
    Ok(keys)
}

impl Architecture {
    pub fn of(model: &ModelPlan) -> Result<Self> {
        let name = name_of(model)?;
        let layers = model.spec.layers();
        let size = model.spec.dimensions();
        for attention in layers.iter().filter_map(|layer| layer.attention()) {
            check_attention(name, attention, size.max_positions)?;
        }
        let (attention, mlp) =
            layers[0].attention().zip(layers[0].mlp()).expect("these families' layers have both");
        if matches!(mlp.activation, Activation::Gelu(Gelu::Erf)) {
            return Err(not_implemented("`activation_function` = \"gelu\"")
                .hint("it supports only the tanh approximation, `gelu_new`")
                .key("model.activation_function"));
        }
        let heads = attention.projections.heads;
        let epsilon = match attention.norm.kind {
            NormKind::RmsNorm | NormKind::ZeroCentered => "attention.layer_norm_rms_epsilon",
            NormKind::LayerNorm { .. } => "attention.layer_norm_epsilon",
        };
        // The config's own value, even if RoPE scaling extends the context.
        let context = model.spec.config()["max_position_embeddings"]
            .as_u64()
            .map_or(size.max_positions, |own| own as usize);
        let mut keys: Keys = vec![
            ("block_count", layers.len().into()),
            ("context_length", context.into()),
            ("vocab_size", size.vocab_size.into()),
            ("embedding_length", size.hidden_size.into()),
            ("feed_forward_length", mlp.up.out_features.into()),
            ("attention.head_count", heads.query.into()),
            ("attention.head_count_kv", heads.kv.into()),
            ("attention.key_length", heads.dim.into()),
            ("attention.value_length", heads.dim.into()),
            (epsilon, Value::F32(attention.norm.eps)),
        ];
        let rope = attention.rope.as_ref().map(|rope| describe_rope(name, rope, heads.dim));
        let (of_rope, rope_factors) = rope.transpose()?.unwrap_or_default();
        keys.extend(of_rope.into_iter().chain(describe_draft(model)?));
        let metadata = keys.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect();
        Ok(Self { name, metadata, heads, rope_factors })
    }

    /// Whether its RoPE rotates adjacent pairs of dimensions. transformers pairs the two halves of a head instead.
    pub fn interleaves(&self) -> bool {
        ["llama", "eagle3"].contains(&self.name)
    }
}
