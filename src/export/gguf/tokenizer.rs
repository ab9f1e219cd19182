//! Converts a `tokenizer.json` to GGUF keys. llama.cpp has a fixed set of pre-tokenizers, which it knows by name.

use std::collections::{HashMap, HashSet};

use serde_json::Value as Json;

use crate::data::tokenizer::{self, JSON, TemplateTexts, Tokenizer};
use crate::error::{Error, Result};
use crate::io::gguf::{Metadata, Value};
use crate::models::ModelSpec;

const CONTRACTIONS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|";
const SPACES: &str = r"|\s*[\r\n]+|\s+(?!\S)|\s+";
/// For each pre-tokenizer: its regex between `CONTRACTIONS` and `SPACES`, its `ignore_merges`, and its name in
/// llama.cpp.
const PATTERNS: [(&str, bool, &str); 4] = [
    (r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*", true, "llama-bpe"),
    (r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*", false, "smaug-bpe"),
    (r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*", false, "qwen2"),
    (r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", false, "qwen35"),
];
/// The pre-tokenizer regex of Mistral's recent models.
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*";

#[derive(Clone, Copy)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

type Keys = Vec<(&'static str, Value)>;

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::input(format!("it does not support a tokenizer with {what}"))
        .hint("it supports the byte-level BPE of GPT-2, SmolLM, Llama 3, Qwen and Mistral, and the SentencePiece BPE of Llama 2")
}

/// The steps of a normalizer or a pre-tokenizer, which may be one, a sequence or none.
fn steps<'a>(stage: &'a Json, list: &str) -> Vec<&'a Json> {
    match stage[list].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, list)).collect(),
        None => Vec::from_iter(Some(stage).filter(|own| !own.is_null())),
    }
}

fn merges(file: &Json) -> impl Iterator<Item = (&str, &str)> {
    let all = file["model"]["merges"].as_array().into_iter().flatten();
    all.filter_map(|merge| {
        merge.as_str().map_or_else(|| merge[0].as_str().zip(merge[1].as_str()), |text| text.split_once(' '))
    })
}

fn byte_level(file: &Json) -> Result<Keys> {
    let ignores_merges = file["model"]["ignore_merges"] == true;
    let is_bytes = |step: &Json, splits: bool| {
        step["type"] == "ByteLevel"
            && step["add_prefix_space"] == false
            && (step["use_regex"] != false) == splits
    };
    let name = match steps(&file["pre_tokenizer"], "pretokenizers")[..] {
        [bytes] if is_bytes(bytes, true) && !ignores_merges => Some("gpt-2"),
        [digits, bytes]
            if digits["individual_digits"] == true && is_bytes(bytes, true) && !ignores_merges =>
        {
            Some("smollm")
        }
        [split, bytes]
            if split["behavior"] == "Isolated" && split["invert"] != true && is_bytes(bytes, false) =>
        {
            let pattern = split["pattern"]["Regex"].as_str().and_then(|whole| whole.strip_suffix(SPACES));
            let inner = pattern.and_then(|own| own.strip_prefix(CONTRACTIONS));
            let known =
                PATTERNS.iter().find(|(own, ignores, _)| Some(*own) == inner && *ignores == ignores_merges);
            known.map(|(.., name)| *name).or((pattern == Some(TEKKEN) && ignores_merges).then_some("tekken"))
        }
        _ => None,
    };
    let name = name.ok_or_else(|| unsupported("this `pre_tokenizer`"))?;
    let merges = merges(file).map(|(left, right)| Value::Text(format!("{left} {right}")));
    let mut keys =
        vec![("model", "gpt2".into()), ("pre", name.into()), ("merges", Value::List(merges.collect()))];
    match steps(&file["normalizer"], "normalizers")[..] {
        [] => {}
        [only] if only["type"] == "NFC" => keys.push(("normalizer.nfc", Value::Bool(true))),
        _ => return Err(unsupported("this `normalizer`")),
    }
    Ok(keys)
}

/// llama.cpp merges the pair whose result has the highest score, so the scores follow the order of the merges.
fn sentencepiece(file: &Json, tokens: &[(String, TokenType)]) -> Result<Keys> {
    let all =
        [steps(&file["normalizer"], "normalizers"), steps(&file["pre_tokenizer"], "pretokenizers")].concat();
    let is_known = |step: &&Json| match step["type"].as_str() {
        Some("Replace") => step["pattern"]["String"] == " " && step["content"] == "▁",
        Some("Prepend") => step["prepend"] == "▁",
        Some("Metaspace") => step["replacement"] == "▁" && step["split"] != true,
        _ => false,
    };
    if let Some(step) = all.iter().find(|step| !is_known(step)) {
        return Err(unsupported(format!("this {} step", step["type"])));
    }
    let prepends = |step: &&Json| {
        step["type"] == "Prepend" || step["type"] == "Metaspace" && step["prepend_scheme"] != "never"
    };
    let mut ranks = HashMap::new();
    for (left, right) in merges(file) {
        let next = ranks.len();
        ranks.entry(format!("{left}{right}")).or_insert(next);
    }
    let scores =
        tokens.iter().map(|(token, _)| Value::F32(-(*ranks.get(token).unwrap_or(&ranks.len()) as f32)));
    Ok(vec![
        ("model", "llama".into()),
        ("pre", "default".into()),
        ("scores", Value::List(scores.collect())),
        ("add_space_prefix", Value::Bool(all.iter().any(prepends))),
    ])
}

/// The text and type of a token for each row of the embedding.
fn tokens(file: &Json, tokenizer: &dyn Tokenizer, vocab_size: usize) -> Vec<(String, TokenType)> {
    let added = file["added_tokens"].as_array().into_iter().flatten();
    let added: HashSet<&str> = added.filter_map(|token| token["content"].as_str()).collect();
    let model = &file["model"];
    let each = (0..vocab_size as u32).map(|id| {
        let Some(token) = tokenizer.token(id) else { return (format!("[PAD{id}]"), TokenType::Unused) };
        let is_added = added.contains(token.as_str()) || model["vocab"].get(&token).is_none();
        let has_bytes = model["byte_fallback"] == true;
        let kind = if has_bytes && model["unk_token"] == token {
            TokenType::Unknown
        } else if has_bytes && token.len() == 6 && token.starts_with("<0x") {
            TokenType::Byte
        } else if tokenizer.is_special(id) || is_added && token.starts_with("<|") && token.ends_with("|>") {
            TokenType::Control
        } else if is_added {
            TokenType::UserDefined
        } else {
            TokenType::Normal
        };
        (token, kind)
    });
    each.collect()
}

/// The ids of the special tokens, and whether BOS and EOS are added to each text.
fn special_tokens(
    spec: &dyn ModelSpec,
    tokenizer: &dyn Tokenizer,
    named: &TemplateTexts,
    tokens: &[(String, TokenType)],
) -> Result<Keys> {
    let configs = [Some(spec.config()), spec.base().map(|base| base.config.clone())];
    let id_of = |kind: &str| {
        let text = named.special_tokens.get(&format!("{kind}_token"));
        let own = tokens.iter().position(|(token, _)| text.is_some_and(|text| text == token));
        let key = format!("{kind}_token_id");
        own.or(configs.iter().flatten().find_map(|config| Some(config[&key].as_u64()? as usize)))
            .filter(|&id| id < tokens.len())
    };
    let [start, plain, whole] = [tokenizer.start_tokens(), tokenizer.encode("a")?, tokenizer.raw("a")?];
    let end = &whole[(start.len() + plain.len()).min(whole.len())..];
    if start.len() > 1 || end.len() > 1 {
        return Err(unsupported("more than one special token before or after each text"));
    }
    let mut stops = Vec::from_iter(spec.generation().stop_tokens.iter().map(|&id| id as usize));
    let eos = end.first().map(|&id| id as usize).or(id_of("eos")).or(stops.first().copied());
    stops.retain(|&id| Some(id) != eos && id < tokens.len());
    if stops.len() > 2 {
        return Err(Error::input("it supports at most three end-of-sequence tokens")
            .hint("shorten `eos_token_id` in generation_config.json"));
    }
    let ids = [
        ("bos_token_id", start.first().map(|&id| id as usize).or(id_of("bos"))),
        ("eos_token_id", eos),
        ("eot_token_id", stops.last().copied()),
        ("eom_token_id", stops.first().copied().filter(|_| stops.len() > 1)),
        ("unknown_token_id", id_of("unk")),
        ("padding_token_id", id_of("pad")),
        ("mask_token_id", spec.config()["dflash_config"]["mask_token_id"].as_u64().map(|id| id as usize)),
    ];
    let mut keys = Vec::from_iter(ids.into_iter().filter_map(|(key, id)| Some((key, id?.into()))));
    keys.extend([
        ("add_bos_token", Value::Bool(!start.is_empty())),
        ("add_eos_token", Value::Bool(!end.is_empty())),
    ]);
    Ok(keys)
}

/// The tokenizer's keys and the chat templates. A draft that reads hidden states uses its target's tokenizer.
pub fn metadata(spec: &dyn ModelSpec) -> Result<Metadata> {
    let source = &spec.files().source;
    let Some((file, tokenizer)) = source.json::<Json>(JSON)?.zip(spec.files().tokenizer()?) else {
        return Err(Error::input(format!("it needs a tokenizer, and {} has no {JSON}", spec.files().name))
            .hint("put the model's tokenizer.json beside its weights"));
    };
    let tokens = tokens(&file, &*tokenizer, spec.dimensions().vocab_size);
    let mut keys = match merges(&file).next() {
        None => return Err(unsupported("no merges, such as a character-level one")),
        Some(_) if file["model"]["byte_fallback"] == true => sentencepiece(&file, &tokens)?,
        Some(_) => byte_level(&file)?,
    };
    let named = TemplateTexts::read(source, None)?;
    keys.extend(special_tokens(spec, &*tokenizer, &named, &tokens)?);
    let (texts, kinds) =
        tokens.into_iter().map(|(text, kind)| (Value::Text(text), Value::I32(kind as i32))).unzip();
    keys.extend([("tokens", Value::List(texts)), ("token_type", Value::List(kinds))]);
    let cleans = source
        .json::<Json>(tokenizer::CONFIG)?
        .is_some_and(|config| config["clean_up_tokenization_spaces"] == true);
    keys.push(("clean_spaces", Value::Bool(cleans)));

    let mut metadata =
        Vec::from_iter(keys.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)));
    if let Some(text) = named.default {
        metadata.push(("tokenizer.chat_template".into(), Value::Text(text)));
    }
    if let Some(text) = named.tool_use {
        metadata.push(("tokenizer.chat_template.tool_use".into(), Value::Text(text)));
        metadata.push(("tokenizer.chat_templates".into(), Value::List(vec!["tool_use".into()])));
    }
    Ok(metadata)
}
