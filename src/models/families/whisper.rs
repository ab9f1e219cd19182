//! Whisper: an audio encoder, and a decoder that attends to its output.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::family::{Family, renamed};
use crate::error::{Error, Result, suggest};
use crate::io::text::from_json;
use crate::io::weights::{Pending, Stored};
use crate::models::audio::{
    AudioPrompt, AudioSpec, EncoderSpec, PromptRequest, whisper_layer, whisper_projections,
};
use crate::models::checks::{check_implemented, check_sizes, with_defaults};
use crate::models::decoder::{DecoderSpec, HEAD};
use crate::nn::{CrossAttentionSpec, Mask, SublayerSpec};

const ENCODER: &str = "encoder.";
const STORED_HEAD: &str = "proj_out.weight";

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    d_model: usize,
    num_mel_bins: usize,
    encoder_layers: usize,
    encoder_attention_heads: usize,
    encoder_ffn_dim: usize,
    decoder_layers: usize,
    decoder_attention_heads: usize,
    decoder_ffn_dim: usize,
    max_source_positions: usize,
    max_target_positions: usize,
    tie_word_embeddings: bool,
}

impl Config {
    fn parse(config: &Value) -> Result<Self> {
        let implemented = json!({
            "activation_function": "gelu", "scale_embedding": false, "quantization_config": null,
            "architectures": ["WhisperForConditionalGeneration"],
        });
        check_implemented(config, &implemented)?;
        let defaults = json!({
            "vocab_size": 51_865, "d_model": 384, "num_mel_bins": 80, "encoder_layers": 4, "encoder_attention_heads": 6,
            "encoder_ffn_dim": 1536, "decoder_layers": 4, "decoder_attention_heads": 6, "decoder_ffn_dim": 1536,
            "max_source_positions": 1500, "max_target_positions": 448, "tie_word_embeddings": true,
        });
        let own: Self = from_json(&with_defaults(config, defaults))?;
        let widths = [
            ("vocab_size", own.vocab_size),
            ("d_model", own.d_model),
            ("encoder_ffn_dim", own.encoder_ffn_dim),
            ("decoder_ffn_dim", own.decoder_ffn_dim),
            ("max_target_positions", own.max_target_positions),
        ];
        let counts = [
            ("num_mel_bins", own.num_mel_bins),
            ("max_source_positions", own.max_source_positions),
            ("encoder_layers", own.encoder_layers),
            ("decoder_layers", own.decoder_layers),
            ("encoder_attention_heads", own.encoder_attention_heads),
            ("decoder_attention_heads", own.decoder_attention_heads),
        ];
        check_sizes(&widths, &counts)?;
        if [own.encoder_attention_heads, own.decoder_attention_heads]
            .iter()
            .any(|&heads| !own.d_model.is_multiple_of(heads))
        {
            return Err(Error::input(
                "`encoder_attention_heads` and `decoder_attention_heads` must divide `d_model`",
            ));
        }
        Ok(own)
    }
}

pub struct Whisper;

impl Family for Whisper {
    fn model_types(&self) -> &'static [&'static str] {
        &["whisper"]
    }

    fn decoder(&self, config: &Value) -> Result<DecoderSpec> {
        let own = Config::parse(config)?;
        let heads = own.decoder_attention_heads;
        let (mut layer, norm) =
            whisper_layer(own.d_model, heads, own.decoder_ffn_dim, Mask::Causal { window: None });
        let cross_attention = CrossAttentionSpec {
            norm: norm.named("encoder_attn_layer_norm"),
            projections: whisper_projections("encoder_attn", own.d_model, heads),
            frames: own.max_source_positions,
        };
        layer.0.insert(1, SublayerSpec::CrossAttention(cross_attention));
        let layers = vec![layer; own.decoder_layers];
        let plain =
            DecoderSpec::new(own.vocab_size, layers, norm, own.max_target_positions, own.tie_word_embeddings);
        Ok(DecoderSpec { learned_positions: true, ..plain })
    }

    fn audio(&self, config: &Value, _: &DecoderSpec) -> Result<Option<AudioSpec>> {
        let own = Config::parse(config)?;
        let encoder = EncoderSpec {
            prefix: ENCODER,
            hidden_size: own.d_model,
            intermediate_size: own.encoder_ffn_dim,
            num_hidden_layers: own.encoder_layers,
            num_attention_heads: own.encoder_attention_heads,
            num_mel_bins: own.num_mel_bins,
            max_source_positions: own.max_source_positions,
        };
        Ok(Some(AudioSpec { encoder, embedding: None, prompt }))
    }

    fn write_layers(&self, decoder: &DecoderSpec, config: &mut Value) {
        config["decoder_layers"] = decoder.layers.len().into();
    }

    fn layer_keys(&self) -> &'static [&'static str] {
        &["alignment_heads"]
    }

    fn unpack(&self, stored: Stored, _: &DecoderSpec) -> Vec<(String, Stored)> {
        let name = stored.name.trim_start_matches("model.").trim_start_matches("decoder.");
        vec![(if name == STORED_HEAD { HEAD } else { name }.into(), stored)]
    }

    fn pack<'a>(&self, tensors: Vec<Pending<'a>>) -> Vec<Pending<'a>> {
        renamed(tensors, |name| match name {
            HEAD => STORED_HEAD.into(),
            _ if name.starts_with(ENCODER) => format!("model.{name}"),
            _ => format!("model.decoder.{name}"),
        })
    }
}

/// The special tokens, as `generation_config.json` lists them. An English-only model has no languages or tasks.
#[derive(Deserialize)]
struct SpecialTokens {
    decoder_start_token_id: u32,
    no_timestamps_token_id: u32,
    is_multilingual: Option<bool>,
    lang_to_id: Option<BTreeMap<String, u32>>,
    task_to_id: Option<BTreeMap<String, u32>>,
}

/// Asks for a transcript without timestamps.
fn prompt(request: &PromptRequest) -> Result<AudioPrompt> {
    let outdated = |error: Error| {
        error
            .within(format!("{}/generation_config.json", request.source.name))
            .hint("it must list Whisper's special tokens; take the file from the openai/whisper model that this one came from")
    };
    let special: SpecialTokens = from_json(request.generation).map_err(outdated)?;
    let start = special.decoder_start_token_id;
    if special.is_multilingual == Some(false) {
        return match request.language {
            None | Some("en") => Ok(AudioPrompt::new(vec![start], vec![special.no_timestamps_token_id])),
            Some(other) => {
                Err(Error::input(format!("{} knows only English, and not `{other}`", request.source.name))
                    .hint("use a multilingual Whisper, whose name lacks `.en`"))
            }
        };
    }
    let languages = special.lang_to_id.filter(|languages| !languages.is_empty());
    let task = special.task_to_id.and_then(|tasks| tasks.get("transcribe").copied());
    let (Some(languages), Some(task)) = (languages, task) else {
        return Err(outdated(Error::input("`lang_to_id` or `task_to_id` is missing")));
    };
    let rest = vec![task, special.no_timestamps_token_id];
    let Some(language) = request.language else {
        return Ok(AudioPrompt {
            detected: languages.into_values().collect(),
            ..AudioPrompt::new(vec![start], rest)
        });
    };
    let token = languages.get(&format!("<|{language}|>")).ok_or_else(|| {
        let codes = languages.keys().map(|token| token.trim_matches(['<', '|', '>']));
        Error::input(format!("{} does not know the language `{language}`", request.source.name))
            .hint(suggest(language, codes))
    })?;
    Ok(AudioPrompt::new(vec![start, *token], rest))
}
